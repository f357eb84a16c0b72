"""The forward pass over a `support`, in Triton. Reading the kept rows of the head bounds it.

It is built to give the sampler's bits. The logits come from the same matrix instructions, summed in the same order,
though one column of the product would do. Their exponentials are summed in fp64, where the order does not show.
"""

import triton
import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val, dot_precision, kernel
from workbench.kernels.logp.problem import Problem, Scores
from workbench.kernels.logp.rows import addressing
from workbench.kernels.logp.softmax import LARGEST, exponential, finish_row, row_offset, row_settings, soft_cap
from workbench.kernels.logp.tiles import Backend

IDS, BLOCK = tl.constexpr(64), tl.constexpr(128)  # places a program of the product; places a step of the softmax
VARYING = "inner", "outer_stride", "inner_stride", "targets", "temperatures", "ignore_index", "support", "size"


@triton.jit
def members(ids: Ptr, place: Val, size: Int, vocab: Int, live: Val) -> tuple[Val, Val]:
    """Returns a row's ids at these places, and which count: an id that is repeated counts once."""
    token = tl.load(ids + place, live & (place < size), -1)
    before = tl.load(ids + place - 1, live & (place > 0) & (place < size), -1)
    return token.to(tl.int64), (token >= 0) & (token < vocab) & (token != before)


@triton.jit
def support_settings(
    support: Ptr, size: Int, targets: Ptr, temperatures: Ptr | None, temperature: Val, row: Val, vocab: Int,
    ignore_index: Int,
) -> tuple[Ptr, Val, Val, Val, Val]:  # fmt: skip
    """The row's ids, and its `row_settings`. An id outside the vocabulary spoils the row."""
    target, scale, live, blank = row_settings(targets, temperatures, temperature, row, row >= 0, vocab, ignore_index)
    ids = support + row.to(tl.int64) * size
    return ids, target, scale, live & (tl.load(ids) >= -1) & (tl.load(ids + size - 1) < vocab), blank


@triton.jit
def member_logits(
    logits: Ptr, step: Int, PACKED: tl.constexpr, ids: Ptr, place: Val, size: Int, vocab: Int, live: Val,
    softcap: Val | None,
) -> tuple[Val, Val, Val]:  # fmt: skip
    """`members`, and their capped logits. PACKED logits lie by place, and the others by id."""
    token, member = members(ids, place, size, vocab, live)
    z = tl.load(logits + (place if PACKED else token * step), member, 0.0).to(tl.float32)
    return token, member, tl.where(member, soft_cap(z, softcap), float("-inf"))


@kernel(*VARYING)
def _support_logits(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr,
    support: Ptr, size: Int, targets: Ptr, temperatures: Ptr | None, temperature: Val, vocab: Int, ignore_index: Int,
    weight: Ptr, weight_pitch: Int, weight_step: Int, depth: Int, bias: Ptr | None, bias_step: Int, lost: Val, out: Ptr,
    PRECISION: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    parts = tl.cdiv(size, IDS)
    row, place = tl.program_id(0) // parts, tl.program_id(0) % parts * IDS + tl.arange(0, IDS)
    ids, _, _, live, _ = support_settings(support, size, targets, temperatures, temperature, row, vocab, ignore_index)
    token, member = members(ids, place, size, vocab, live)
    if tl.max(member.to(tl.int32), 0) > 0:
        k, first = tl.arange(0, BK), tl.arange(0, 16) == 0
        a = weight + token[:, None] * weight_pitch + k.to(tl.int64)[None, :] * weight_step
        b = hidden + row_offset(row, inner, outer_stride, inner_stride, ALIGN) + k.to(tl.int64) * step
        b = tl.broadcast_to(b[:, None], (BK, 16))
        sums = tl.zeros((IDS, 16), tl.float32)
        for done in range(0, depth, BK):
            inside = k < depth - done
            tokens = tl.load(a + tl.cast(weight_step, tl.int64) * done, member[:, None] & inside[None, :], 0.0)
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
    ignore_index: Int, softcap: Val | None, logp: Ptr, entropy: Ptr | None, stats: Ptr,
) -> None:  # fmt: skip
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    ids, target, scale, live, blank = support_settings(
        support, size, targets, temperatures, temperature, row, vocab, ignore_index
    )
    logits += row_offset(row, inner, outer_stride, inner_stride, ALIGN)
    top, picked = tl.full((), -LARGEST, tl.float32), tl.full((), float("-inf"), tl.float32)
    for start in range(0, size, BLOCK):
        token, member, z = member_logits(logits, step, PACKED, ids, start + lanes, size, vocab, live, softcap)
        top = tl.maximum(top, tl.max(z, 0))
        hit = member & (token == target)
        picked = tl.where(tl.max(hit.to(tl.int32), 0) > 0, tl.sum(tl.where(hit, z, 0.0), 0), picked)
    totals, moments = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for start in range(0, size, BLOCK):
        token, _, z = member_logits(logits, step, PACKED, ids, start + lanes, size, vocab, live, softcap)
        e, x = exponential(tl.where(token == target, float("-inf"), z), top, scale)
        totals, moments = totals + e.to(tl.float64), moments + (e * x).to(tl.float64)
    others, moment = tl.sum(totals, 0).to(tl.float32), tl.sum(moments, 0).to(tl.float32)
    others = tl.where((others == 0) & (picked == float("-inf")), 1.0, others)  # an empty support gives -inf too
    finish_row(top, others, moment, picked, scale, live, blank, row, row >= 0, logp, entropy, stats)


def arguments(p: Problem) -> tuple[object, ...]:
    """Those of `support_settings`."""
    assert p.support is not None
    return p.support, p.support.shape[-1], p.target, p.temperatures, p.temperature, p.vocab, p.ignore_index


def source(p: Problem, kept: Ptr | None) -> tuple[object, ...]:
    """Where the logits are: in the argument, or packed in what the forward pass keeps."""
    assert p.support is not None
    if p.weight is None:
        return *addressing(p.x), False
    return kept, 1, p.support.shape[-1], 0, 1, 1, True


def forward(backend: Backend, p: Problem, scores: Scores) -> None:
    assert p.support is not None
    if p.weight is not None:
        depth = p.x.shape[-1]
        _support_logits[(p.rows * -(-p.support.shape[-1] // IDS.value),)](
            *addressing(p.x), *arguments(p), p.weight, *p.weight.stride(), depth,
            p.bias, 1 if p.bias is None else p.bias.stride(0), backend.lost_share(depth), scores.kept,
            dot_precision(p.weight.dtype), 256 // p.weight.itemsize, num_warps=4, num_stages=3,
        )  # fmt: skip
    _support_softmax[(p.rows,)](
        *source(p, scores.kept), *arguments(p), p.softcap, *scores[:3], num_warps=1, enable_fp_fusion=False
    )
