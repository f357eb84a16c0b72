"""Which back end runs a call."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

NAMES = ("hopper", "triton", "torch")


@functools.cache
def module(name: str) -> ModuleType:
    """Triton and the CUDA bindings load on first use: they are slow to import, and the CPU needs neither."""
    return importlib.import_module(f".{name}", __package__)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def multiprocessors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def named(backend: str | None, x: Tensor) -> str | None:
    """Checks the argument. None is left only where there is a choice, among the GPU back ends."""
    if backend is not None and backend not in NAMES:
        raise ValueError(f"backend must be None or one of {NAMES}, got {backend!r}")
    return backend or (None if x.is_cuda else "torch")


def choose(backend: str | None, device: torch.device, unfit: str | None) -> str:
    """Raises if the one asked for cannot run. `unfit` says why the Hopper kernel cannot take these arguments."""
    if backend is None:
        return "hopper" if unfit is None and is_hopper(device) else "triton"
    if backend == "hopper" and not is_hopper(device):
        unfit = f"needs a Hopper GPU, got {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}"
    if backend == "hopper" and unfit is not None:
        raise ValueError(f"backend 'hopper' {unfit}")
    if backend == "triton" and device.type != "cuda" and not module("launch").INTERPRETED:
        raise ValueError(f"backend 'triton' needs a GPU or TRITON_INTERPRET=1, got {device}")
    return backend


def in_whole_rows(matrix: Tensor) -> bool:
    """Whether TMA can read it: its rows are contiguous, apart, and on 16-byte boundaries."""
    pitch, step = matrix.stride()
    return step == 1 and pitch >= matrix.shape[1] and (matrix.data_ptr() | pitch * matrix.itemsize) % 16 == 0


def on_device_of(x: Tensor) -> Any:
    return torch.cuda._DeviceGuard(x.get_device() if x.is_cuda else -1)


def needs_dispatcher(*tensors: Any) -> bool:
    """A traced call, a meta or fake tensor, or a wrapper such as DTensor goes to a custom op, never to a kernel."""
    if torch.compiler.is_compiling():
        return True
    for t in tensors:  # a generator takes twice as long
        if t is not None and (t.is_meta or type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__):
            return True
    return False
