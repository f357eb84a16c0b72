"""What the screened forward pass keeps for the backward pass on a GPU: one flat buffer, and its views.

What the workspace has beyond DEFAULT holds the logits of as many parts as fit, and after all of them the FP8 head.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.screened.rules import CAPACITY, CODE_LINE, FRAME, PARTS, RECORD, SUMMARY
from workbench.kernels.logp.workspace import DEFAULT, LINE, ROWS, round_up

WHOLE_TILES = 384  # tokens, at any back end's width


class Kept(NamedTuple):
    tokens: Tensor  # [rows, CAPACITY], int32. The target comes first
    logits: Tensor  # theirs, exact and capped
    summary: Tensor  # [rows, SUMMARY]
    screened: Tensor  # [rows], int32: the target of each row that is screened, or else -1
    failed: Tensor  # and of each that must be computed exactly
    records: Tensor  # those of tiles.py, by the forward pass's packed rows
    frame: Tensor
    scales: Tensor  # by tile and column: what undoes each token's lean and its tile's gain, in its gradient
    codes: Tensor  # [padded rows, saved tiles * width / 8], int32: see saved.py
    tops: Tensor  # [padded rows, saved tiles, 2]
    head: Tensor  # [tiles * width or 0, H]: as the hidden gradient takes it
    part_tiles: int
    scratch: int  # the bytes of the workspace that all this leaves

    @property
    def saved_parts(self) -> int:
        return self.tops.shape[1] // self.part_tiles


def may_save(p: Problem) -> bool:
    """At some row count."""
    return p.differentiable and p.workspace > DEFAULT


def _floats(p: Problem) -> tuple[list[int], int, int]:
    """Of the fields that are always there, of a part's logits, and of the head. Each is whole cache lines."""
    rows, depth, columns = round_up(p.rows, ROWS), p.x.shape[-1], round_up(-(-p.vocab // PARTS), WHOLE_TILES)
    by_row = [rows * size for size in (CAPACITY, CAPACITY, SUMMARY, 1, 1, RECORD)]
    fixed = [*by_row, round_up(FRAME * depth, LINE), PARTS * columns]
    return fixed, rows * (columns // 8 + columns // 64), PARTS * columns * round_up(depth, CODE_LINE) // 4


def elements(p: Problem) -> int:
    """It has no branch on the rows, which would be a guard. The PyTorch back end keeps only a threshold a row."""
    if p.backend == "torch":
        return p.rows + LINE
    (fixed, part, head), room = _floats(p), torch.sym_max(p.workspace - DEFAULT, 0) // 4 if p.differentiable else 0
    parts, heads = torch.sym_min(room // torch.sym_max(part, 1), PARTS), torch.sym_min(room // (PARTS * part + head), 1)
    return cast(int, sum(fixed) + parts * part + heads * head)


def views(p: Problem, buffer: Tensor | None, width: int) -> Kept:
    assert buffer is not None
    (fixed, part, _), rows, depth = _floats(p), round_up(p.rows, ROWS), p.x.shape[-1]
    part_tiles, room = -(-p.vocab // (PARTS * width)), len(buffer) - sum(fixed)
    tiles = min(room // part, PARTS) * part_tiles
    saved = [rows * tiles * width // 8, rows * tiles * 2]
    tokens, logits, summary, screened, failed, records, frame, scales, codes, tops, head = buffer.split(
        [*fixed, *saved, room - sum(saved)]
    )
    slots = PARTS * part_tiles * width if room > PARTS * part else 0
    return Kept(
        tokens.view(torch.int32).view(rows, -1),
        logits.view(rows, -1),
        summary.view(rows, -1),
        screened.view(torch.int32)[: p.rows],
        failed.view(torch.int32)[: p.rows],
        records.view(rows, -1),
        frame.as_strided((FRAME, depth), (depth, 1)),
        scales,
        codes.view(torch.int32).view(rows, tiles * width // 8),
        tops.view(rows, tiles, 2),
        head.view(torch.uint8).as_strided((slots, depth), (round_up(depth, CODE_LINE), 1)),
        part_tiles,
        p.workspace - 4 * room,
    )
