"""Where the kernel sources are, and their hash."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

Defines = tuple[tuple[str, int], ...]  # the macros that a source is compiled with
KERNELS = Path(__file__).parent
# A wheel carries csrc/ inside the package; a checkout has it beside the package.
CSRC = next(folder for folder in (KERNELS.parent / "csrc", KERNELS.parents[1] / "csrc") if folder.is_dir())
# What every family is built on.
SHARED: tuple[str, ...] = "backends.py", "bands.py", "expect.py", "jit.py", "launch.py", "ops.py"
SHARED += tuple(f"csrc/{name}.cuh" for name in ("cluster", "hopper", "numbers", "wgmma"))


def files(patterns: Sequence[str]) -> list[Path]:
    """A pattern starts at `workbench/kernels/`, or with `csrc/`."""
    roots = [CSRC.parent if pattern.startswith("csrc/") else KERNELS for pattern in patterns]
    return [file for root, pattern in zip(roots, patterns, strict=True) for file in sorted(root.glob(pattern))]


def digest(patterns: Sequence[str]) -> str:
    """The same for a wheel and a checkout, whatever its line endings."""
    contents = [(file.name, file.read_text(encoding="utf-8")) for file in files(patterns)]
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:16]
