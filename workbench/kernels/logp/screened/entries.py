"""The kept tokens' half of the screened backward pass. Their logits are exact, and so are their gradients.

A light one is no larger than FP8 holds beside the tail, and joins the tail's products. A heavy one is added in full.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from workbench.kernels.fp8.formats import encode_e4m3
from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Problem, Upstream
from workbench.kernels.logp.rows import DEPTH, Packing, addressing
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened import tiles as fields
from workbench.kernels.logp.screened.frame import MEAN, SPREAD, field
from workbench.kernels.logp.screened.rescore import CAPACITY, CEILING, COUNT, MOMENT, SUMMARY, TOTAL
from workbench.kernels.logp.screened.rules import Kept
from workbench.kernels.logp.screened.tiles import PARTS, RECORD, Job, gain_of, native, place_of
from workbench.kernels.logp.softmax import exponential, row_gradient, through_cap
from workbench.kernels.logp.support_backward import sum_by_token, sum_entries

LIGHT = tl.constexpr(rules.LARGEST / rules.LEAN / 2)  # which leaves room for a tile's gain
STORED = tl.constexpr(LIGHT.value / 4)  # what a row's highest gradient in the tail is stored as
BLOCK = tl.constexpr(128)


class Entries(NamedTuple):
    """A row's heavy entries come first."""

    of_z: Tensor  # laid out as `Kept.tokens`. A light one's is as it is stored
    token: Tensor  # a list, with the vocabulary's size added for a light one
    place: Tensor  # in `of_z`
    starts: Tensor  # [rows + 1]: of each row in the list


@kernel("of_logp", "of_entropy", "vocab")
def _entries(
    order: Ptr, scales: Ptr, stats: Ptr, of_logp: Ptr, of_entropy: Ptr | None, softcap: Val | None, vocab: Int,
    tokens: Ptr, logits: Ptr, summary: Ptr, of_z: Ptr, listed: Ptr, places: Ptr, starts: Ptr, records: Ptr,
) -> None:  # fmt: skip
    at, index = tl.program_id(0).to(tl.int64), tl.arange(0, CAPACITY)
    row, scale = tl.load(order + at).to(tl.int64), tl.load(scales + at)
    summary, record, first = summary + row * SUMMARY, records + at * RECORD, row * CAPACITY
    top, constant, slope, hit = row_gradient(stats, of_logp, of_entropy, row, row >= 0, scale, softcap)
    inside = index < tl.load(summary + COUNT).to(tl.int32)
    z = tl.load(logits + first + index, inside, 0.0)
    e, x = exponential(z, top, scale)
    gradient = tl.where(index == 0, hit, through_cap(e * (constant + slope * x), z, softcap))

    ceiling = tl.load(summary + CEILING)
    mass, x_ceiling = exponential(ceiling, top, scale)
    constant += slope * x_ceiling
    size = tl.maximum(tl.abs(constant) + tl.abs(slope), 1e-30) / STORED
    factor = mass * size
    light = inside & (index > 0) & (tl.abs(gradient) < tl.where(factor > 1e-30, factor * LIGHT, 0.0))
    heavy = (inside & ~light).to(tl.int32)
    count, before = tl.sum(heavy, 0), tl.cumsum(heavy, 0)
    moved = tl.where(light, count + index - before, before - 1)
    entry = tl.load(starts + row) + moved
    tl.store(of_z + first + moved, tl.where(light, gradient / factor, gradient), inside)
    tl.store(listed + entry, tl.load(tokens + first + index, inside) + tl.where(light, vocab, 0), inside)
    tl.store(places + entry, first + moved, inside)

    tail = mass * (constant * tl.load(summary + TOTAL) + slope * tl.load(summary + MOMENT))
    tl.store(record + fields.ORIGIN, ceiling)
    tl.store(record + fields.CONSTANT, constant / size)
    tl.store(record + fields.SLOPE, slope / size)
    tl.store(record + fields.FACTOR, factor)
    tl.store(record + fields.TAIL, tail + tl.sum(tl.where(light, gradient, 0.0), 0))
    tl.store(record + fields.HEAVY, count)


