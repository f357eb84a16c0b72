"""The forward pass over a `support`, in Triton. Reading the kept rows of the head bounds it.

It is built to give the sampler's bits. The logits come from the same matrix instructions, summed in the same order,
though one column of the product would do. Their exponentials are summed in fp64, where the order does not show.
"""

import triton
import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val, dot_precision, kernel
from workbench.kernels.logp.problem import UNSORTED, Problem, Scores
from workbench.kernels.logp.rows import addressing
from workbench.kernels.logp.softmax import LARGEST, exponential, finish_row, row_offset, row_settings, soft_cap
from workbench.kernels.logp.tiles import head_arguments

IDS = tl.constexpr(64)  # places a program of the product
VARYING = "inner", "outer_stride", "inner_stride", "targets", "temperatures", "ignore_index", "support", "size"


@triton.jit
def _repeated(ids: Ptr, place: Val, given: Val, size: Int) -> Val:
    """Whether an earlier place has the same id. A row that is longer than `place` is sorted."""
    before = tl.load(ids + place - 1, (place > 0) & (place < size), -1)
    token, repeated = given.to(tl.int32), given == before
    falls = (place > 0) & (token.to(tl.uint32) < before.to(tl.uint32))  # the samplers' rows never do
    if (size <= place.shape[0]) & (tl.max(falls.to(tl.int32), 0) > 0):
        for start in range(0, size, 8):
            for nth in tl.static_range(8):
                other = tl.load(ids + start + nth, start + nth < size, -1).to(tl.int32)
                repeated |= (token == other) & (place > start + nth)
    return repeated


@triton.jit
def member_logits(
    logits: Ptr, step: Int, PACKED: tl.constexpr, ids: Ptr, place: Val, size: Int, vocab: Int, live: Val,
    softcap: Val | None,
) -> tuple[Val, Val, Val]:  # fmt: skip
    """Returns the ids at these places, with -1 for those that do not count, and their capped logits. An id outside the
    vocabulary spoils the row, so it also returns whether that is still live. PACKED logits lie by place, not by id."""
    given, least, most = tl.load(ids + place, place < size, -1), tl.load(ids), tl.load(ids + size - 1)
    valid = live & (given >= 0) & (given < vocab)
    z = tl.load(logits + (place if PACKED else given.to(tl.int64) * step), valid, 0.0).to(tl.float32)
    live &= (least >= -1) & (most < vocab) & (tl.max(((given < -1) | (given >= vocab)).to(tl.int32), 0) == 0)
    member = valid & ~_repeated(ids, place, given, size) & live
    return tl.where(member, given.to(tl.int32), -1), tl.where(member, soft_cap(z, softcap), float("-inf")), live


