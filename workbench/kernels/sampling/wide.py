"""The portable draw from a row that is too wide for a program's registers, after summaries.py.

The tiles' maxima bound the cut from below. Where that leaves few enough tokens, they are gathered for shortlist.py.
Otherwise search.py narrows the cut over several passes.
"""

import triton
import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val
from workbench.kernels.logp.softmax import LARGEST, exponential
from workbench.kernels.sampling.keys import (
    LAST_ID,
    UNIT,
    Filters,
    Row,
    goal_of,
    key_of,
    load_tiles,
    lowest_key,
    mass_of,
    with_its_ties,
)
from workbench.kernels.sampling.search import MANY, activate, collect, cut_in_row, listed, tally
from workbench.kernels.sampling.shortlist import FEW, cut_among, draw_among, pick


@triton.jit
def _bound(row: Row, tops: Val, f: Filters, mass: Val) -> Val:
    """Below every key that the filters need. Top-p needs the mass of all that top-k keeps."""
    # The tokens below this share, however many, hold less than half of what top-p leaves out.
    by_top_p = (1 - f.top_p) * (mass.to(tl.float32) / UNIT) / (2 * row.vocab)
    cut = lowest_key(row, tl.where(f.top_k > 0, tl.where(f.top_p < 1, 0.0, f.min_p), tl.maximum(f.min_p, by_top_p)))
    # Each maximum is some token's logit, so the tokens reach the goal no later than the maxima do.
    if f.top_k > FEW:
        tiles = key_of(tops, -tl.arange(0, tops.shape[0]) + LAST_ID)
        reached = cut_among(row, tiles, (tiles >= cut).to(tl.int32), tl.cast(f.top_k, tl.int32), cut)
        cut = tl.maximum(with_its_ties(reached), cut)
    elif (f.top_k > 0) | (f.top_p < 1):
        maxima = tl.max(tl.reshape(tops, (tops.shape[0] // FEW, FEW)), 0)
        weights = tl.where(f.top_k > 0, 1, mass_of(maxima, row))
        goal = tl.where(f.top_k > 0, f.top_k, goal_of(f.top_p, mass))
        reached = cut_among(row, key_of(maxima, -tl.arange(0, FEW) + LAST_ID), weights, goal, cut)
        cut = tl.maximum(with_its_ties(reached), cut)
    return cut


@triton.jit
def _draw_by_tile(row: Row, tops: Val, masses: Val, cut: Val, chance: Val, WIDTH: tl.constexpr) -> Val:
    hit, share = pick(masses, chance)
    tile = tl.sum(tl.where(hit, tl.arange(0, masses.shape[0]), 0), 0)
    z, key = load_tiles(row, tile + tl.arange(0, 1), tl.arange(0, 1) == 0, WIDTH)
    z, key = tl.reshape(z, (WIDTH,)), tl.reshape(key, (WIDTH,))
    of_tile = Row(row.logits, row.step, row.vocab, tl.max(tl.where(hit, tops, -LARGEST), 0), row.scale)
    return tl.sum(tl.where(pick(tl.where(key >= cut, mass_of(z, of_tile), 0), share)[0], key, 0), 0)


@triton.jit
def draw_by_tiles(
    row: Row, tops: Val, totals: Val, finite: Val, f: Filters, chance: Val, scratch: Ptr, support: Ptr | None,
    support_size: Int, WIDTH: tl.constexpr,
) -> tuple[Val, Val, Val, Val]:  # fmt: skip
    """Returns what `draw_among` does, and the row's whole mass. `scratch` has 2 words a tile, and MANY more."""
    TILES: tl.constexpr = tops.shape[0]
    active, by_tile, keys = scratch, scratch + TILES, scratch + 2 * TILES
    masses = (totals * exponential(tops, row.top, row.scale)[0] * UNIT).to(tl.int64)
    whole_mass, highest = tl.sum(masses, 0), key_of(row.top, 0)
    drawn, mass, kept, cut = highest, whole_mass, tl.sum(finite.to(tl.int32), 0), _bound(row, tops, f, whole_mass)
    filtered, count, found = (f.top_k > 0) | (f.top_p < 1) | (f.min_p > 0), 0, MANY + tl.full((), 1, tl.int32)
    if filtered | (support is not None):
        count = activate(tops, cut, active)
    if filtered:
        found = collect(row, active, count, cut, highest, keys, MANY, False, WIDTH)
    if found <= FEW:
        drawn, mass, kept = draw_among(row, listed(keys, found, cut, FEW), cut, f, mass, chance, support, support_size)
    elif found <= MANY:
        drawn, mass, kept = draw_among(row, listed(keys, found, cut, MANY), cut, f, mass, chance, support, support_size)
    else:
        for by_mass in range(tl.where(filtered, 2, 0)):
            if tl.where(by_mass == 1, f.top_p < 1, f.top_k > 0):
                goal = tl.where(by_mass == 1, goal_of(f.top_p, mass), f.top_k)
                cut = cut_in_row(row, active, count, keys, goal, by_mass == 1, cut, highest, WIDTH)
            if by_mass == 1:
                cut = tl.maximum(cut, lowest_key(row, f.min_p))
            if (by_mass == 1) | ((f.top_k > 0) & (f.top_p < 1)):
                masses, kept = tally(row, active, count, cut, by_tile, TILES, WIDTH)
                mass = tl.sum(masses, 0)
        drawn = _draw_by_tile(row, tops, masses, cut, chance, WIDTH)
        if support is not None:
            collect(row, active, count, cut, highest, support, support_size, True, WIDTH)
    return drawn, mass, kept, whole_mass
