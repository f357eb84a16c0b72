"""The portable sampler's passes over a row's active tiles: those that can hold a kept token."""

import triton
import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val
from workbench.kernels.sampling.keys import LAST_ID, Row, key_of, load_tiles, logit_of, mass_of, token_of
from workbench.kernels.sampling.shortlist import cut_among

MANY = tl.constexpr(2048)  # keys that a program can hold
WALK = tl.constexpr(4096)  # logits at once
STAGES = tl.constexpr(3)
REACH = tl.constexpr(24.0)  # below the top logit; a search starts there, not at tokens that are masked with -1e9


@triton.jit
def activate(tops: Val, low: Val, active: Ptr) -> Val:
    """Lists the tiles that reach `low`, in order. Returns their count."""
    reaches = key_of(tops, 0) >= low
    so_far = tl.cumsum(reaches.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(active + so_far - 1, tl.arange(0, tops.shape[0]), reaches)
    tl.debug_barrier()
    return tl.max(so_far, 0)


@triton.jit
def _load_active(row: Row, active: Ptr, count: Int, start: Int, WIDTH: tl.constexpr) -> tuple[Val, Val, Val, Val]:
    """Returns the next tiles, which of them exist, and their logits and keys."""
    at = start + tl.arange(0, max(WALK // WIDTH, 1))
    tile = tl.load(active + at, at < count, 0).to(tl.int32)
    z, key = load_tiles(row, tile, at < count, WIDTH)
    return tile, at < count, z, key


@triton.jit
def collect(
    row: Row, active: Ptr, count: Int, low: Val, high: Val, out: Ptr, size: Int, IDS: tl.constexpr, WIDTH: tl.constexpr
) -> Val:
    """Writes the first `size` keys from `low` to `high`, or their ids, by id. Returns their count, or more than fit."""
    found, start = 0, 0
    while (start < count) & (found <= size):
        _, _, _, key = _load_active(row, active, count, start, WIDTH)
        inside = (key >= low) & (key <= high)
        in_tile = tl.sum(inside.to(tl.int32), 1)
        at = (found + tl.cumsum(in_tile, 0) - in_tile)[:, None] + tl.cumsum(inside.to(tl.int32), 1) - 1
        tl.store(out + at, token_of(key).to(tl.int64) if IDS else key, inside & (at < size))
        found += tl.sum(in_tile, 0)
        start += key.shape[0]
    tl.debug_barrier()
    return found


@triton.jit
def listed(keys: Ptr, found: Val, low: Val, SIZE: tl.constexpr) -> Val:
    """What `collect` found, and then keys below `low`."""
    return tl.load(keys + tl.arange(0, SIZE), tl.arange(0, SIZE) < found, low - 1)


@triton.jit
def _quarter(row: Row, low: Val, high: Val, nth: tl.constexpr) -> Val:
    """The lowest key of the nth quarter from the top. Keys crowd around 0, so it goes by the logit where it can."""
    top, width = logit_of(high), logit_of(high) - logit_of(low)
    even = ((width <= REACH) | (top == row.top)) & (tl.minimum(width, REACH) * 1024 > tl.maximum(tl.abs(top), 1e-20))
    return tl.where(
        even, key_of(top - tl.minimum(width, REACH) * (nth / 4), LAST_ID), high - ((high >> 2) - (low >> 2)) * nth
    )


@triton.jit
def cut_in_row(
    row: Row, active: Ptr, count: Int, keys: Ptr, goal: Val, by_mass: Val, low: Val, high: Val, WIDTH: tl.constexpr
) -> Val:
    """Each pass keeps the quarter of the range that holds the cut, until the range's keys fit in the registers."""
    found = MANY + tl.full((), 1, tl.int32)
    while found > MANY:
        tl.debug_barrier()
        found = collect(row, active, count, low, high, keys, MANY, False, WIDTH)
        if found > MANY:
            a, b, c = _quarter(row, low, high, 1), _quarter(row, low, high, 2), _quarter(row, low, high, 3)
            from_a = tl.zeros((max(WALK // WIDTH, 1),), tl.int64)
            from_b, from_c = from_a, from_a
            least, most = (
                tl.full(from_a.shape, float("inf"), tl.float32),
                tl.full(from_a.shape, -float("inf"), tl.float32),
            )
            for start in tl.range(0, count, from_a.shape[0], num_stages=STAGES):
                _, _, z, key = _load_active(row, active, count, start, WIDTH)
                weight = tl.where(key <= high, tl.where(by_mass, mass_of(z, row), 1), 0)
                from_a += tl.sum(tl.where(key >= a, weight, 0), 1)
                from_b += tl.sum(tl.where(key >= b, weight, 0), 1)
                from_c += tl.sum(tl.where(key >= c, weight, 0), 1)
                least = tl.minimum(least, tl.min(tl.where(key >= low, z, float("inf")), 1))
                most = tl.maximum(most, tl.max(tl.where(key <= high, z, -float("inf")), 1))
            low, high = (
                tl.maximum(low, key_of(tl.min(least, 0), row.vocab - 1)),
                tl.minimum(high, key_of(tl.max(most, 0), 0)),
            )
            passed = tl.zeros_like(goal)
            for nth in tl.static_range(3):
                edge, weight_from = (a, b, c)[nth], tl.sum((from_a, from_b, from_c)[nth], 0)
                short = weight_from < goal
                low, high = (
                    tl.where(short, low, tl.maximum(low, edge)),
                    tl.where(short, tl.minimum(high, edge - 1), high),
                )
                passed = tl.where(short, weight_from, passed)
            goal -= passed
    held = listed(keys, found, low, MANY)
    return cut_among(row, held, tl.where(held >= low, tl.where(by_mass, mass_of(logit_of(held), row), 1), 0), goal, low)


@triton.jit
def tally(
    row: Row, active: Ptr, count: Int, cut: Val, by_tile: Ptr, TILES: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[Val, Val]:
    """Returns the mass that the cut keeps in each tile, and the count in all."""
    tl.debug_barrier()
    tl.store(by_tile + tl.arange(0, TILES), 0)
    tl.debug_barrier()
    kept = tl.zeros((max(WALK // WIDTH, 1),), tl.int32)
    for start in tl.range(0, count, kept.shape[0], num_stages=STAGES):
        tile, exists, z, key = _load_active(row, active, count, start, WIDTH)
        tl.store(by_tile + tile, tl.sum(tl.where(key >= cut, mass_of(z, row), 0), 1), exists)
        kept += tl.sum((key >= cut).to(tl.int32), 1)
    tl.debug_barrier()
    return tl.load(by_tile + tl.arange(0, TILES)), tl.sum(kept, 0)
