"""The portable search for a filter's cut, by one Triton program a row.

A token's key orders it by logit, and then by lowest id, and every filter keeps the keys from some cut upwards. Masses
are integers, so neither a layout nor the route to the cut can change it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val
from workbench.kernels.logp.softmax import exponential

ID_BITS = tl.constexpr(24)
LAST_ID = tl.constexpr((1 << 24) - 1)
UNIT = tl.constexpr(2.0**38)  # the top token's mass
FEW, BINS = tl.constexpr(128), tl.constexpr(1024)
WALK = tl.constexpr(4096)  # logits at once


class Row(NamedTuple):
    logits: Ptr
    step: Int
    vocab: Int
    top: Val
    scale: Val


@triton.jit
def key_of(z: Val, token: Val) -> Val:
    bits = tl.where(z == 0, 0.0, z).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << ID_BITS | (LAST_ID - token)


@triton.jit
def logit_of(key: Val) -> Val:
    bits = (key >> ID_BITS).to(tl.int32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def token_of(key: Val) -> Val:
    return (~key & LAST_ID).to(tl.int32)


@triton.jit
def mass_of(z: Val, row: Row) -> Val:
    return (exponential(z, row.top, row.scale)[0] * UNIT).to(tl.int64)


@triton.jit
def load_tiles(row: Row, tile: Val, mask: Val, WIDTH: tl.constexpr) -> tuple[Val, Val]:
    """Returns the logits and keys of these tiles."""
    token = tile[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    z = tl.load(row.logits + token.to(tl.int64) * row.step, mask[:, None] & (token < row.vocab), float("-inf")).to(
        tl.float32
    )
    return z, key_of(z, token & LAST_ID)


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
def load_active(row: Row, active: Ptr, count: Int, start: Int, WIDTH: tl.constexpr) -> tuple[Val, Val, Val, Val]:
    """Returns the next tiles, which of them exist, and their logits and keys."""
    at = start + tl.arange(0, max(WALK // WIDTH, 1))
    tile = tl.load(active + at, at < count, 0).to(tl.int32)
    z, key = load_tiles(row, tile, at < count, WIDTH)
    return tile, at < count, z, key


@triton.jit
def collect(
    row: Row, active: Ptr, count: Int, low: Val, out: Ptr, size: Int, IDS: tl.constexpr, WIDTH: tl.constexpr
) -> Val:
    """Writes the first `size` keys that reach `low`, or their ids, by id. Returns their count, or more than fit."""
    found, start = 0, 0
    while (start < count) & (found <= size):
        _, _, _, key = load_active(row, active, count, start, WIDTH)
        kept = (key >= low).to(tl.int32)
        in_tile = tl.sum(kept, 1)
        at = (found + tl.cumsum(in_tile, 0) - in_tile)[:, None] + tl.cumsum(kept, 1) - 1
        tl.store(out + at, token_of(key).to(tl.int64) if IDS else key, (key >= low) & (at < size))
        found += tl.sum(in_tile, 0)
        start += key.shape[0]
    tl.debug_barrier()
    return found


@triton.jit
def cut_among(keys: Val, weights: Val, goal: Val, low: Val) -> Val:
    """By comparing all pairs of a few distinct keys. If they do not reach the goal, the cut is `low`."""
    reached = tl.sum(tl.where(keys[:, None] >= keys[None, :], weights[:, None], 0), 0) >= goal
    return tl.maximum(tl.max(tl.where(reached, keys, low), 0), low)


@triton.jit
def cut_in_row(
    row: Row, active: Ptr, count: Int, bins: Ptr, goal: Val, by_mass: Val, low: Val, high: Val, WIDTH: tl.constexpr,
) -> Val:  # fmt: skip
    """By histograms over ever fewer keys, each a pass over the active tiles."""
    index = tl.arange(0, BINS)
    while low < high:
        shift = tl.sum((((high - low) >> tl.arange(0, 64)) >= BINS).to(tl.int64), 0)
        tl.store(bins + index, 0)
        tl.debug_barrier()
        least, most = high, low
        for start in range(0, count, max(WALK // WIDTH, 1)):
            _, _, z, key = load_active(row, active, count, start, WIDTH)
            inside = (key >= low) & (key <= high)
            tl.atomic_add(bins + ((high - key) >> shift), tl.where(by_mass, mass_of(z, row), 1), inside, sem="relaxed")
            least = tl.minimum(least, tl.min(tl.where(inside, key, high)))
            most = tl.maximum(most, tl.max(tl.where(inside, key, low)))
        tl.debug_barrier()
        sums = tl.load(bins + index, volatile=True)
        short = tl.cumsum(sums, 0) < goal
        passed = tl.sum(short.to(tl.int64), 0)
        goal -= tl.sum(tl.where(short, sums, 0), 0)
        tl.debug_barrier()
        if passed == BINS:
            high = low
        else:
            high -= passed << shift
            low, high = tl.maximum(least, high + 1 - (tl.full((), 1, tl.int64) << shift)), tl.minimum(most, high)
    return low


@triton.jit
def tally(
    row: Row, active: Ptr, count: Int, cut: Val, by_tile: Ptr, TILES: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[Val, Val]:
    """Returns the mass that the cut keeps in each tile, and the count in all."""
    tl.debug_barrier()
    tl.store(by_tile + tl.arange(0, TILES), 0)
    tl.debug_barrier()
    kept = 0
    for start in range(0, count, max(WALK // WIDTH, 1)):
        tile, exists, z, key = load_active(row, active, count, start, WIDTH)
        tl.store(by_tile + tile, tl.sum(tl.where(key >= cut, mass_of(z, row), 0), 1), exists)
        kept += tl.sum((key >= cut).to(tl.int32))
    tl.debug_barrier()
    return tl.load(by_tile + tl.arange(0, TILES)), kept
