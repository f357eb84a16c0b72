"""The heavy tokens' terms in the screened backward pass, in fp32. They are the largest, and come last."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, kernel
from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.rows import DEPTH, addressing
from workbench.kernels.logp.screened.entries import BLOCK, Entries, is_light
from workbench.kernels.logp.screened.frame import MEAN, field
from workbench.kernels.logp.screened.kept import Kept
from workbench.kernels.logp.screened.rescore import CAPACITY, COUNT, SUMMARY
from workbench.kernels.logp.screened.tiles import RECORD, TAIL
from workbench.kernels.logp.support_backward import sum_by_token, sum_entries


class Heavy(NamedTuple):
    """A list, in the order of the packed rows."""

    ends: Tensor  # of each row's tokens
    token: Tensor
    of_z: Tensor
    place: Tensor  # in `Entries.of_z`


@kernel()
def _list_heavy(
    count: Ptr, order: Ptr, tokens: Ptr, summary: Ptr, of_z: Ptr, factors: Ptr, ends: Ptr, listed_tokens: Ptr,
    listed_of_z: Ptr, places: Ptr,
) -> None:  # fmt: skip
    at = tl.program_id(0)
    if at >= tl.load(count):
        return
    row, before = tl.load(order + at).to(tl.int64), tl.load(ends + at - 1, at > 0, 0)
    end = tl.load(summary + row * SUMMARY + COUNT).to(tl.int32)
    for start in range(0, end, BLOCK):
        index = start + tl.arange(0, BLOCK)
        place = row * CAPACITY + index
        gradient = tl.load(of_z + place, index < end, 0.0)
        heavy = (index < end) & ~is_light(gradient, index, tl.load(factors + at))
        entry = before + tl.cumsum(heavy.to(tl.int32), 0) - 1
        tl.store(listed_tokens + entry, tl.load(tokens + place, heavy), heavy)
        tl.store(listed_of_z + entry, gradient, heavy)
        tl.store(places + entry, place, heavy)
        before += tl.sum(heavy.to(tl.int32), 0)


@kernel("inner", "outer_stride", "inner_stride", "vocab")
def _screened_hidden(
    weight: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    vocab: Int, count: Ptr, order: Ptr, tokens: Ptr, of_z: Ptr, ends: Ptr, records: Ptr, frame: Ptr, sums: Ptr,
    out: Ptr, CENTRED: tl.constexpr,
) -> None:  # fmt: skip
    at, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    if at >= tl.load(count):
        return
    tail = tl.load(sums + at * depth + column, column < depth)
    if CENTRED:
        tail += field(frame, MEAN, column, depth) * tl.load(records + at * RECORD + TAIL)
    total, _ = sum_entries(
        weight, inner, outer_stride, inner_stride, step, ALIGN, depth, of_z, tokens, CAPACITY, vocab,
        tl.load(ends + at - 1, at > 0, 0), tl.load(ends + at), False,
    )  # fmt: skip
    tl.store(out + tl.load(order + at).to(tl.int64) * depth + column, total + tail, column < depth)


def list_heavy(kept: Kept, e: Entries, count: int) -> Heavy:
    ends = e.heavy.cumsum(0)
    heavy = Heavy(ends, kept.tokens.new_empty(count), e.of_z.new_empty(count), ends.new_empty(count))
    _list_heavy[(len(kept.screened),)](
        *e.packing[:2], kept.tokens, kept.summary, e.of_z, e.factors, *heavy, num_warps=1
    )
    return heavy


def finish_hidden(p: Problem, kept: Kept, e: Entries, heavy: Heavy, sums: Tensor, out: Tensor) -> None:
    """Adds the heavy tokens' rows of the head to the tail's `sums`, and rounds once."""
    assert p.weight is not None
    rows, depth = sums.shape
    _screened_hidden[(rows, -(-depth // DEPTH.value))](
        *addressing(p.weight), depth, p.vocab, *e.packing[:2], heavy.token, heavy.of_z, heavy.ends, e.records,
        kept.frame, sums, out, p.softcap is None,
    )  # fmt: skip


def finish_head(p: Problem, e: Entries, heavy: Heavy, of_weight: Tensor | None, of_bias: Tensor | None) -> None:
    """Adds the heavy tokens' hidden states."""
    ascending, order = heavy.token.sort(stable=True)
    sum_by_token(p, e.of_z, CAPACITY.value, ascending, heavy.place[order], of_weight, of_bias, add=True)
