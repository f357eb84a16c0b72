"""The sampler in portable Triton. After summaries.py, a program takes a row.

The tiles' maxima bound the cut from below. Where that leaves few tokens, they are gathered and compared in pairs.
Otherwise search.py narrows the cut over several passes. One uniform number then picks a token in the order of the ids.
"""

import triton
import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.rows import addressing
from workbench.kernels.logp.softmax import LARGEST, exponential, log_probability, row_offset, scale_of
from workbench.kernels.sampling import problem
from workbench.kernels.sampling.problem import Problem, Sample, Slab
from workbench.kernels.sampling.search import (
    BINS,
    FEW,
    LAST_ID,
    UNIT,
    Row,
    activate,
    collect,
    cut_among,
    cut_in_row,
    key_of,
    load_tiles,
    logit_of,
    mass_of,
    tally,
    token_of,
)
from workbench.kernels.sampling.settings import setting, setting_arguments
from workbench.kernels.sampling.summaries import MOST_TILES, summarise

TOP_P_SLACK = tl.constexpr(problem.TOP_P_SLACK)
ADDRESSING = "inner", "outer_stride", "inner_stride", "first"
SETTINGS = "temperatures", "t_stride", "top_ks", "k_stride", "top_k", "top_ps", "p_stride", "min_ps", "m_stride"
DRAW = "seeds", "seed_stride", "seed", "offsets", "offset_stride", "offset"


@triton.jit
def _uniform(seed: Val, offset: Val, stream: Val) -> Val:
    """As in philox.py."""
    zero = tl.full((), 0, tl.uint32)
    a, b, _, _ = tl.philox(
        seed.to(tl.int64), offset.to(tl.uint32), (offset.to(tl.int64) >> 32).to(tl.uint32), stream.to(tl.uint32), zero
    )
    return (a.to(tl.int64) << 21 | (b >> 11).to(tl.int64)).to(tl.float64) * 2.0**-53


@triton.jit
def _lowest_key(top: Val, bits: Val, scale: Val) -> Val:
    """Of the logits that lie at most so far below the top."""
    z = tl.maximum(top + bits / scale, -LARGEST)
    return key_of(z, LAST_ID) + tl.where(z - top < bits / scale, LAST_ID + 1, 0)


