"""The exact half of the screened backward pass: the kept tokens' gradients, and their place beside the tail's."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Problem, Upstream
from workbench.kernels.logp.rows import DEPTH, Packing, addressing
from workbench.kernels.logp.screened import tiles as fields
from workbench.kernels.logp.screened.frame import MEAN, SPREAD, field
from workbench.kernels.logp.screened.rescore import CAPACITY, CEILING, COUNT, MOMENT, PARTS, SUMMARY, TOTAL
from workbench.kernels.logp.screened.rules import Kept
from workbench.kernels.logp.screened.tiles import RECORD, Job
from workbench.kernels.logp.softmax import exponential, row_gradient, through_cap
from workbench.kernels.logp.support_backward import sum_entries

# What a row's highest gradient in the tail is stored as. Its logit is rounded afresh, and may come out higher.
STORED = tl.constexpr(112.0)
BLOCK = tl.constexpr(1024)


class Entries(NamedTuple):
    of_z: Tensor  # laid out as `Kept.tokens`
    # A list of those that count: the token, the place in `of_z`, and the row's packed position.
    token: Tensor
    place: Tensor
    position: Tensor


@kernel("of_logp", "of_entropy")
def _entries(
    order: Ptr, scales: Ptr, stats: Ptr, of_logp: Ptr, of_entropy: Ptr | None, softcap: Val | None, tokens: Ptr,
    logits: Ptr, summary: Ptr, ends: Ptr, of_z: Ptr, listed: Ptr, places: Ptr, positions: Ptr, records: Ptr,
) -> None:  # fmt: skip
    at, index = tl.program_id(0), tl.arange(0, CAPACITY)
    row, scale = tl.load(order + at).to(tl.int64), tl.load(scales + at)
    summary, record, place = summary + row * SUMMARY, records + at * RECORD, row * CAPACITY + index
    count = tl.load(summary + COUNT).to(tl.int32)
    top, constant, slope, hit = row_gradient(stats, of_logp, of_entropy, row, row >= 0, scale, softcap)
    inside, entry = index < count, tl.load(ends + row) - count + index
    z = tl.load(logits + place, inside, 0.0)
    e, x = exponential(z, top, scale)
    tl.store(of_z + place, tl.where(index == 0, hit, through_cap(e * (constant + slope * x), z, softcap)), inside)
    tl.store(listed + entry, tl.load(tokens + place, inside), inside)
    tl.store(places + entry, place, inside)
    tl.store(positions + entry, at, inside)

    ceiling = tl.load(summary + CEILING)
    mass, x = exponential(ceiling, top, scale)
    constant += slope * x
    size = tl.maximum(tl.abs(constant) + tl.abs(slope), 1e-30) / STORED
    tl.store(record + fields.ORIGIN, ceiling)
    tl.store(record + fields.CONSTANT, constant / size)
    tl.store(record + fields.SLOPE, slope / size)
    tl.store(record + fields.FACTOR, mass * size)
    tl.store(record + fields.TAIL, mass * (constant * tl.load(summary + TOTAL) + slope * tl.load(summary + MOMENT)))


@kernel("count", "first", "rows", "lowest", "columns")
def _clear_kept(
    listed: Ptr, positions: Ptr, count: Int, first: Int, rows: Int, lowest: Int, columns: Int, by_row: Ptr | None,
    row_pitch: Int, by_token: Ptr | None, token_pitch: Int,
) -> None:  # fmt: skip
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    past, row = tl.load(listed + entry, entry < count, -1) - lowest, tl.load(positions + entry, entry < count) - first
    column = past // PARTS
    here = (past >= 0) & (past % PARTS == 0) & (column < columns) & (row >= 0) & (row < rows)
    if by_row is not None:
        tl.store(by_row + row.to(tl.int64) * row_pitch + column, 0, here)
    if by_token is not None:
        tl.store(by_token + column.to(tl.int64) * token_pitch + row, 0, here)


@kernel("inner", "outer_stride", "inner_stride", "vocab", "first")
def _screened_hidden(
    weight: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    vocab: Int, order: Ptr, first: Int, of_z: Ptr, tokens: Ptr, summary: Ptr, records: Ptr, frame: Ptr, sums: Ptr,
    out: Ptr, CENTRED: tl.constexpr,
) -> None:  # fmt: skip
    here, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    row, record = tl.load(order + first + here).to(tl.int64), records + (first + here) * RECORD
    end = row * CAPACITY + tl.load(summary + row * SUMMARY + COUNT).to(tl.int64)
    total, _ = sum_entries(
        weight, inner, outer_stride, inner_stride, step, ALIGN, depth, of_z, tokens, CAPACITY, vocab, row * CAPACITY,
        end, False,
    )  # fmt: skip
    tail = tl.load(sums + here * depth + column, column < depth) * field(frame, SPREAD, column, depth)
    total += tail * tl.load(record + fields.FACTOR)
    if CENTRED:
        total += field(frame, MEAN, column, depth) * tl.load(record + fields.TAIL)
    tl.store(out + row * depth + column, total, column < depth)


def entries(
    p: Problem, packing: Packing, stats: Tensor, upstream: Upstream, kept: Kept, ends: Tensor, rows: int, count: int,
    records: Tensor,
) -> Entries:  # fmt: skip
    """Also writes the rows' records. A row's entries end at its `ends` in the list."""
    lists = [ends.new_empty(count, dtype=dtype) for dtype in (torch.int32, torch.int64, torch.int32)]
    result = Entries(torch.empty_like(kept.logits), *lists)
    _entries[(rows,)](packing.order, packing.scale, stats, *upstream, p.softcap, *kept, ends, *result, records)
    return result


def clear_kept(e: Entries, job: Job, tokens: range) -> None:
    """Takes the kept tokens out of a block of the tail's gradient."""
    _clear_kept[(-(-len(e.token) // BLOCK.value),)](
        e.token, e.position, len(e.token), job.first, job.rows, tokens.start, len(tokens), *job.stored
    )


def finish_hidden(
    p: Problem, packing: Packing, rows: range, e: Entries, kept: Kept, records: Tensor, frame: Tensor, sums: Tensor,
    out: Tensor,
) -> None:  # fmt: skip
    """Adds the kept tokens' rows of the head to the tail's `sums`, and rounds once."""
    assert p.weight is not None
    depth = frame.shape[1]
    _screened_hidden[(len(rows), -(-depth // DEPTH.value))](
        *addressing(p.weight), depth, p.vocab, packing.order, rows.start, e.of_z, kept.tokens, kept.summary, records,
        frame, sums, out, p.softcap is None,
    )  # fmt: skip
