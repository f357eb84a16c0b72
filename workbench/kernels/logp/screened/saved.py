"""The FP8 logits that a large workspace keeps for the backward pass, for the first parts of the vocabulary.

A logit is a byte: how far it lies below its tile's best. A block of the gradient then costs two bytes of traffic a
logit, in place of a product.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.rows import Packing
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened.portable import MASKED, STEPS, gradient_codes
from workbench.kernels.logp.screened.rescore import POSITION, SUMMARY
from workbench.kernels.logp.screened.tiles import RECORD, SCALE, Job, gain_of, native, tiles_a_part
from workbench.kernels.logp.workspace import LINE, ROWS, round_up

RUNS = tl.constexpr(128)


class Saved(NamedTuple):
    """By the forward pass's packed rows."""

    codes: Tensor  # [padded rows, tiles * width]
    best: Tensor  # [padded rows, tiles]


def saved_views(p: Problem, kept: Tensor | None, width: int) -> Saved:
    """As many whole parts as the buffer holds after `rules.Kept`, which may be none."""
    assert kept is not None
    rest, rows, part_tiles = kept[rules.listed_elements(p) :], round_up(p.rows, ROWS), tiles_a_part(p.vocab, width)
    tiles = min(len(rest) // (rows * part_tiles * (width // 4 + 1)), rules.PARTS) * part_tiles
    codes, best = rest[: rows * tiles * (width // 4 + 1)].split([rows * tiles * width // 4, rows * tiles])
    strides = max(tiles, 1) * width, 1  # a pitch of whole tiles even for none, or Triton would compile again
    return Saved(codes.view(torch.uint8).as_strided((rows, tiles * width), strides), best.view(rows, tiles))


def scratch(p: Problem, kept: Tensor | None) -> int:
    """The bytes of the workspace that they leave."""
    assert kept is not None
    return p.workspace - 4 * (len(kept) - rules.listed_elements(p) - LINE)


@kernel("first", "first_tile", "tiles", "best_pitch")
def _expand(
    codes: Ptr, pitch: Int, best: Ptr, best_pitch: Int, summary: Ptr, order: Ptr, records: Ptr, first: Int,
    first_tile: Int, tiles: Int, softcap: Val | None, out: Ptr, out_pitch: Int, WIDTH: tl.constexpr,
    ENTROPY: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    here = tl.program_id(0).to(tl.int64)
    source = tl.load(summary + tl.load(order + first + here).to(tl.int64) * SUMMARY + POSITION)
    source, record = source.to(tl.int32, bitcast=True).to(tl.int64), records + here * RECORD
    codes, best = codes + source * pitch + first_tile * WIDTH, best + source * best_pitch + first_tile
    step = 1 / (tl.load(record + SCALE) * STEPS)
    for start in range(0, tiles * (WIDTH // 16), RUNS):
        run = (start + tl.arange(0, RUNS))[:, None]  # of 16 bytes
        tile, column = run // (WIDTH // 16), run * 16 + tl.arange(0, 16)[None, :]
        code = tl.load(codes + column, tile < tiles).to(tl.float32)
        z = tl.where(code == 255, MASKED, tl.load(best + tile, tile < tiles) - code * step)
        gradient = gradient_codes(z, record, gain_of(first_tile + tile), softcap, ENTROPY, NATIVE)
        tl.store(out + here * out_pitch + column, gradient, tile < tiles)


def expand(job: Job, saved: Saved, kept: rules.Kept, packing: Packing, part: int) -> None:
    """Does a job that stores the gradient."""
    _expand[(job.rows,)](
        saved.codes, saved.codes.stride(0), saved.best, saved.best.stride(0), kept.summary, packing.order, job.records,
        job.first, part * job.tiles, job.tiles, job.softcap, job.out, job.out.stride(0), job.out.shape[1] // job.tiles,
        job.entropy, native(job.out),
    )  # fmt: skip
