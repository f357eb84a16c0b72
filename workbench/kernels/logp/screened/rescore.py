"""A program a row: chooses the tokens to keep, computes their logits in full, and judges the result.

Reading the kept rows of the head bounds it. Masses are in units of the best token beside the target, so a row that is
all but certain keeps the digits of 1 - p. An error is a variance, over that of logits that are rounded to bf16.
"""

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Problem, Scores
from workbench.kernels.logp.rows import Packing, addressing, load_rows
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened import tiles as fields
from workbench.kernels.logp.screened.tiles import PARTS, RECORD, token_at
from workbench.kernels.logp.softmax import LN2, exponential, finish_row, rebase, row_offset, soft_cap

MASKED, CAPACITY = tl.constexpr(rules.MASKED), tl.constexpr(rules.CAPACITY)
FLOOR, SHARED, BF16_ERROR = map(tl.constexpr, (rules.FLOOR, rules.SHARED, rules.BF16_ERROR))
GAP, CROWDED = tl.constexpr(rules.GAP), tl.constexpr(rules.CROWDED)
AIM, HEAVIEST, REACH, LIMIT = map(tl.constexpr, (rules.AIM, rules.HEAVIEST, rules.REACH, rules.LIMIT))
SCREENED, EXACT_ENTROPY, EXACT = map(tl.constexpr, (rules.SCREENED, rules.EXACT_ENTROPY, rules.EXACT))
SUMMARY, VERDICT, COUNT = map(tl.constexpr, (rules.SUMMARY, rules.VERDICT, rules.COUNT))
CEILING, TOTAL, MOMENT, POSITION = map(tl.constexpr, (rules.CEILING, rules.TOTAL, rules.MOMENT, rules.POSITION))
TOKENS, CHANNELS = tl.constexpr(16), tl.constexpr(512)


@triton.jit
def _square(x: Val) -> Val:
    return x * x


