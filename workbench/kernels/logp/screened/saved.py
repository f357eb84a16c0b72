"""The FP8 logits that a large workspace keeps for the backward pass, for the first parts of the vocabulary.

A logit is a byte: how far it lies below its tile's best. A block of the gradient then costs three bytes of traffic a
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
from workbench.kernels.logp.screened.portable import MASKED, STEPS, store_gradient
from workbench.kernels.logp.screened.rescore import POSITION, SUMMARY
from workbench.kernels.logp.screened.tiles import RECORD, SCALE, Job, native, tiles_a_part
from workbench.kernels.logp.workspace import LINE, ROWS, round_up

BM, BN = tl.constexpr(128), tl.constexpr(64)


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


@kernel("first", "rows", "first_tile", "tiles", "best_pitch")
def _expand(
    codes: Ptr, pitch: Int, best: Ptr, best_pitch: Int, summary: Ptr, order: Ptr, records: Ptr, first: Int, rows: Int,
    first_tile: Int, tiles: Int, softcap: Val | None, by_row: Ptr | None, row_pitch: Int, by_token: Ptr | None,
    token_pitch: Int, WIDTH: tl.constexpr, ENTROPY: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    across = tiles * (WIDTH // BN)
    row, start = tl.program_id(0) // across * BM + tl.arange(0, BM), tl.program_id(0) % across * BN
    tile, column, record = start // WIDTH, start % WIDTH + tl.arange(0, BN), records + row * RECORD
    live = row < rows
    source = tl.load(summary + tl.load(order + first + row, live, 0).to(tl.int64) * SUMMARY + POSITION)
    source = source.to(tl.int32, bitcast=True).to(tl.int64)
    at = source[:, None] * pitch + (first_tile * WIDTH + start + tl.arange(0, BN))[None, :]
    code = tl.load(codes + at, live[:, None], 0)
    step = 1 / (tl.load(record + SCALE, live, 1.0) * STEPS)
    z = (
        tl.load(best + source * best_pitch + first_tile + tile, live, 0.0)[:, None]
        - code.to(tl.float32) * step[:, None]
    )
    store_gradient(
        tl.where(code == 255, MASKED, z), records, row, tile, column, tiles, softcap, by_row, row_pitch, by_token,
        token_pitch, WIDTH, ENTROPY, NATIVE,
    )  # fmt: skip


def expand(job: Job, saved: Saved, kept: rules.Kept, packing: Packing, part: int) -> None:
    """Does a job that stores the gradient."""
    width = saved.codes.shape[1] // saved.best.shape[1]
    _expand[(-(-job.rows // BM.value) * job.tiles * width // BN.value,)](
        saved.codes, saved.codes.stride(0), saved.best, saved.best.stride(0), kept.summary, packing.order, job.records,
        job.first, job.rows, part * job.tiles, job.tiles, job.softcap, *job.stored, width, job.entropy,
        native(saved.best), num_warps=4,
    )  # fmt: skip
