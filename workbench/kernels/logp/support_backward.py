"""The backward pass over a `support`, in Triton. Both gradients are weighted sums of gathered rows, summed in fp32.

For the weight gradient, the entries are sorted by token, so that each row of it is written once and in one order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Gradients, Problem, Upstream
from workbench.kernels.logp.rows import DEPTH, addressing, load_rows
from workbench.kernels.logp.softmax import exponential, row_gradient, row_offset, row_settings, through_cap
from workbench.kernels.logp.support_forward import VARYING, arguments, block_of, member_logits, source

MANY, FEW = tl.constexpr(8), tl.constexpr(2)  # rows that a program has in flight. Most tokens are in few supports
RUN = tl.constexpr(256)
MATRIX = "inner", "outer_stride", "inner_stride", "size"


@kernel(*VARYING, "of_logp", "of_entropy")
def _support_gradient(
    logits: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr,
    PACKED: tl.constexpr, support: Ptr, size: Int, targets: Ptr, temperatures: Ptr | None, temperature: Val, vocab: Int,
    ignore_index: Int, softcap: Val | None, stats: Ptr, of_logp: Ptr, of_entropy: Ptr | None, out: Ptr,
    tokens: Ptr | None, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The logits' gradient, laid out as they are. `tokens` gets each place's id, or `vocab` if it does not count."""
    parts = tl.cdiv(size, BLOCK)
    row, place = tl.program_id(0) // parts, tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    target, scale, live, _ = row_settings(targets, temperatures, temperature, row, row >= 0, vocab, ignore_index)
    ids = support + row.to(tl.int64) * size
    logits += row_offset(row, inner, outer_stride, inner_stride, ALIGN)
    token, z, live = member_logits(logits, step, PACKED, ids, place, size, vocab, live, softcap)
    top, constant, slope, hit = row_gradient(stats, of_logp, of_entropy, row, live, scale, softcap, FINITE=True)
    e, x = exponential(z, top, scale)
    gradient = tl.where(token == target, hit, through_cap(e * (constant + slope * x), z, softcap))
    if PACKED:
        tl.store(out + row.to(tl.int64) * size + place, gradient, place < size)
        tl.store(tokens + row.to(tl.int64) * size + place, tl.where(token >= 0, token, vocab), place < size)
    else:
        tl.store(out + row.to(tl.int64) * vocab + token, gradient, token >= 0)


@triton.jit
def sum_entries(
    matrix: Ptr, inner: Int, outer_stride: Int, inner_stride: Int, step: Int, ALIGN: tl.constexpr, depth: Int,
    weights: Ptr, index: Ptr, size: Int, limit: Int, begin: Val, end: Val, BY_TOKEN: tl.constexpr,
    ENTRIES: tl.constexpr = MANY,
) -> tuple[Val, Val]:  # fmt: skip
    """The sum of the entries' rows of `matrix` times their weights, and of the weights alone. `index` holds an entry's
    row. BY_TOKEN, it holds a place in the supports instead, which tells both the weight and the row."""
    column = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    total, plain = tl.zeros((DEPTH,), tl.float32), tl.zeros((ENTRIES,), tl.float32)
    for start in range(begin, end, ENTRIES):
        entry = start + tl.arange(0, ENTRIES)
        listed = tl.load(index + entry, entry < end, limit)
        live, row = listed < limit, listed // size if BY_TOKEN else listed
        weight = tl.load(weights + (listed if BY_TOKEN else entry), live, 0.0)
        offset = row_offset(row.to(tl.int32), inner, outer_stride, inner_stride, ALIGN)
        total += tl.sum(weight[:, None] * load_rows(matrix, offset, column, step, live, depth), 0)
        plain += weight
    return total, tl.sum(plain, 0)


