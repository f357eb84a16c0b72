"""The family's argument checks."""

from typing import Any

import torch
from torch import Tensor

from workbench.kernels import expect
from workbench.kernels.fp8.problem import E4M3, GROUP, SCALE_TYPES, groups_in

RESULT_TYPES = torch.bfloat16, torch.float32
LARGEST_SIZE = 1 << 30  # the kernels count rows and columns in 32 bits


def _matrix(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], beside: Tensor | None = None) -> None:
    expect.tensor(name, value, dtypes, beside)
    shape = value.shape
    if len(shape) != 2:
        raise ValueError(f"{name} must have shape (rows, K), got {tuple(shape)}: flatten any leading dimensions")
    if shape[0] > LARGEST_SIZE or shape[1] > LARGEST_SIZE:
        raise ValueError(f"{name} must have at most {LARGEST_SIZE} rows and columns, got {tuple(shape)}")


def _flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def quantizable(x: Tensor, block: Any, power_of_two: bool) -> int:
    """Returns the rows of a block."""
    _matrix("x", x, expect.FLOATS)
    _flag("power_of_two", power_of_two)
    if not isinstance(block, (tuple, list)) or tuple(block) not in ((1, GROUP), (GROUP, GROUP)):
        raise ValueError(f"block must be (1, {GROUP}) or ({GROUP}, {GROUP}), got {block!r}")
    return int(block[0])


def operands(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> None:
    _matrix("a", a, (E4M3,))
    _matrix("b", b, (E4M3,), a)
    expect.tensor("a_scales", a_scales, SCALE_TYPES, a)
    expect.tensor("b_scales", b_scales, SCALE_TYPES, a)
    (m, k), (n, depth) = a.shape, b.shape
    if depth != k:
        raise ValueError(f"b must have shape (N, {k}), to match a {(m, k)} in a @ b.T, got {(n, depth)}")
    groups = groups_in(k)
    expect.shape("a_scales", a_scales, (m, groups), "one for every 128 values in a row of a")
    if b_scales.shape != (n, groups) and b_scales.shape != (groups_in(n), groups):
        expected = f"{(n, groups)} (groupwise) or {(groups_in(n), groups)} (blockwise), to match b {(n, k)}"
        raise ValueError(f"b_scales must have shape {expected}, got {tuple(b_scales.shape)}")


def result(a: Tensor, b: Tensor, out: Tensor | None, out_dtype: torch.dtype, accumulate: bool) -> None:
    _flag("accumulate", accumulate)
    if out_dtype not in RESULT_TYPES:
        raise TypeError(f"out_dtype must be torch.bfloat16 or torch.float32, got {out_dtype!r}")
    if out is None:
        if accumulate:
            raise ValueError("out must be a tensor to add to with accumulate=True, got None")
        return
    expect.tensor("out", out, RESULT_TYPES if out_dtype == torch.bfloat16 else (out_dtype,), a)
    expect.shape("out", out, (a.shape[0], b.shape[0]), "the rows of a by the rows of b")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out must not require a gradient, since fp8_gemm has none: call it under torch.no_grad()")
    (m, n), (down, across) = out.shape, out.stride()
    apart = (m < 2 or down > 0) and (n < 2 or across > 0) and (down > (n - 1) * across or across > (m - 1) * down)
    if m and n and m * n > 1 and not apart:
        raise ValueError(f"out must not overlap itself, got strides {(down, across)} for shape {(m, n)}")
