"""Which of a row's tokens a threshold keeps, and the error that the others are predicted to leave.

Masses are in units of the best token beside the target, so a row that is all but certain keeps the digits of 1 - p.
An error is a variance, over that of logits that are rounded to bf16. A row's `tiles` are its partials: the best and
second logits, and the totals and moments against the row's top.
"""

import triton
import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened.layout import PARTS, token_at
from workbench.kernels.logp.softmax import LN2, exponential, rebase

MASKED, CAPACITY = tl.constexpr(rules.MASKED), tl.constexpr(rules.CAPACITY)
FLOOR, SHARED, BF16_ERROR = map(tl.constexpr, (rules.FLOOR, rules.SHARED, rules.BF16_ERROR))
GAP, CROWDED, CUT, SELECTED = map(tl.constexpr, (rules.GAP, rules.CROWDED, rules.CUT, rules.SELECTED))
AIM, HEAVIEST, LIMIT = map(tl.constexpr, (rules.AIM, rules.HEAVIEST, rules.LIMIT))


@triton.jit
def square(x: Val) -> Val:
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
def load_tiles(partials: Ptr, count: Int, scale: Val, top: Val | None, TILES: tl.constexpr) -> tuple[Val, Val]:
    """Also returns the top, which it finds unless it is given."""
    tile = tl.arange(0, TILES)
    quads = tl.load(partials + tile[:, None] * 4 + tl.arange(0, 4)[None, :], (tile < count)[:, None], 0.0)
    even, odd = tl.split(quads.reshape(TILES, 2, 2))
    best, totals = tl.split(even)
    second, moments = tl.split(odd)
    best, second = tl.where(tile < count, best, MASKED), tl.where(tile < count, second, MASKED)
    if top is None:
        top = tl.max(best, 0)
    totals, moments = rebase(best, totals, moments, top, scale)
    return (best, second, totals, moments), top


@triton.jit
def yardstick(tiles: Val, top: Val, picked: Val, scale: Val, variance: Val, ENTROPY: tl.constexpr) -> tuple[Val, Val]:
    """Returns bf16's error in the scores and in the entropy, with the mean x; and the threshold that meets the aim."""
    best, second, totals, moments = tiles
    first_mass, first_x = exponential(best, top, scale)
    second_mass, second_x = exponential(second, top, scale)
    others, picked_x = tl.sum(totals, 0), (picked - top) * scale
    chance = 1 / (1 + tl.exp2(tl.log2(others) - picked_x))
    first_error, second_error = _bf16_error(best, scale) * first_mass, _bf16_error(second, scale) * second_mass
    picked_error = _bf16_error(picked, scale) * chance
    unit = (1 - chance) / others  # a mass's probability. An error in a token that is all but certain changes little
    in_scores = square(first_error * (1 - first_mass * unit)) + square(second_error * (1 - second_mass * unit))
    in_scores, in_entropy, mean = tl.sum(in_scores, 0) + square(picked_error * others), 1.0, 0.0
    if ENTROPY:  # a logit moves it by its mass times its distance from the mean logit
        moment = tl.sum(moments, 0)
        mean = moment * unit + chance * picked_x
        in_entropy = tl.sum(square(first_error * (first_x - mean)) + square(second_error * (second_x - mean)), 0)
        in_entropy += square(picked_error * (picked_x * others - moment))
    least = tl.minimum(tl.sqrt(in_scores) * AIM / _relative_error(variance), others * HEAVIEST)
    return (in_scores, in_entropy, mean), top + tl.log2(least) / scale


