"""The argument checks that the families share. Each error names the argument, what came and what was expected."""

import numbers
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int64, torch.int32)
REALS = (*FLOATS, torch.float64, *INTEGERS)
FP32 = torch.finfo(torch.float32)


def autocast(value: Any) -> Any:
    """Casts as `F.linear` does."""
    if isinstance(value, Tensor) and value.dtype in FLOATS and not value.is_meta:
        device = value.device.type
        if torch.is_autocast_enabled(device):
            return value.to(torch.get_autocast_dtype(device))
    return value


def tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], beside: Tensor | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device} with the other arguments, got {value.device}")


def shape(name: str, value: Tensor, expected: tuple[int, ...], why: str) -> None:
    if value.shape != expected:
        raise ValueError(f"{name} must have shape {tuple(expected)}, {why}, got {tuple(value.shape)}")


def real(name: str, value: object) -> float:
    if type(value) is float:  # first, since a call's host time matters
        return value
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def number(name: str, value: object, zero: bool) -> float:
    size = real(name, value)
    if not (FP32.tiny <= size <= FP32.max or (zero and size == 0)):
        raise ValueError(f"{name} must be {'0 or ' if zero else ''}positive and finite in fp32, got {value!r}")
    return size


def whole(name: str, value: object) -> int:
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():  # such as 2e9
        return int(value)
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    return int(value)


def logits_or_head(x: Tensor, head: tuple[Tensor, Tensor | None] | None) -> str:
    """Checks logits, or hidden states with their weight and bias. Returns the name of `x`."""
    name = "logits" if head is None else "hidden"
    tensor(name, x, FLOATS)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"{name} must have a last dimension that is not empty, got shape {tuple(x.shape)}")
    if head is not None:
        weight, bias = head
        tensor("weight", weight, (x.dtype,), x)
        if weight.ndim != 2 or weight.shape[0] == 0 or weight.shape[1] != x.shape[-1]:
            expected = f"(vocab, {x.shape[-1]}) with vocab > 0, to match hidden {tuple(x.shape)}"
            raise ValueError(f"weight must have shape {expected}, got {tuple(weight.shape)}")
        if bias is not None:
            tensor("bias", bias, (x.dtype,), x)
            shape("bias", bias, weight.shape[:1], "one value a row of weight")
    return name
