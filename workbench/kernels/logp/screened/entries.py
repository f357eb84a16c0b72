"""The gradients of the kept tokens, whose logits are exact, and each row's coefficients for its tail.

A light token's is no larger than FP8 holds beside the tail, and joins the tail's products. heavy.py adds the others.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.fp8.formats import encode_e4m3
from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Problem, Upstream
from workbench.kernels.logp.rows import Packing
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened import tiles as fields
from workbench.kernels.logp.screened.kept import Kept
from workbench.kernels.logp.screened.layout import gain_of, place_of
from workbench.kernels.logp.screened.rescore import CAPACITY, CEILING, COUNT, MOMENT, POSITION, SUMMARY, TOTAL
from workbench.kernels.logp.screened.tiles import RECORD, Job, native
from workbench.kernels.logp.softmax import exponential, row_gradient, through_cap

LIGHT = tl.constexpr(rules.LARGEST / rules.LEAN / 2)  # which leaves room for a tile's gain
# What a row's highest gradient in the tail is stored as. Half of it saves 2% of the time, and adds 10% to the error.
STORED = tl.constexpr(LIGHT.value / 4)
BLOCK = tl.constexpr(64)


class Entries(NamedTuple):
    """The screened rows are packed, and padded with rows that have no gradient."""

    packing: Packing
    of_z: Tensor  # laid out as `Kept.tokens`
    records: Tensor
    factors: Tensor  # what a row's stored gradient lacks
    heavy: Tensor  # each row's count of heavy tokens
    counts: Tensor  # [2]: of all those, and of the rows that failed


@triton.jit
def is_light(gradient: Val, index: Val, factor: Val) -> Val:
    return (index > 0) & (tl.abs(gradient) < tl.where(factor > 1e-30, factor * LIGHT, 0.0))


@kernel("rows", "of_logp", "of_entropy")
def _entries(
    count: Ptr, order: Ptr, rows: Int, stats: Ptr, of_logp: Ptr, of_entropy: Ptr | None, softcap: Val | None,
    logits: Ptr, summary: Ptr, failed: Ptr, kept_records: Ptr, of_z: Ptr, records: Ptr, factors: Ptr, heavy: Ptr,
    counts: Ptr,
) -> None:  # fmt: skip
    at, index = tl.program_id(0).to(tl.int64), tl.arange(0, CAPACITY)
    record, factor, heavies = records + at * RECORD, 0.0, 0
    if at >= tl.load(count):
        tl.store(record + tl.arange(0, RECORD), 0.0)
    else:
        row, of_logits = tl.load(order + at).to(tl.int64), tl.arange(0, fields.ORIGIN)
        summary += row * SUMMARY
        source = tl.load(summary + POSITION)
        kept_records += source.to(tl.int32, bitcast=True).to(tl.int64) * RECORD
        tl.store(record + of_logits, tl.load(kept_records + of_logits))
        tl.store(record + fields.SOURCE, source)

        scale, inside = tl.load(kept_records + fields.SCALE), index < tl.load(summary + COUNT).to(tl.int32)
        top, constant, slope, hit = row_gradient(stats, of_logp, of_entropy, row, row >= 0, scale, softcap)
        z = tl.load(logits + row * CAPACITY + index, inside, 0.0)
        e, x = exponential(z, top, scale)
        gradient = tl.where(index == 0, hit, through_cap(e * (constant + slope * x), z, softcap))
        tl.store(of_z + row * CAPACITY + index, gradient, inside)

        ceiling = tl.load(summary + CEILING)
        mass, x_ceiling = exponential(ceiling, top, scale)
        constant += slope * x_ceiling
        size = tl.maximum(tl.abs(constant) + tl.abs(slope), 1e-30) / STORED
        factor = mass * size
        light = inside & is_light(gradient, index, factor)
        heavies = tl.sum((inside & ~light).to(tl.int32), 0)
        tail = mass * (constant * tl.load(summary + TOTAL) + slope * tl.load(summary + MOMENT))
        tl.atomic_add(counts, heavies.to(tl.int64), sem="relaxed")
        tl.store(record + fields.ORIGIN, ceiling)
        tl.store(record + fields.CONSTANT, constant / size)
        tl.store(record + fields.SLOPE, slope / size)
        tl.store(record + fields.TAIL, tail + tl.sum(tl.where(light, gradient, 0.0), 0))
    tl.atomic_add(counts + 1, 1, tl.load(failed + at, at < rows, -1) >= 0, sem="relaxed")
    tl.store(factors + at, factor)
    tl.store(heavy + at, heavies)


@kernel("first", "first_tile", "tiles", "part_tiles")
def _place_kept(
    count: Ptr, order: Ptr, first: Int, tokens: Ptr, summary: Ptr, of_z: Ptr, factors: Ptr, first_tile: Int, tiles: Int,
    part_tiles: Int, scales: Ptr | None, block: Ptr, pitch: Int, WIDTH: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    here = tl.program_id(0).to(tl.int64)
    if first + here >= tl.load(count):
        return
    row, factor = tl.load(order + first + here).to(tl.int64), tl.load(factors + first + here)
    end = tl.load(summary + row * SUMMARY + COUNT).to(tl.int32)
    for start in range(0, end, BLOCK):
        index = start + tl.arange(0, BLOCK)
        gradient = tl.load(of_z + row * CAPACITY + index, index < end, 0.0)
        tile, column = place_of(tl.load(tokens + row * CAPACITY + index, index < end, 0), part_tiles)
        mine = (index < end) & (tile >= first_tile) & (tile < first_tile + tiles)
        light = is_light(gradient, index, factor)
        value = tl.where(light, gradient, 0.0) / tl.where(light, factor, 1.0)
        value = value * gain_of(tile) if scales is None else value / tl.load(scales + tile * WIDTH + column, mine, 1.0)
        tl.store(block + here * pitch + (tile - first_tile) * WIDTH + column, encode_e4m3(value, NATIVE), mine)


def entries(p: Problem, packing: Packing, stats: Tensor, upstream: Upstream, kept: Kept) -> Entries:
    rows = len(kept.records)
    results = torch.empty_like(kept.logits), torch.empty_like(kept.records), stats.new_empty(rows)
    e = Entries(packing, *results, stats.new_empty(rows, dtype=torch.int64), stats.new_zeros(2, dtype=torch.int64))
    _entries[(rows,)](
        *packing[:2], p.rows, stats, *upstream, p.softcap, kept.logits, kept.summary, kept.failed, kept.records, *e[1:],
        num_warps=1,
    )  # fmt: skip
    return e


def place_kept(job: Job, kept: Kept, e: Entries, first_tile: int, width: int, scales: Tensor | None) -> None:
    """In a block of the tail's gradient, clears the heavy tokens and sets the light ones. Those have no lean, so for
    the head's gradients they are divided by the `scales` that follow."""
    _place_kept[(job.rows,)](
        *e.packing[:2], job.first, kept.tokens, kept.summary, e.of_z, e.factors, first_tile, job.tiles, job.part_tiles,
        scales, job.out, job.out.stride(0), width, native(job.out), num_warps=1,
    )  # fmt: skip
