"""Where a run's code came from."""

import contextlib
import importlib.metadata
import platform
import subprocess
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import torch

from workbench.kernels import sources

# Each peer's distribution, and the extra that installs it.
PEERS = {
    "liger-kernel": "liger",
    "cut-cross-entropy": "cce",
    "flashinfer-python": "flashinfer",
    "sgl-deep-gemm": "deepgemm",
}


def installed(distribution: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(distribution)
    return None


def remedy(distribution: str) -> str:
    return f"run `pip install {distribution}`, or install the project with its extra [{PEERS[distribution]}]"


def _git(*arguments: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(["git", *arguments], text=True, stderr=subprocess.DEVNULL).strip()
    return None


def collect(kernel_files: Sequence[str]) -> dict[str, Any]:
    """The commit is that of the current folder, where the user's own kernels live."""
    commit = _git("rev-parse", "--verify", "HEAD")
    versions = {name: installed(name) for name in ("kernel-workbench", "triton", "transformers", *PEERS)}
    versions |= {"python": platform.python_version(), "torch": str(torch.__version__)}
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": commit,
        "dirty": bool(_git("status", "--porcelain", "--untracked-files=no", "--", ":/", ":/!runs")) if commit else None,
        "kernel_files": list(kernel_files),
        "kernel_hash": sources.digest(kernel_files),
        "versions": {name: version for name, version in versions.items() if version},
    }