@triton.jit
def _list(keys: Val, listed: Val, at: Val, all_tiles: Int, tokens: Ptr, logits: Ptr) -> None:
    token = token_at(tl.arange(0, keys.shape[0]), keys.to(tl.int32, bitcast=True) & 255, all_tiles // PARTS)
    tl.store(tokens + at, token, listed & (at < CAPACITY))
    tl.store(logits + at, keys, listed & (at < CAPACITY))


@triton.jit
def list_between(tiles: Val, threshold: Val, above: Val, all_tiles: Int, tokens: Ptr, logits: Ptr, count: Int) -> Val:
    """Appends the tokens from `threshold` up to those `above`, with their FP8 logits. Returns the new count."""
    best, second, _, _ = tiles
    with_first, with_second = (best >= threshold) & (best < above), (second >= threshold) & (second < above)
    added = with_first.to(tl.int32) + with_second.to(tl.int32)
    end = count + tl.cumsum(added, 0)
    _list(best, with_first, end - added, all_tiles, tokens, logits)
    _list(second, with_second, end - 1, all_tiles, tokens, logits)
    return count + tl.sum(added, 0)


@triton.jit
def tail_below(tiles: Val, top: Val, scale: Val, threshold: Val, bf16: Val, ENTROPY: tl.constexpr) -> tuple[Val, ...]:
    """Returns its total and moment, a bound on its logits, and its exposure. That is the shares of its mass that the
    nats above and below the threshold have; and the errors that a unit of noise gives, by tile and shared."""
    best, second, totals, moments = tiles
    first_mass, first_x = exponential(best, top, scale)
    second_mass, second_x = exponential(second, top, scale)
    with_first, with_second, nat = best >= threshold, second >= threshold, 1 / (scale * LN2)
    first_kept, second_kept = tl.where(with_first, first_mass, 0.0), tl.where(with_second, second_mass, 0.0)
    unseen = tl.where(with_second, first_mass * 2.0**-23, 0.0)  # a third candidate may be lost in the total's rounding
    totals = tl.maximum(totals - first_kept - second_kept, unseen)
    highest = tl.max(tl.minimum(tl.where(with_first, second_mass, first_mass), totals), 0)
    near = tl.where(best < threshold + nat, first_kept, 0.0) + tl.where(second < threshold + nat, second_kept, 0.0)
    under = tl.where(best > threshold - nat, first_mass - first_kept, 0.0)
    under += tl.where(second > threshold - nat, second_mass - second_kept, 0.0)

    in_scores, in_entropy, mean = bf16
    total, moment, by_tile = tl.sum(totals, 0), 0.0, 0.0
    if ENTROPY:
        moments -= first_kept * first_x + second_kept * second_x
        moment, by_tile = tl.sum(moments, 0), tl.sum(square(moments - mean * totals), 0)
    shares = tl.sum(near, 0) / tl.maximum(total, 1e-30), tl.sum(under, 0) / tl.maximum(total, 1e-30)
    scores = tl.sum(square(totals), 0) / in_scores, square(total) / in_scores
    entropy = by_tile / in_entropy, square(moment - mean * total) / in_entropy
    return total, moment, top + tl.log2(tl.maximum(highest, 2.0**-40)) / scale, (shares, scores, entropy)


@triton.jit
def within_limit(exposure: Val, variance: Val, worst: Val, drift: Val, limit: Val) -> tuple[Val, Val]:
    """Whether logp is within LIMIT, and all results within `limit`. With a NaN anywhere they are not."""
    shares, scores, entropy = exposure
    near, under = shares
    noise, gap = _relative_error(variance), tl.maximum(1 - near * GAP, 0.0)
    beneath = variance + square(square(gap)) * tl.maximum(worst - variance, 0.0)
    shared = noise * SHARED + gap * (_relative_error(beneath) * CROWDED + beneath / 2)
    shared += tl.maximum(near - 1, 0.0) * variance + tl.maximum(under - CUT, 0.0) * SELECTED * noise + drift
    in_scores = square(noise) * scores[0] + square(shared) * scores[1]
    in_entropy = square(noise) * entropy[0] + square(shared) * entropy[1]
    return in_scores <= LIMIT * LIMIT, (in_scores <= limit * limit) & (in_entropy <= limit * limit)
