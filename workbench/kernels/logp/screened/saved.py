"""Turns the logits that a large workspace has saved into a block of their gradient. Memory bounds it.

For each row, a tile has its best logit, an origin near its second, and four bits a token: how many steps of STEP bits
it lies below the origin, or 15 for any that is lower. The origin is dithered, so that near-equal tokens of many tiles
share no error. That of the steps hardly shows, since a tile's best has most of its mass.
"""

import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.screened.kept import Kept
from workbench.kernels.logp.screened.layout import gain_of
from workbench.kernels.logp.screened.portable import MASKED, STEP, gradient_codes
from workbench.kernels.logp.screened.product import STAGE
from workbench.kernels.logp.screened.tiles import RECORD, SCALE, SOURCE, Job, native

RUNS = tl.constexpr(128)  # of 16 tokens


@kernel("saved_tiles", "first", "first_tile", "tiles")
def _expand(
    codes: Ptr, tops: Ptr, saved_tiles: Int, records: Ptr, count: Ptr, first: Int, first_tile: Int, tiles: Int,
    softcap: Val | None, out: Ptr, pitch: Int, WIDTH: tl.constexpr, ENTROPY: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    here, rows = tl.program_id(0).to(tl.int64), tl.load(count) - first
    if here // STAGE * STAGE >= rows:
        return
    record, within = records + here * RECORD, tl.arange(0, 16)[None, :]
    source = tl.load(record + SOURCE).to(tl.int32, bitcast=True).to(tl.int64) * saved_tiles + first_tile
    codes, tops = codes.to(tl.pointer_type(tl.int64)) + source * (WIDTH // 16), tops + 2 * source
    step = 1 / tl.load(record + SCALE, here < rows, 1.0) * STEP
    unit = (127 - within % 4 * 4 << 23).to(tl.float32, bitcast=True)  # it spares most levels a shift
    for start in range(0, tiles * (WIDTH // 16), RUNS):
        run = (start + tl.arange(0, RUNS))[:, None]
        tile = run // (WIDTH // 16)
        live = (tile < tiles) & (here < rows)
        sixteen = tl.load(codes + run, live, 0)
        best, origin = tl.load(tops + 2 * tile, live, 0.0), tl.load(tops + 2 * tile + 1, live, 0.0)
        level = ((sixteen >> within // 4 * 16).to(tl.int32) & 15 << within % 4 * 4).to(tl.float32) * unit
        z = tl.where(level == 15, MASKED, origin - level * step)
        z = tl.where(within == (best.to(tl.int32, bitcast=True) & 255) - run % (WIDTH // 16) * 16, best, z)
        gradient = gradient_codes(z, record, gain_of(first_tile + tile), softcap, ENTROPY, NATIVE)
        tl.store(out + here * pitch + run * 16 + within, gradient, tile < tiles)


def expand(job: Job, kept: Kept, first_tile: int, width: int) -> None:
    """Does a job that stores the gradient."""
    _expand[(job.rows,)](
        kept.codes, kept.tops, kept.tops.shape[1], job.records, job.scored, job.first, first_tile, job.tiles,
        job.softcap, job.out, job.out.stride(0), width, job.entropy, native(job.out),
    )  # fmt: skip