@triton.jit
def _bf16_error(z: Val, scale: Val) -> Val:
    """In nats."""
    return (z.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * scale * (BF16_ERROR * LN2)


@triton.jit
def _relative_error(variance: Val) -> Val:
    """That of a token's mass, from the variance of its logit in nats. It outgrows the logit's once that is large."""
    return tl.sqrt(variance + FLOOR * FLOOR) * tl.exp(2 * variance)


@triton.jit
def _choose(
    partials: Ptr, tiles: Int, record: Ptr, tokens: Ptr, logits: Ptr, ENTROPY: tl.constexpr, TILES: tl.constexpr
) -> tuple[Val, ...]:
    """Lists the tokens from place 1 on, with their FP8 logits. Returns the count with the target; the tail's ceiling,
    total and moment; for the scores and the entropy, the error that a unit of noise gives, by tile and shared; and
    the mass in the nat above the threshold, over the tail's."""
    tile = tl.arange(0, TILES)
    quads = tl.load(partials + tile[:, None] * 4 + tl.arange(0, 4)[None, :], (tile < tiles)[:, None], 0.0)
    even, odd = tl.split(quads.reshape(TILES, 2, 2))
    best, totals = tl.split(even)
    second, moments = tl.split(odd)
    best, second = tl.where(tile < tiles, best, MASKED), tl.where(tile < tiles, second, MASKED)
    scale, top = tl.load(record + fields.SCALE), tl.max(best, 0)
    first_mass, first_x = exponential(best, top, scale)
    second_mass, second_x = exponential(second, top, scale)
    totals, moments = rebase(best, totals, moments, top, scale)
    others, picked = tl.sum(totals, 0), tl.load(record + fields.PICKED)
    picked_x = (picked - top) * scale
    chance = 1 / (1 + tl.exp2(tl.log2(others) - picked_x))
    first_error, second_error = _bf16_error(best, scale) * first_mass, _bf16_error(second, scale) * second_mass
    picked_error = _bf16_error(picked, scale) * chance
    unit = (1 - chance) / others  # a mass's probability. An error in a token that is all but certain changes little
    in_bf16 = _square(first_error * (1 - first_mass * unit)) + _square(second_error * (1 - second_mass * unit))
    in_bf16 = tl.sum(in_bf16, 0) + _square(picked_error * others)

    noise = _relative_error(_square(tl.load(record + fields.USUAL) * scale * LN2))
    least = tl.minimum(tl.sqrt(in_bf16) * AIM / noise, others * HEAVIEST)
    threshold = top + tl.minimum(tl.log2(least) / scale, tl.load(record + fields.WORST) * -REACH)
    threshold = tl.where(threshold > MASKED / 2, threshold, MASKED / 2)
    keep_first, keep_second = best >= threshold, second >= threshold
    kept = keep_first.to(tl.int32) + keep_second.to(tl.int32)
    place = 1 + tl.cumsum(kept, 0) - kept
    for which in tl.static_range(2):
        key, at = second if which else best, place + which
        listed = (kept > which) & (at < CAPACITY)
        tl.store(tokens + at, token_at(tile, key.to(tl.int32, bitcast=True) & 255, tiles // PARTS), listed)
        tl.store(logits + at, key, listed)

    first_mass, second_mass = tl.where(keep_first, first_mass, 0.0), tl.where(keep_second, second_mass, 0.0)
    unseen = tl.where(keep_second, first_mass * 2.0**-23, 0.0)  # a third candidate may be lost in the total's rounding
    tails = tl.maximum(totals - first_mass - second_mass, unseen)
    tail_moments = moments - first_mass * first_x - second_mass * second_x
    tail, tail_moment = tl.sum(tails, 0), tl.sum(tail_moments, 0)
    errors = tl.sum(_square(tails), 0) / in_bf16, _square(tail) / in_bf16, 0.0, 0.0
    if ENTROPY:  # a logit moves it by its mass times its distance from the mean logit
        moment = tl.sum(moments, 0)
        mean = moment * unit + chance * picked_x
        in_bf16 = tl.sum(_square(first_error * (first_x - mean)) + _square(second_error * (second_x - mean)), 0)
        in_bf16 += _square(picked_error * (picked_x * others - moment))
        by_tile = tl.sum(_square(tail_moments - mean * tails), 0)
        errors = errors[0], errors[1], by_tile / in_bf16, _square(tail_moment - mean * tail) / in_bf16

    edge = threshold + 1 / (scale * LN2)
    near = tl.sum(tl.where(best < edge, first_mass, 0.0) + tl.where(second < edge, second_mass, 0.0), 0)
    near /= tl.maximum(tail, 1e-30)
    highest = tl.max(tl.minimum(tl.where(keep_first, tl.exp2(second_x), tl.exp2(first_x)), tails), 0)
    ceiling = top + tl.log2(tl.maximum(highest, 2.0**-40)) / scale
    tail, tail_moment = rebase(top, tail, tail_moment, ceiling, scale)
    return 1 + tl.sum(kept, 0), ceiling, tail, tail_moment, errors, near


@triton.jit
def _verdict(errors: Val, near: Val, variance: Val, worst: Val, drift: Val) -> Val:
    """A NaN anywhere makes the row exact."""
    noise, gap = _relative_error(variance), tl.maximum(1 - near * GAP, 0.0)
    beneath = variance + _square(_square(gap)) * tl.maximum(worst - variance, 0.0)
    shared = noise * SHARED + gap * (_relative_error(beneath) * CROWDED + beneath / 2)
    shared += tl.maximum(near - 1, 0.0) * variance + drift
    scores = _square(noise) * errors[0] + _square(shared) * errors[1] <= LIMIT * LIMIT
    entropy = _square(noise) * errors[2] + _square(shared) * errors[3] <= LIMIT * LIMIT
    return tl.where(scores, tl.where(entropy, SCREENED, EXACT_ENTROPY), EXACT)


@triton.jit
def _exact_logits(
    state: Ptr, step: Int, weight: Ptr, pitch: Int, weight_step: Int, depth: Int, bias: Ptr | None, bias_step: Int,
    softcap: Val | None, tokens: Ptr, logits: Ptr, count: Int,
) -> None:  # fmt: skip
    for start in range(0, count, TOKENS):
        place = start + tl.arange(0, TOKENS)
        listed = place < count
        token, sums = tl.load(tokens + place, listed, 0).to(tl.int64), tl.zeros((TOKENS, CHANNELS), tl.float32)
        for done in range(0, depth, CHANNELS):
            channel = done + tl.arange(0, CHANNELS)
            mine = tl.load(state + channel.to(tl.int64) * step, channel < depth, 0.0).to(tl.float32)
            sums += load_rows(weight, token * pitch, channel, weight_step, listed, depth) * mine[None, :]
        z = tl.sum(sums, 1)
        if bias is not None:
            z += tl.load(bias + token * bias_step).to(tl.float32)
        tl.store(logits + place, soft_cap(z, softcap), listed)


@kernel("inner", "outer_stride", "inner_stride", "targets", "ignore_index", "first", "unscreened")
def _rescore(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr,
    weight: Ptr, pitch: Int, weight_step: Int, depth: Int, bias: Ptr | None, bias_step: Int, softcap: Val | None,
    targets: Ptr, ignore_index: Int, scored: Ptr, order: Ptr, first: Int, records: Ptr, partials: Ptr, tiles: Int,
    tokens: Ptr, logits: Ptr, summary: Ptr, unscreened: Ptr, logp: Ptr, entropy: Ptr | None, stats: Ptr,
    TILES: tl.constexpr,
) -> None:  # fmt: skip
    here = tl.program_id(0).to(tl.int64)
    row, record = tl.load(order + first + here), records + here * RECORD
    target = tl.load(targets + row).to(tl.int64)
    tokens, logits = tokens + row.to(tl.int64) * CAPACITY, logits + row.to(tl.int64) * CAPACITY
    count, verdict = 0, SCREENED
    if first + here >= tl.load(scored):
        blank = tl.where(target == ignore_index, 0.0, float("nan"))
        tl.store(logp + row, blank)
        if entropy is not None:
            tl.store(entropy + row, blank)
    else:
        tl.store(tokens, target)
        count, ceiling, tail, moment, errors, near = _choose(
            partials + here * tiles * 4, tiles, record, tokens, logits, entropy is not None, TILES
        )
        scale = tl.load(record + fields.SCALE)
        variance = _square(tl.load(record + fields.USUAL) * scale * LN2)
        worst = _square(tl.load(record + fields.WORST) * scale * LN2)
        fits = (count <= CAPACITY) & (worst < float("inf"))
        verdict = tl.where(fits, _verdict(errors, near, variance, worst, 0.0), EXACT)
        if verdict != EXACT:
            place = tl.arange(0, CAPACITY)
            other = (place > 0) & (place < count)
            tl.debug_barrier()  # here and below, a thread reads what others have written
            rough = tl.load(logits + place, other, 0.0)
            tl.debug_barrier()
            state = hidden + row_offset(row, inner, outer_stride, inner_stride, ALIGN)
            _exact_logits(
                state, step, weight, pitch, weight_step, depth, bias, bias_step, softcap, tokens, logits, count
            )
            tl.debug_barrier()
            z = tl.load(logits + place, other, float("-inf"))

            # The kept tokens show the noise as it is, and any error that they share beyond chance.
            residual, shown = tl.where(other, z - rough, 0.0) * (scale * LN2), tl.maximum(count - 1, 1).to(tl.float32)
            drift = tl.maximum(tl.abs(tl.sum(residual, 0)) / shown - 3 * tl.sqrt(variance / shown), 0.0)
            seen = tl.sum(_square(residual), 0) / shown
            verdict = _verdict(errors, near, tl.where(seen < variance, variance, seen), worst, drift)

            top = tl.maximum(tl.max(z, 0), ceiling)
            e, x = exponential(z, top, scale)
            rest = rebase(ceiling, tail, moment, top, scale)
            sums = top, tl.sum(e, 0) + rest[0], tl.sum(e * x, 0) + rest[1]
            finish_row(*sums, tl.load(logits), scale, row >= 0, 0.0, row, row >= 0, logp, entropy, stats)
        tl.store(summary + row.to(tl.int64) * SUMMARY + CEILING, ceiling)
        tl.store(summary + row.to(tl.int64) * SUMMARY + TOTAL, tail)
        tl.store(summary + row.to(tl.int64) * SUMMARY + MOMENT, moment)
        position = (first + here).to(tl.int32).to(tl.float32, bitcast=True)
        tl.store(summary + row.to(tl.int64) * SUMMARY + POSITION, position)
    tl.store(summary + row.to(tl.int64) * SUMMARY + VERDICT, verdict)
    tl.store(summary + row.to(tl.int64) * SUMMARY + COUNT, count)
    tl.store(unscreened + row, tl.where(verdict == SCREENED, -1, target))


def rescore(
    p: Problem, packing: Packing, rows: range, records: Tensor, partials: Tensor, unscreened: Tensor, scores: Scores
) -> None:
    """Finishes the packed `rows`. `unscreened` gets the target of each that must be computed exactly, or else -1."""
    assert p.weight is not None
    tiles = partials.shape[1]
    block = triton.next_power_of_2(tiles)
    _rescore[(len(rows),)](
        *addressing(p.x), p.weight, *p.weight.stride(), p.weight.shape[1], p.bias,
        1 if p.bias is None else p.bias.stride(0), p.softcap, p.target, p.ignore_index, packing.scored, packing.order,
        rows.start, records, partials, tiles, *rules.kept_views(p, scores.kept), unscreened, *scores[:3], block,
        num_warps=8 if block <= 2048 else 16,
    )  # fmt: skip
