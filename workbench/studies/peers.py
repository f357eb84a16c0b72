"""What the peers need of the machine. Where that is missing, a row says how to get it."""

import functools

import torch
from torch import Tensor

from workbench.measure.study import Contender, Unavailable
from workbench.studies import provenance

installed = functools.cache(provenance.installed)  # it reads the disk, and these calls are timed


def need_gpu(tensor: Tensor) -> None:
    if not tensor.is_cuda:
        raise Unavailable("it needs a GPU: use a machine that has one")


def need(distribution: str, tensor: Tensor) -> None:
    need_gpu(tensor)
    if installed(distribution) is None:
        raise Unavailable(f"it is not installed: {provenance.remedy(distribution)}")


def compiled(function: Contender, on_gpu: bool, name: str = "torch.compile") -> dict[str, Contender]:
    """The torch.compile contender, which the presets for the CPU skip."""
    return {name: torch.compile(function, dynamic=False)} if on_gpu else {}
