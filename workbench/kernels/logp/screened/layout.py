"""Where a token lies among the tiles, and what its tile is divided by."""

import triton
import triton.language as tl

from workbench.kernels.launch import Val
from workbench.kernels.logp.screened import rules

PARTS, GOLDEN = tl.constexpr(rules.PARTS), tl.constexpr(rules.GOLDEN)


@triton.jit
def token_at(tile: Val, column: Val, part_tiles: Val, parts: Val = PARTS) -> Val:
    """A part's tiles follow one another, and take its tokens in turn. So frequent tokens and runs of similar ones lie
    apart, and a tile's best two cover nearly all that matter."""
    return (column * part_tiles + tile % part_tiles) * parts + tile // part_tiles


@triton.jit
def place_of(token: Val, part_tiles: Val) -> tuple[Val, Val]:
    """Its tile and column."""
    return token % PARTS * part_tiles + token // PARTS % part_tiles, token // PARTS // part_tiles


@triton.jit
def token_slot(column: Val) -> Val:
    """Where a token lies in its operand, so that WGMMA gives a lane 16 adjacent ones."""
    return column & ~62 | (column & 14) << 2 | (column & 48) >> 3


@triton.jit
def gain_of(tile: Val) -> Val:
    """What a tile of the head is divided by: between 1 and 2, and far from that of any tile near by."""
    turns = (tile % 4181) * GOLDEN
    return tl.exp2(turns - tl.floor(turns))
