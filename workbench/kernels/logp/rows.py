"""Packs the rows that are scored to the front, on the device, so that ignored rows cost no matrix work.

Here and in the passes, what follows from the row count (such as whether anything is kept) is a run-time argument,
never a constexpr or a None: a new row count must not compile a new kernel.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Problem, as_rows
from workbench.kernels.logp.softmax import row_offset, row_settings
from workbench.kernels.logp.workspace import LINE, round_up

ROWS, DEPTH = tl.constexpr(4), tl.constexpr(1024)  # the block of the kernels that walk [rows, H]


class Packing(NamedTuple):
    """Indexed by packed position. The scored rows come first, in their order."""

    scored: Tensor  # [1]: their count
    order: Tensor  # the row at each position
    target: Tensor  # -1 past the count
    scale: Tensor


def addressing(x: Tensor) -> tuple[Tensor, int, int, int, int, int]:
    """The arguments by which a kernel finds the rows of `x`: see `row_offset`."""
    rows = x if x.ndim == 2 else as_rows(x)
    outer_stride, inner_stride, step = (0, *rows.stride())[-3:]
    align = 1 if step != 1 else math.gcd(outer_stride, inner_stride, 8)
    return rows, rows.shape[-2], outer_stride, inner_stride, step, align


def row_grid(rows: int, depth: int) -> tuple[int, int]:
    return -(-rows // ROWS.value), -(-depth // DEPTH.value)


def padded(like: Tensor, rows: int, columns: int) -> Tensor:
    pitch = round_up(columns, LINE)
    whole = like.new_empty((rows, pitch))
    return whole if pitch == columns else whole[:, :columns]


@triton.jit
def row_block() -> tuple[Val, Val]:
    return tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)


@triton.jit
def load_rows(base: Ptr, offset: Val, column: Val, step: Int, live: Val, depth: Int) -> Val:
    mask = live[:, None] & (column < depth)[None, :]
    return tl.load(base + offset[:, None] + column.to(tl.int64)[None, :] * step, mask, 0.0).to(tl.float32)


@triton.jit
def store_rows(base: Ptr, offset: Val, column: Val, values: Val, live: Val, depth: Int) -> None:
    tl.store(base + offset[:, None] + column[None, :], values, live[:, None] & (column < depth)[None, :])


@kernel("targets", "temperatures", "ignore_index", "rows")
def _pack(
    targets: Ptr, temperatures: Ptr | None, temperature: Val, vocab: Int, ignore_index: Int, rows: Int, count: Ptr,
    order: Ptr, packed_target: Ptr, packed_scale: Ptr,
) -> None:  # fmt: skip
    before = 0
    for start in range(0, rows, 4096):
        row = start + tl.arange(0, 4096)
        target, scale, live, _ = row_settings(targets, temperatures, temperature, row, row < rows, vocab, ignore_index)
        so_far = before + tl.cumsum(live.to(tl.int32), 0)
        position = tl.where(live, so_far - 1, rows - 1 - (row - so_far))
        tl.store(order + position, row, row < rows)
        tl.store(packed_target + position, target, row < rows)
        tl.store(packed_scale + position, scale, row < rows)
        before += tl.sum(live.to(tl.int32), 0)
    tl.store(count, before)


@kernel("inner", "outer_stride", "inner_stride", "factored", "first", "rows")
def _gather(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, count: Ptr,
    order: Ptr, factors: Ptr, factored: Int, first: Int, rows: Int, depth: Int, out: Ptr, pitch: Int,
) -> None:  # fmt: skip
    row, column = row_block()
    live = (row < rows) & (first + row < tl.load(count))
    offset = row_offset(tl.load(order + first + row, live, 0), inner, outer_stride, inner_stride, ALIGN)
    values = load_rows(hidden, offset, column, step, live, depth)
    values *= tl.load(factors + first + row, live & (factored != 0), 1.0)[:, None]
    store_rows(out, row.to(tl.int64) * pitch, column, values, row < rows, depth)


@kernel("rows")
def _copy(matrix: Ptr, row_stride: Int, step: Int, rows: Int, depth: Int, out: Ptr, pitch: Int) -> None:
    across = tl.cdiv(depth, 64)
    row, column = tl.program_id(0) // across * 64 + tl.arange(0, 64), tl.program_id(0) % across * 64 + tl.arange(0, 64)
    values = load_rows(matrix, row.to(tl.int64) * row_stride, column, step, row < rows, depth)
    store_rows(out, row.to(tl.int64) * pitch, column, values, row < rows, pitch)


def padded_copy(matrix: Tensor) -> Tensor:
    """`copy_` takes twice as long over rows that are not aligned."""
    rows, depth = matrix.shape
    out = padded(matrix, rows, depth)
    _copy[(-(-rows // 64) * -(-depth // 64),)](matrix, *matrix.stride(), rows, depth, out, out.stride(0))
    return out


def pack(p: Problem) -> Packing:
    integers = [p.target.new_empty(size, dtype=torch.int32) for size in (1, p.rows, p.rows)]
    packing = Packing(*integers, p.target.new_empty(p.rows, dtype=torch.float32))  # type: ignore[call-arg]
    _pack[(1,)](p.target, p.temperatures, p.temperature, p.vocab, p.ignore_index, p.rows, *packing, num_warps=16)
    return packing


def gather(p: Problem, packing: Packing, out: Tensor, first: int = 0, factor: Tensor | None = None) -> None:
    """Fills `out` with the hidden states from position `first` on, times their factors. Zeros follow the count."""
    factors = (packing.scale, 0) if factor is None else (factor, 1)
    _gather[row_grid(*out.shape)](*addressing(p.x), *packing[:2], *factors, first, *out.shape, out, out.stride(0))
