"""The filters and the draw over keys that a Triton program holds in its registers, in the order of their ids."""

import triton
import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val
from workbench.kernels.sampling.keys import ID_BITS, Filters, Row, goal_of, logit_of, lowest_key, mass_of, token_of

FEW = tl.constexpr(128)  # keys that are compared in pairs


@triton.jit
def _in_30_bits(weights: Val, goal: Val) -> tuple[Val, Val]:
    """The same shares of a smaller total, since sums in 32 bits take a fraction of the time."""
    total = tl.maximum(tl.sum(weights, 0), 1)
    shift = tl.maximum((total.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127 - 29, 0).to(tl.int64)
    small = ((weights + (tl.full((), 1, tl.int64) << shift >> 1)) >> shift).to(tl.int32)
    all_small = tl.sum(small, 0)
    scaled = tl.ceil(goal.to(tl.float64) * (all_small.to(tl.float64) / total.to(tl.float64))).to(tl.int32)
    return small, tl.where(goal > total, 2**31 - 1, tl.maximum(tl.minimum(scaled, all_small), 1))


@triton.jit
def _by_bisection(row: Row, keys: Val, weights: Val, goal: Val, low: Val) -> Val:
    """Finds the cut's logit a bit at a time, down to the last that its type has. Ties then count in their order."""
    LAST: tl.constexpr = 23 - row.logits.dtype.element_ty.fp_mantissa_width
    if weights.dtype == tl.int64:
        weights, goal = _in_30_bits(weights, goal)
    logits = (keys >> ID_BITS).to(tl.int32)
    floor, bit, excess = tl.full((), -(2**31), tl.int32), tl.full((), 31, tl.int32), tl.sum(weights, 0) - goal
    while (bit >= LAST) & (excess > 0):
        higher = floor ^ (tl.full((), 1, tl.int32) << bit)
        more = tl.sum(tl.where(logits >= higher, weights, 0), 0) - goal
        floor, excess, bit = tl.where(more >= 0, higher, floor), tl.where(more >= 0, more, excess), bit - 1
    if excess > 0:
        ties = tl.where(logits >> LAST == floor >> LAST, weights, 0)
        cut = tl.max(tl.where((ties > 0) & (tl.sum(ties, 0) - tl.cumsum(ties, 0) <= excess), keys, low), 0)
    else:
        cut = tl.where(excess < 0, low, tl.min(tl.where((logits >= floor) & (weights > 0), keys, 2**63 - 1), 0))
    return cut


@triton.jit
def cut_among(row: Row, keys: Val, weights: Val, goal: Val, low: Val) -> Val:
    """Where the weights of distinct keys, from the highest down, reach the goal. If they never do, it is `low`."""
    if keys.shape[0] <= FEW:
        reached = tl.sum(tl.where(keys[:, None] >= keys[None, :], weights[:, None], 0), 0) >= goal
        cut = tl.max(tl.where(reached, keys, low), 0)
    else:
        cut = _by_bisection(row, keys, weights, goal, low)
    return tl.maximum(cut, low)


@triton.jit
def pick(masses: Val, chance: Val) -> tuple[Val, Val]:
    """Returns a mask of the entry at that share of the sum, and the share of that entry."""
    sums, total = tl.cumsum(masses, 0), tl.sum(masses, 0)
    point = chance * total.to(tl.float64)
    whole = tl.minimum(tl.maximum(point.to(tl.int64), 0), total - 1)
    hit = (sums > whole) & (sums - masses <= whole)
    before, own = tl.sum(tl.where(hit, sums - masses, 0), 0), tl.sum(tl.where(hit, masses, 0), 0)
    return hit, (point - before.to(tl.float64)) / own.to(tl.float64)


@triton.jit
def draw_among(
    row: Row, keys: Val, cut: Val, f: Filters, whole_mass: Val, chance: Val, support: Ptr | None, support_size: Int
) -> tuple[Val, Val, Val]:
    """The keys from `cut` up hold all that top-k keeps. Returns the drawn key, and the kept tokens' mass and count."""
    if f.top_k == 1:
        drawn = tl.max(keys, 0)
        mass, kept = mass_of(logit_of(drawn), row), tl.full((), 1, tl.int32)
        if support is not None:
            tl.store(support, token_of(drawn))
    else:
        if f.top_k > 0:
            cut = cut_among(row, keys, (keys >= cut).to(tl.int32), tl.cast(f.top_k, tl.int32), cut)
        each = tl.where(keys >= cut, mass_of(logit_of(keys), row), 0)
        if f.top_p < 1:
            cut = cut_among(row, keys, each, goal_of(f.top_p, tl.where(f.top_k > 0, tl.sum(each, 0), whole_mass)), cut)
        left = keys >= tl.maximum(cut, lowest_key(row, f.min_p))
        each = tl.where(left, each, 0)
        mass, kept = tl.sum(each, 0), tl.sum(left.to(tl.int32), 0)
        drawn = tl.sum(tl.where(pick(each, chance)[0], keys, 0), 0)
        if support is not None:
            place = tl.cumsum(left.to(tl.int32), 0) - 1
            tl.store(support + place, token_of(keys), left & (place < support_size))
    return drawn, mass, kept
