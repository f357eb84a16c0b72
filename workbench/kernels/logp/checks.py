"""The family's argument checks: shapes, types and settings at once; values through a copy on the host."""

import functools
import math
import numbers

import numpy as np
import torch
from torch import Tensor

from workbench.kernels.logp import workspace as budget
from workbench.kernels.logp.problem import Problem

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
BACKENDS = ("hopper", "triton", "torch")
FP32 = torch.finfo(torch.float32)


def _tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], beside: Tensor | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device} with the other arguments, got {value.device}")


def _shape(name: str, value: Tensor, expected: tuple[int, ...], why: str) -> None:
    if value.shape != expected:
        raise ValueError(f"{name} must have shape {tuple(expected)}, {why}, got {tuple(value.shape)}")


def _number(name: str, value: object, zero: bool) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not (FP32.tiny <= number <= FP32.max or (zero and number == 0)):
        raise ValueError(f"{name} must be {'0 or ' if zero else ''}positive and finite in fp32, got {value!r}")
    return number


def _whole(name: str, value: object) -> int:
    if isinstance(value, float) and value.is_integer():  # such as 2e9
        return int(value)
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    return value if isinstance(value, int) else int(value)


def _head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _tensor("weight", weight, (hidden.dtype,), hidden)
    if weight.ndim != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        expected = f"(vocab, {hidden.shape[-1]}) with vocab > 0, to match hidden {tuple(hidden.shape)}"
        raise ValueError(f"weight must have shape {expected}, got {tuple(weight.shape)}")
    if bias is not None:
        _tensor("bias", bias, (hidden.dtype,), hidden)
        _shape("bias", bias, weight.shape[:1], "one value a row of weight")


def checked(
    x: Tensor,
    head: tuple[Tensor, Tensor | None] | None,
    target: Tensor,
    temperature: float | Tensor,
    softcap: float | None,
    ignore_index: int,
    entropy: bool,
    workspace: int | None,
    backend: str | None,
) -> Problem:
    name = "logits" if head is None else "hidden"
    _tensor(name, x, FLOATS)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"{name} must have a last dimension that is not empty, got shape {tuple(x.shape)}")
    if head is not None:
        _head(x, *head)
    weight, bias = head or (None, None)
    _tensor("target", target, (torch.int64, torch.int32), x)
    _shape("target", target, x.shape[:-1], f"one token a row of {name}")

    grad = torch.is_grad_enabled()
    temperatures = None
    if isinstance(temperature, Tensor):
        _tensor("temperature", temperature, (*FLOATS, torch.float64, torch.int64, torch.int32), x)
        if temperature.ndim:
            _shape("temperature", temperature, target.shape, "like target")
        if grad and temperature.requires_grad:
            raise ValueError("temperature gets no gradient, but requires one: pass temperature.detach()")
        temperatures, temperature = temperature.detach().float().expand(target.shape).contiguous(), 1.0

    workspace = budget.DEFAULT if workspace is None else _whole("workspace", workspace)
    if workspace < 0:
        raise ValueError(f"workspace must be 0 bytes or more, got {workspace}")
    if not isinstance(entropy, (bool, np.bool_)):
        raise TypeError(f"entropy must be True or False, got {entropy!r}")
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {BACKENDS}, got {backend!r}")
    return Problem(
        x,
        weight,
        bias,
        target.contiguous(),
        temperatures,
        _number("temperature", temperature, zero=True),
        None if softcap is None else _number("softcap", softcap, zero=False),
        _whole("ignore_index", ignore_index),
        bool(entropy),
        workspace,
        grad and any(t is not None and t.requires_grad for t in (x, weight, bias)),
        backend or (None if x.is_cuda else "torch"),
    )


class HostCopy:
    """The targets and temperatures, copied ahead of the kernels. Reading them waits for the copy, not the kernels."""

    def __init__(self, p: Problem) -> None:
        self.vocab, self.ignore_index, on_gpu = p.vocab, p.ignore_index, p.target.is_cuda
        self.target = p.target.to("cpu", non_blocking=on_gpu)
        self.temperatures = None if p.temperatures is None else p.temperatures.to("cpu", non_blocking=on_gpu)
        self.copied = torch.Event(p.target.device) if on_gpu else None
        if self.copied is not None:
            self.copied.record(torch.accelerator.current_stream(p.target.device.index))

    @functools.cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Which rows are wanted, which of those have a bad target, and which a bad temperature."""
        target, temperatures = self.target.numpy(), None if self.temperatures is None else self.temperatures.numpy()
        unsigned = target.view(f"u{target.itemsize}")  # a negative target is then a large one
        if self.copied is not None:
            self.copied.synchronize()  # late, since the device may idle from here until the call returns
        wanted = target != self.ignore_index
        bad_temperature = None if temperatures is None else wanted & ~((temperatures >= 0) & (temperatures < math.inf))
        return wanted, wanted & (unsigned >= self.vocab), bad_temperature

    def live_rows(self) -> int:
        wanted, bad_target, bad_temperature = self._rows
        return int(np.count_nonzero(wanted ^ (bad_target if bad_temperature is None else bad_target | bad_temperature)))

    def check(self) -> None:
        _, bad_target, bad_temperature = self._rows
        if np.count_nonzero(bad_target):
            expected = f"in [0, {self.vocab}) or ignore_index ({self.ignore_index})"
            raise ValueError(f"target must be {expected}, got {_first(self.target, bad_target)}")
        if self.temperatures is not None and bad_temperature is not None and bad_temperature.any():
            found = _first(self.temperatures, bad_temperature)
            raise ValueError(f"temperature must be 0 or positive and finite, got {found}")


def _first(values: Tensor, bad: np.ndarray) -> str:
    index = np.argwhere(bad)[0].tolist()
    return f"{values[tuple(index)].item()} at {index}"
