"""Where the kernel sources are."""

from pathlib import Path

KERNELS = Path(__file__).parent
# A wheel carries csrc/ inside the package; a checkout has it beside the package.
CSRC = next(folder for folder in (KERNELS.parent / "csrc", KERNELS.parents[1] / "csrc") if folder.is_dir())