@kernel(*VARYING)
def _support_logits(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr,
    support: Ptr, size: Int, targets: Ptr, temperatures: Ptr | None, temperature: Val, vocab: Int, ignore_index: Int,
    weight: Ptr, token_stride: Int, channel_stride: Int, depth: Int, WHOLE: tl.constexpr, lost: Val, bias: Ptr | None,
    bias_step: Int, out: Ptr, PRECISION: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    parts, depth = tl.cdiv(size, IDS), depth // WHOLE * WHOLE
    row, place = tl.program_id(0) // parts, tl.program_id(0) % parts * IDS + tl.arange(0, IDS)
    _, _, live, _ = row_settings(targets, temperatures, temperature, row, row >= 0, vocab, ignore_index)
    token = tl.load(support + row.to(tl.int64) * size + place, place < size, -1).to(tl.int64)
    member = live & (token >= 0) & (token < vocab)
    if tl.max(member.to(tl.int32), 0) > 0:
        k, first = tl.arange(0, BK), tl.arange(0, 16) == 0
        a = weight + tl.multiple_of(token * token_stride, WHOLE)[:, None] + k.to(tl.int64)[None, :] * channel_stride
        b = hidden + row_offset(row, inner, outer_stride, inner_stride, ALIGN) + k.to(tl.int64) * step
        b = tl.broadcast_to(b[:, None], (BK, 16))
        sums = tl.zeros((IDS, 16), tl.float32)
        for done in range(0, depth, BK):
            inside = k < depth - done
            tokens = tl.load(a + tl.cast(channel_stride, tl.int64) * done, member[:, None] & inside[None, :], 0.0)
            state = tl.load(b + tl.cast(step, tl.int64) * done, inside[:, None] & first[None, :], 0.0)
            sums = tl.dot(tokens, state, sums, input_precision=PRECISION)
        z = tl.sum(tl.where(first[None, :], sums, 0.0), 1)
        z = tl.fma(z, lost, z)
        if bias is not None:
            z += tl.load(bias + token * bias_step, member, 0.0).to(tl.float32)
        tl.store(out + row.to(tl.int64) * size + place, z, member)


@kernel(*VARYING)
def _support_softmax(
    logits: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr,
    PACKED: tl.constexpr, support: Ptr, size: Int, targets: Ptr, temperatures: Ptr | None, temperature: Val, vocab: Int,
    ignore_index: Int, softcap: Val | None, logp: Ptr, entropy: Ptr | None, stats: Ptr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    target, scale, live, blank = row_settings(targets, temperatures, temperature, row, row >= 0, vocab, ignore_index)
    ids = support + row.to(tl.int64) * size
    logits += row_offset(row, inner, outer_stride, inner_stride, ALIGN)
    top, picked = tl.full((), -LARGEST, tl.float32), tl.full((), float("-inf"), tl.float32)
    token, z = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, size, BLOCK):
        token, z, live = member_logits(logits, step, PACKED, ids, start + lanes, size, vocab, live, softcap)
        top = tl.maximum(top, tl.max(z, 0))
        hit = token == target
        picked = tl.where(tl.max(hit.to(tl.int32), 0) > 0, tl.sum(tl.where(hit, z, 0.0), 0), picked)
    totals, moments = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for start in range(0, size, BLOCK):
        if size > BLOCK:
            token, z, _ = member_logits(logits, step, PACKED, ids, start + lanes, size, vocab, live, softcap)
        e, x = exponential(tl.where(token == target, float("-inf"), z), top, scale)
        totals, moments = totals + e.to(tl.float64), moments + (e * x).to(tl.float64)
    others, moment = tl.sum(totals, 0).to(tl.float32), tl.sum(moments, 0).to(tl.float32)
    others = tl.where((others == 0) & (picked == float("-inf")), 1.0, others)  # an empty support gives -inf too
    finish_row(top, others, moment, picked, scale, live, blank, row, row >= 0, logp, entropy, stats)


def arguments(p: Problem) -> tuple[object, ...]:
    """The support, and those of `row_settings`."""
    assert p.support is not None
    return p.support, p.support.shape[-1], p.target, p.temperatures, p.temperature, p.vocab, p.ignore_index


def block_of(size: int) -> tuple[int, int]:
    """The places that a program takes at once, and its warps."""
    block = min(max(1 << (size - 1).bit_length(), 64), UNSORTED)
    return block, max(block // 128, 1)


def source(p: Problem, kept: Ptr | None) -> tuple[object, ...]:
    """Where the logits are: in the argument, or packed in what the forward pass keeps."""
    assert p.support is not None
    if p.weight is None:
        return *addressing(p.x), False
    return kept, 1, p.support.shape[-1], 0, 1, 1, True


def forward(p: Problem, scores: Scores) -> None:
    assert p.support is not None
    if p.weight is not None:
        _support_logits[(p.rows * -(-p.support.shape[-1] // IDS.value),)](
            *addressing(p.x), *arguments(p), *head_arguments(p.weight), p.bias,
            1 if p.bias is None else p.bias.stride(0), scores.kept,
            dot_precision(p.weight.dtype), 256 // p.weight.itemsize, num_warps=4, num_stages=3,
        )  # fmt: skip
    block, warps = block_of(p.support.shape[-1])
    _support_softmax[(p.rows,)](
        *source(p, scores.kept), *arguments(p), p.softcap, *scores[:3], block, num_warps=warps, enable_fp_fusion=False
    )