@kernel("first", "vocab", "part", "part_tiles")
def _place_kept(
    order: Ptr, first: Int, of_z: Ptr, listed: Ptr, starts: Ptr, vocab: Int, part: Int, part_tiles: Int,
    scales: Ptr | None, block: Ptr, pitch: Int, WIDTH: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    here = tl.program_id(0).to(tl.int64)
    row = tl.load(order + first + here).to(tl.int64)
    begin, end = tl.load(starts + row), tl.load(starts + row + 1)
    for start in range(begin, end, BLOCK):
        entry = start + tl.arange(0, BLOCK)
        key = tl.load(listed + entry, entry < end, 0)
        token = tl.where(key < vocab, key, key - vocab)
        mine = (entry < end) & (token % PARTS == part)
        value = tl.load(of_z + row * CAPACITY + (entry - begin), mine & (key >= vocab), 0.0)
        tile, column = place_of(token, part_tiles)
        value = value * gain_of(tile) if scales is None else value / tl.load(scales + token // PARTS, mine, 1.0)
        tl.store(block + here * pitch + (tile - part * part_tiles) * WIDTH + column, encode_e4m3(value, NATIVE), mine)


@kernel("inner", "outer_stride", "inner_stride", "vocab")
def _screened_hidden(
    weight: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    vocab: Int, order: Ptr, of_z: Ptr, listed: Ptr, starts: Ptr, records: Ptr, frame: Ptr, sums: Ptr, out: Ptr,
    CENTRED: tl.constexpr,
) -> None:  # fmt: skip
    at, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    row, record = tl.load(order + at).to(tl.int64), records + at * RECORD
    total, _ = sum_entries(
        weight, inner, outer_stride, inner_stride, step, ALIGN, depth, of_z + row * CAPACITY,
        listed + tl.load(starts + row), CAPACITY, vocab, 0, tl.load(record + fields.HEAVY).to(tl.int32), False,
    )  # fmt: skip
    tail = tl.load(sums + at * depth + column, column < depth) * field(frame, SPREAD, column, depth)
    total += tail * tl.load(record + fields.FACTOR)
    if CENTRED:
        total += field(frame, MEAN, column, depth) * tl.load(record + fields.TAIL)
    tl.store(out + row * depth + column, total, column < depth)


def entries(
    p: Problem, packing: Packing, stats: Tensor, upstream: Upstream, kept: Kept, starts: Tensor, rows: int, count: int,
    records: Tensor,
) -> Entries:  # fmt: skip
    """Also writes the gradient's fields in the rows' records."""
    token, place = starts.new_empty(count, dtype=torch.int32), starts.new_empty(count)
    result = Entries(torch.empty_like(kept.logits), token, place, starts)
    _entries[(rows,)](packing.order, packing.scale, stats, *upstream, p.softcap, p.vocab, *kept, *result, records)
    return result


def place_kept(p: Problem, packing: Packing, e: Entries, job: Job, part: int, scales: Tensor | None) -> None:
    """In a block of the tail's gradient, clears the heavy tokens and sets the light ones. Those have no lean, so for
    the head's gradients they are divided by the `scales` that follow."""
    _place_kept[(job.rows,)](
        packing.order, job.first, e.of_z, e.token, e.starts, p.vocab, part, job.tiles, scales, job.out,
        job.out.stride(0), job.out.shape[1] // job.tiles, native(job.out), num_warps=1,
    )  # fmt: skip


def finish_hidden(
    p: Problem, packing: Packing, e: Entries, records: Tensor, frame: Tensor, sums: Tensor, out: Tensor
) -> None:
    """Adds the heavy tokens' rows of the head to the tail's `sums`, and rounds once."""
    assert p.weight is not None
    rows, depth = sums.shape
    _screened_hidden[(rows, -(-depth // DEPTH.value))](
        *addressing(p.weight), depth, p.vocab, packing.order, e.of_z, e.token, e.starts, records, frame, sums, out,
        p.softcap is None,
    )  # fmt: skip


def finish_head(p: Problem, e: Entries, of_weight: Tensor | None, of_bias: Tensor | None) -> None:
    """Adds the heavy tokens' hidden states."""
    ascending, order = e.token.sort(stable=True)
    sum_by_token(p, e.of_z, rules.CAPACITY, ascending, e.place[order], of_weight, of_bias, add=True)