@kernel(*MATRIX, "vocab")
def _support_hidden(
    weight: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    of_z: Ptr, tokens: Ptr, size: Int, vocab: Int, out: Ptr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    total, _ = sum_entries(
        weight, inner, outer_stride, inner_stride, step, ALIGN, depth, of_z, tokens, size, vocab, row * size,
        (row + 1) * size, False,
    )  # fmt: skip
    tl.store(out + row * depth + column, total, column < depth)


@kernel(*MATRIX, "entries")
def _support_runs(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    of_z: Ptr, order: Ptr, size: Int, entries: Int, ascending: Ptr, vocab: Int, runs: Ptr, plain_runs: Ptr,
) -> None:  # fmt: skip
    """Sums each RUN entries that have one token. A common word is in most rows' supports: too many for one program."""
    run, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    token = tl.load(ascending + run * RUN)
    if (token < vocab) & (token == tl.load(ascending + run * RUN + RUN - 1)):
        total, plain = sum_entries(
            hidden, inner, outer_stride, inner_stride, step, ALIGN, depth, of_z, order, size, entries, run * RUN,
            (run + 1) * RUN, True,
        )  # fmt: skip
        tl.store(runs + run * depth + column, total, column < depth)
        tl.store(plain_runs + run, plain, tl.program_id(1) == 0)


@kernel(*MATRIX, "entries")
def _support_weight(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    of_z: Ptr, order: Ptr, size: Int, entries: Int, starts: Ptr, runs: Ptr, plain_runs: Ptr, of_weight: Ptr | None,
    of_bias: Ptr | None, ADD: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    begin, end = tl.load(starts + token), tl.load(starts + token + 1)
    first, last = tl.cdiv(begin, RUN), end // RUN  # its whole runs
    total, plain = tl.zeros((DEPTH,), tl.float32), 0.0
    if ADD:
        if begin == end:
            return
        if of_weight is not None:
            total += tl.load(of_weight + token * depth + column, column < depth)
        if of_bias is not None:
            plain += tl.load(of_bias + token)
    for run in range(first, last):
        total += tl.load(runs + run * depth + column, column < depth)
        plain += tl.load(plain_runs + run)
    for part in range(tl.where(first < last, 2, 1)):  # the entries before those runs, and after
        rows, weights = sum_entries(
            hidden, inner, outer_stride, inner_stride, step, ALIGN, depth, of_z, order, size, entries,
            tl.where(part == 0, begin, last * RUN), tl.where((part == 0) & (first < last), first * RUN, end), True, FEW,
        )  # fmt: skip
        total, plain = total + rows, plain + weights
    if of_weight is not None:
        tl.store(of_weight + token * depth + column, total, column < depth)
    if of_bias is not None:
        tl.store(of_bias + token, plain, tl.program_id(1) == 0)


def sum_by_token(
    p: Problem, of_z: Tensor, size: int, ascending: Tensor, order: Tensor, of_weight: Tensor | None,
    of_bias: Tensor | None, add: bool,
) -> None:  # fmt: skip
    """`of_z` has `size` places a row. `order` lists those that count, sorted by their tokens, which are `ascending`."""
    depth = p.x.shape[-1]
    starts = torch.searchsorted(ascending, torch.arange(p.vocab + 1, dtype=torch.int32, device=order.device))
    count, parts = len(order) // RUN.value, 1 if of_weight is None else -(-depth // DEPTH.value)
    entries = *addressing(p.x), depth, of_z, order, size, of_z.numel()
    runs = of_z.new_empty((count + 1, depth)), of_z.new_empty(count + 1)
    _support_runs[(count, parts)](*entries, ascending, p.vocab, *runs)
    _support_weight[(p.vocab, parts)](*entries, starts, *runs, of_weight, of_bias, add, num_warps=2)


def backward(
    p: Problem, stats: Tensor, kept: Tensor | None, upstream: Upstream, gradients: Gradients, live: int | None
) -> None:
    assert p.support is not None
    size, depth, (of_x, of_weight, of_bias) = p.support.shape[-1], p.x.shape[-1], gradients
    if p.weight is None and of_x is not None:
        of_z, tokens = of_x.zero_(), None
    else:
        of_z, tokens = stats.new_empty(p.rows * size), stats.new_empty(p.rows * size, dtype=torch.int32)
    block, warps = block_of(size)
    _support_gradient[(p.rows * -(-size // block),)](
        *source(p, kept), *arguments(p), p.softcap, stats, *upstream, of_z, tokens, block, num_warps=warps
    )
    if p.weight is None or tokens is None:
        return
    if of_x is not None:
        _support_hidden[(p.rows, -(-depth // DEPTH.value))](
            *addressing(p.weight), depth, of_z, tokens, size, p.vocab, of_x
        )
    if of_weight is not None or of_bias is not None:
        ascending, order = tokens.sort(stable=True)
        sum_by_token(p, of_z, size, ascending, order, of_weight, of_bias, add=False)
