"""The order in which a portable product's programs take its tiles."""

import triton
import triton.language as tl

from workbench.kernels.launch import Int


@triton.jit
def tile_of_program(down: Int, across: Int, BAND: tl.constexpr) -> tuple[Int, Int]:
    """Its row and column among `down` x `across` tiles. BAND rows walk the columns together, and share them in L2."""
    base = tl.program_id(0) // (BAND * across) * BAND
    height, rest = tl.minimum(BAND, down - base), tl.program_id(0) - base * across
    return base + rest % height, rest // height
