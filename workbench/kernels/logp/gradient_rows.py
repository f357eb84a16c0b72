"""The backward pass's work by rows: their coefficients, their targets' terms, and the hidden gradient's last step.

A target's term is its row's largest, so where it is rounded decides the gradients' error:
- The hidden gradient gets it in fp32.
- A token that is the target once gets it in fp32, after the product.
- A token that is the target more often gets it inside the product. In a trained model these terms cancel most of
  the softmax's, which must happen before the sum is rounded.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Problem, Upstream
from workbench.kernels.logp.rows import Packing, addressing, load_rows, padded, row_block, row_grid, store_rows
from workbench.kernels.logp.softmax import SHIFT, STATS, row_gradient, row_offset

BLOCK = tl.constexpr(256)


class Coefficients(NamedTuple):
    """By packed position. The first four are `row_gradient`'s."""

    top: Tensor
    constant: Tensor
    slope: Tensor
    hit: Tensor
    shift: Tensor  # a kept exponential times 2^shift is 2^x
    factor: Tensor  # a kept exponential times this is the logit's gradient, where the entropy has none
    nudged: Tensor  # the factor, less the rounding of the target's entry
    rest: Tensor  # what the target's entry in its block lacks of `hit`
    uses: Tensor  # [V]: how often each token is a target


@kernel("of_logp", "of_entropy", "rows", "kept")
def _coefficients(
    stats: Ptr, of_logp: Ptr, of_entropy: Ptr | None, softcap: Val | None, order: Ptr, targets: Ptr, scales: Ptr,
    rows: Int, tops: Ptr, constants: Ptr, slopes: Ptr, hits: Ptr, shifts: Ptr, factors: Ptr, nudged: Ptr, rests: Ptr,
    uses: Ptr, kept: Int,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < rows
    target, row = tl.load(targets + at, inside, -1), tl.load(order + at, inside, 0)
    live = target >= 0
    top, constant, slope, hit = row_gradient(
        stats, of_logp, of_entropy, row, live, tl.load(scales + at, live, 1.0), softcap
    )
    tl.store(tops + at, top, inside)
    tl.store(constants + at, constant, inside)
    tl.store(slopes + at, slope, inside)
    tl.store(hits + at, hit, inside)
    tl.atomic_add(uses + target, 1, live, sem="relaxed")
    if kept != 0:
        shift = tl.load(stats + row.to(tl.int64) * STATS + SHIFT, live, 0.0)
        tl.store(shifts + at, shift, inside)
        tl.store(factors + at, constant * tl.exp2(shift), inside)
        tl.store(nudged + at, constant * tl.exp2(shift), inside)


@kernel("first", "rows", "start", "columns", "factored")
def _place_targets(
    block: Ptr, pitch: Int, first: Int, rows: Int, start: Int, columns: Int, targets: Ptr, uses: Ptr, hits: Ptr,
    rests: Ptr, factors: Ptr, nudged: Ptr, factored: Int,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = first + row
    target = tl.load(targets + at, row < rows, -1)
    here = (target >= start) & (target < start + columns)
    hit = tl.load(hits + at, here, 0.0)
    factor = tl.load(factors + at, here & (factored != 0), 1.0)
    inside = (tl.load(uses + target, here, 0) > 1) & (factor != 0)
    entry = tl.where(inside, tl.div_rn(hit, tl.where(inside, factor, 1.0)), 0.0).to(block.dtype.element_ty)
    tl.store(block + row.to(tl.int64) * pitch + (target - start), entry, here)
    tl.store(rests + at, hit - factor * entry.to(tl.float32), here)
    if factored != 0:
        normal = tl.abs(entry.to(tl.float32)) > 1e-37
        tl.store(nudged + at, tl.div_rn(hit, tl.where(normal, entry.to(tl.float32), 1.0)), here & normal)


@kernel("inner", "outer_stride", "inner_stride", "rows")
def _add_single_targets(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, order: Ptr,
    targets: Ptr, uses: Ptr, hits: Ptr, rows: Int, depth: Int, of_weight: Ptr | None, of_bias: Ptr | None,
) -> None:  # fmt: skip
    at, column = row_block()
    target = tl.load(targets + at, at < rows, -1)
    single = tl.load(uses + target, target >= 0, 0) == 1
    hit = tl.load(hits + at, single, 0.0)
    if of_weight is not None:
        offset = row_offset(tl.load(order + at, single, 0), inner, outer_stride, inner_stride, ALIGN)
        term, token = hit[:, None] * load_rows(hidden, offset, column, step, single, depth), target.to(tl.int64) * depth
        store_rows(
            of_weight, token, column, load_rows(of_weight, token, column, 1, single, depth) + term, single, depth
        )
    if of_bias is not None:
        tl.atomic_add(of_bias + target, hit, single & (tl.program_id(1) == 0), sem="relaxed")  # one writer a token


@kernel("rows", "factored")
def _finish_hidden(
    sums: Ptr, factors: Ptr, factored: Int, rests: Ptr, weight: Ptr, weight_pitch: Int, step: Int, order: Ptr,
    targets: Ptr, rows: Int, depth: Int, out: Ptr,
) -> None:  # fmt: skip
    at, column = row_block()
    target = tl.load(targets + at, at < rows, -1)
    live = target >= 0
    values = load_rows(sums, at.to(tl.int64) * depth, column, 1, live, depth)
    values *= tl.load(factors + at, live & (factored != 0), 1.0)[:, None]
    token = load_rows(weight, target.to(tl.int64) * weight_pitch, column, step, live, depth)
    values += tl.load(rests + at, live, 0.0)[:, None] * token
    store_rows(out, tl.load(order + at, at < rows, 0).to(tl.int64) * depth, column, values, at < rows, depth)


def coefficients(p: Problem, packing: Packing, stats: Tensor, upstream: Upstream, kept: bool) -> Coefficients:
    c = Coefficients._make([*padded(stats, 8, p.rows), stats.new_zeros(p.vocab, dtype=torch.int32)])
    _coefficients[(-(-p.rows // BLOCK.value),)](stats, *upstream, p.softcap, *packing[1:], p.rows, *c, int(kept))
    return c


def place_targets(packing: Packing, c: Coefficients, block: Tensor, first: int, start: int, factored: bool) -> None:
    """Writes the targets' entries of a block. A `factored` block is multiplied by the row factors later."""
    rows, columns = block.shape
    _place_targets[(-(-rows // BLOCK.value),)](
        block, block.stride(0), first, rows, start, columns, packing.target, c.uses, c.hit, c.rest, c.factor, c.nudged,
        int(factored),
    )  # fmt: skip


def add_single_targets(
    p: Problem, packing: Packing, c: Coefficients, of_weight: Tensor | None, of_bias: Tensor | None
) -> None:
    depth = p.x.shape[-1]
    _add_single_targets[row_grid(p.rows, depth)](
        *addressing(p.x), packing.order, packing.target, c.uses, c.hit, p.rows, depth, of_weight, of_bias
    )


def finish_hidden(weight: Tensor, packing: Packing, c: Coefficients, sums: Tensor, factored: bool, out: Tensor) -> None:
    """Rounds the fp32 sums once, back into the rows' own order."""
    rows, depth = len(packing.order), weight.shape[1]
    _finish_hidden[row_grid(rows, depth)](
        sums, c.factor, int(factored), c.rest, weight, *weight.stride(), packing.order, packing.target,
        rows, depth, out,
    )  # fmt: skip
