"""The backward pass over a `support`, in Triton. Both gradients are weighted sums of gathered rows, summed in fp32.

For the weight gradient, the entries are sorted by token, so that each row of it is written once and in one order.
"""

import torch
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Gradients, Problem, Upstream
from workbench.kernels.logp.rows import DEPTH, addressing, load_rows
from workbench.kernels.logp.softmax import PICKED, exponential, row_gradient, row_offset, through_cap
from workbench.kernels.logp.support_forward import BLOCK, VARYING, arguments, member_logits, source, support_settings
from workbench.kernels.logp.tiles import Backend

ENTRIES = tl.constexpr(8)  # rows that a program has in flight


@kernel(*VARYING, "of_logp", "of_entropy")
def _support_gradient(
    logits: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr,
    PACKED: tl.constexpr, support: Ptr, size: Int, targets: Ptr, temperatures: Ptr | None, temperature: Val, vocab: Int,
    ignore_index: Int, softcap: Val | None, stats: Ptr, of_logp: Ptr, of_entropy: Ptr | None, out: Ptr,
    tokens: Ptr | None,
) -> None:  # fmt: skip
    """The logits' gradient, laid out as they are. `tokens` gets each place's id, or `vocab` if it does not count."""
    parts = tl.cdiv(size, BLOCK)
    row, place = tl.program_id(0) // parts, tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    ids, target, scale, live, _ = support_settings(
        support, size, targets, temperatures, temperature, row, vocab, ignore_index
    )
    logits += row_offset(row, inner, outer_stride, inner_stride, ALIGN)
    token, member, z = member_logits(logits, step, PACKED, ids, place, size, vocab, live, softcap)
    top, constant, slope, hit = row_gradient(stats, of_logp, of_entropy, row, live, scale, softcap)
    e, x = exponential(z, top, scale)
    gradient = tl.where(token == target, hit, through_cap(e * (constant + slope * x), z, softcap))
    if PACKED:
        tl.store(out + row.to(tl.int64) * size + place, gradient, place < size)
        tl.store(tokens + row.to(tl.int64) * size + place, tl.where(member, token, vocab), place < size)
    else:
        tl.store(out + row.to(tl.int64) * vocab + token, gradient, member)


@kernel("inner", "outer_stride", "inner_stride", "size", "limit")
def _weighted_rows(
    matrix: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    weights: Ptr, index: Ptr, size: Int, starts: Ptr | None, limit: Int, out: Ptr | None, sums: Ptr | None,
) -> None:  # fmt: skip
    """Without `starts`, a row of `out` has `size` entries, and `index` holds their rows of `matrix`. With it, a row
    has the entries that `index` lists from its start on, and each brings the row that it came from."""
    line, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    if starts is not None:
        begin, end = tl.load(starts + line), tl.load(starts + line + 1)
    else:
        begin, end = line * size, (line + 1) * size
    total, plain = tl.zeros((DEPTH,), tl.float32), tl.zeros((ENTRIES,), tl.float32)
    for start in range(begin, end, ENTRIES):
        entry = start + tl.arange(0, ENTRIES)
        listed = tl.load(index + entry, entry < end, limit)
        live = listed < limit
        row = listed if starts is None else listed // size
        weight = tl.load(weights + (entry if starts is None else listed), live, 0.0)
        plain += weight
        if out is not None:
            offset = row_offset(row.to(tl.int32), inner, outer_stride, inner_stride, ALIGN)
            total += tl.sum(weight[:, None] * load_rows(matrix, offset, column, step, live, depth), 0)
    if out is not None:
        tl.store(out + line * depth + column, total, column < depth)
    if sums is not None:
        tl.store(sums + line, tl.sum(plain, 0), tl.program_id(1) == 0)


def backward(
    backend: Backend,
    p: Problem,
    stats: Tensor,
    kept: Tensor | None,
    upstream: Upstream,
    gradients: Gradients,
    live: int | None,
) -> None:
    assert p.support is not None
    size, depth, (of_x, of_weight, of_bias) = p.support.shape[-1], p.x.shape[-1], gradients
    of_logp = upstream.logp.view(-1).masked_fill(stats[:, PICKED.value].isneginf(), 0)  # a target outside the support
    if p.weight is None and of_x is not None:
        of_z, tokens = of_x.zero_(), None
    else:
        of_z, tokens = stats.new_empty(p.rows * size), stats.new_empty(p.rows * size, dtype=torch.int32)
    _support_gradient[(p.rows * -(-size // BLOCK.value),)](
        *source(p, kept), *arguments(p), p.softcap, stats, of_logp, upstream.entropy, of_z, tokens, num_warps=1
    )
    if p.weight is None or tokens is None:
        return
    parts = -(-depth // DEPTH.value)
    if of_x is not None:
        _weighted_rows[(p.rows, parts)](*addressing(p.weight), depth, of_z, tokens, size, None, p.vocab, of_x, None)
    if of_weight is not None or of_bias is not None:
        ascending, order = tokens.sort(stable=True)
        starts = torch.searchsorted(ascending, torch.arange(p.vocab + 1, dtype=torch.int32, device=order.device))
        _weighted_rows[(p.vocab, 1 if of_weight is None else parts)](
            *addressing(p.x), depth, of_z, order, size, starts, len(order), of_weight, of_bias
        )