@triton.jit
def _goal(top_p: Val, mass: Val) -> Val:
    return tl.maximum(tl.ceil(top_p.to(tl.float64) * TOP_P_SLACK * mass.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def _pick(masses: Val, chance: Val) -> tuple[Val, Val]:
    """Returns a mask of the entry at that share of the sum, and the share of that entry."""
    sums, total = tl.cumsum(masses, 0), tl.sum(masses, 0)
    point = chance * total.to(tl.float64)
    whole = tl.minimum(tl.maximum(point.to(tl.int64), 0), total - 1)
    hit = (sums > whole) & (sums - masses <= whole)
    return hit, tl.sum(tl.where(hit, (point - (sums - masses).to(tl.float64)) / masses.to(tl.float64), 0.0), 0)


@triton.jit
def _draw_by_tile(row: Row, tops: Val, masses: Val, cut: Val, chance: Val, WIDTH: tl.constexpr) -> Val:
    hit, share = _pick(masses, chance)
    tile = tl.sum(tl.where(hit, tl.arange(0, masses.shape[0]), 0), 0)
    z, key = load_tiles(row, tile + tl.arange(0, 1), tl.arange(0, 1) == 0, WIDTH)
    z, key = tl.reshape(z, (WIDTH,)), tl.reshape(key, (WIDTH,))
    of_tile = Row(row.logits, row.step, row.vocab, tl.max(tl.where(hit, tops, -LARGEST), 0), row.scale)
    return tl.sum(tl.where(_pick(tl.where(key >= cut, mass_of(z, of_tile), 0), share)[0], key, 0), 0)


@triton.jit
def _logp(row: Row, z: Val, mass: Val) -> Val:
    return log_probability(z, row.top, tl.maximum(mass - mass_of(z, row), 0).to(tl.float32) / UNIT, row.scale)[0]


@kernel(*ADDRESSING, *SETTINGS, *DRAW, "row_first", "support_size")
def _draw(
    logits: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, vocab: Int,
    row_first: Int, first: Int, temperatures: Ptr | None, t_stride: Int, temperature: Val, top_ks: Ptr | None,
    k_stride: Int, top_k: Int, top_ps: Ptr | None, p_stride: Int, top_p: Val, min_ps: Ptr | None, m_stride: Int,
    min_p: Val, seeds: Ptr | None, seed_stride: Int, seed: tl.int64, offsets: Ptr | None, offset_stride: Int,
    offset: tl.int64, summaries: Ptr, scratch: Ptr, tokens: Ptr,
    logps: Ptr, full_logps: Ptr, kepts: Ptr, support: Ptr | None, support_size: Int, TILES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    here = tl.program_id(0)
    at, tile = first + here, tl.arange(0, TILES)
    mine, exists = summaries + (here * tl.cdiv(vocab, WIDTH) + tile) * 4, tile < tl.cdiv(vocab, WIDTH)
    totals, finite = tl.load(mine + 1, exists, 0.0), tl.load(mine + 2, exists, 0.0)
    tops = tl.where(finite > 0, tl.load(mine, exists, 0.0), float("-inf"))
    t, k = setting(temperatures, t_stride, temperature, at), setting(top_ks, k_stride, top_k, at).to(tl.int64)
    p, least = setting(top_ps, p_stride, top_p, at), setting(min_ps, m_stride, min_p, at)
    stream = tl.where(seed_stride == 0, at + 1, 0)
    chance = _uniform(setting(seeds, seed_stride, seed, at), setting(offsets, offset_stride, offset, at), stream)
    scale, good = scale_of(t)
    top = tl.max(tl.where(totals >= 0, tops, float("inf")), 0)  # NaN and +inf both leave a total of NaN
    good &= (k >= 0) & (p >= 0) & (p <= 1) & (least >= 0) & (least <= 1) & (tl.abs(top) <= LARGEST)
    k = tl.where(t == 0, 1, tl.where(k < vocab, k, 0))

    row = Row(logits + row_offset(row_first + here, inner, outer_stride, inner_stride, ALIGN), step, vocab, top, scale)
    active = scratch + here * (2 * TILES + BINS)
    by_tile, bins = active + TILES, active + 2 * TILES
    token, kept, logp, full_logp = -1, 0, float("nan"), float("nan")
    if good:
        masses = (totals * exponential(tops, top, scale)[0] * UNIT).to(tl.int64)
        whole_mass, highest = tl.sum(masses, 0), key_of(top, 0)
        by_min_p = _lowest_key(top, tl.log2(least), scale)
        cut, mass, kept, drawn, count = by_min_p, whole_mass, tl.sum(finite.to(tl.int32), 0), highest, -1
        settled = False
        if (k > 0) | (p < 1) | (least > 0):
            if (k > 0) & (p < 1):  # top-p needs the mass of all that top-k keeps
                cut = key_of(tl.full((), -LARGEST, tl.float32), LAST_ID)
            if (k > 0) | (p < 1):
                # Each maximum is some token's logit, so the tokens reach the goal no later than the maxima do.
                maxima = tl.max(tl.reshape(tops, (TILES // FEW, FEW)), 0)
                keys = key_of(maxima, LAST_ID - tl.arange(0, FEW))
                weights, goal = tl.where(k > 0, 1, mass_of(maxima, row)), tl.where(k > 0, k, _goal(p, mass))
                cut = tl.maximum(cut_among(keys, weights, goal, cut) & ~LAST_ID, cut)
            count = activate(tops, cut, active)
            found = collect(row, active, count, cut, bins, FEW, False, WIDTH)
            settled = found <= FEW
            if settled:
                few = tl.load(bins + tl.arange(0, FEW), tl.arange(0, FEW) < found, cut - 1)
                if k > 0:
                    cut = cut_among(few, tl.full((FEW,), 1, tl.int32), k, cut)
                each = tl.where(few >= cut, mass_of(logit_of(few), row), 0)
                if p < 1:
                    cut = cut_among(few, each, _goal(p, tl.where(k > 0, tl.sum(each, 0), mass)), cut)
                cut = tl.maximum(cut, by_min_p)
                each = tl.where(few >= cut, each, 0)
                mass, kept = tl.sum(each, 0), tl.sum((few >= cut).to(tl.int32), 0)
                drawn = tl.sum(tl.where(_pick(each, chance)[0], few, 0), 0)
            else:
                for by_mass in range(2):
                    if tl.where(by_mass == 1, p < 1, k > 0):
                        aim = tl.where(by_mass == 1, _goal(p, mass), k)
                        cut = cut_in_row(row, active, count, bins, aim, by_mass == 1, cut, highest, WIDTH)
                    if by_mass == 1:
                        cut = tl.maximum(cut, by_min_p)
                    if (by_mass == 1) | ((k > 0) & (p < 1)):
                        masses, kept = tally(row, active, count, cut, by_tile, TILES, WIDTH)
                        mass = tl.sum(masses, 0)
        if not settled:
            drawn = _draw_by_tile(row, tops, masses, cut, chance, WIDTH)
        token, logp, full_logp = (
            token_of(drawn),
            _logp(row, logit_of(drawn), mass),
            _logp(row, logit_of(drawn), whole_mass),
        )
        if support is not None:
            if count < 0:
                count = activate(tops, cut, active)
            collect(row, active, count, cut, support + at.to(tl.int64) * support_size, support_size, True, WIDTH)
    tl.store(tokens + at, token)
    tl.store(logps + at, logp)
    tl.store(full_logps + at, full_logp)
    tl.store(kepts + at, kept)
    if support is not None:
        for start in range(kept, support_size, FEW):
            place = start + tl.arange(0, FEW)
            tl.store(support + at.to(tl.int64) * support_size + place, -1, place < support_size)


def _launch(p: Problem, slab: Slab, row_first: int, out: Sample) -> None:
    """`row_first` is the place of the slab's first row in its logits."""
    rows, tiles = len(slab.summaries), max(triton.next_power_of_2(slab.summaries.shape[1]), FEW.value)
    scratch = out.token.new_empty(rows * (2 * tiles + BINS.value))
    settings = [argument for each in p.settings for argument in setting_arguments(each)]
    _draw[(rows,)](
        *addressing(slab.logits), p.vocab, row_first, slab.first, *settings, slab.summaries, scratch, *out, p.support,
        tiles, slab.width, num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip


def from_summaries(p: Problem, slab: Slab, out: Sample) -> None:
    if slab.summaries.shape[1] > MOST_TILES:  # more than a program can hold
        slab = summarise(p, slab.logits, 0, slab.first, len(slab.logits))
    _launch(p, slab, 0, out)


def from_logits(p: Problem, out: Sample) -> None:
    for first in range(0, p.rows, problem.SLAB_ROWS):
        _launch(p, summarise(p, p.x, first, first, min(problem.SLAB_ROWS, p.rows - first)), first, out)
