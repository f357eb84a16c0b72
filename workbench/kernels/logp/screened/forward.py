"""The screened forward pass on a GPU: round, reduce the FP8 tiles, rescore, and compute exactly the rows that failed.

Nothing about a row depends on the other rows, or on the workspace.
"""

import torch
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, kernel
from workbench.kernels.logp import dispatch
from workbench.kernels.logp.problem import Problem, Scores
from workbench.kernels.logp.rows import pack
from workbench.kernels.logp.screened import head, hidden
from workbench.kernels.logp.screened.frame import frame_of
from workbench.kernels.logp.screened.rescore import EXACT, SCREENED, SUMMARY, VERDICT, rescore
from workbench.kernels.logp.screened.rules import PARTS, kept_views, token_scales
from workbench.kernels.logp.screened.saved import saved_views, scratch
from workbench.kernels.logp.screened.tiles import LINE, Backend, Job, backend_named, empty_codes, tiles_a_part
from workbench.kernels.logp.softmax import STATS
from workbench.kernels.logp.workspace import ROWS, even_parts, round_up

BLOCK = tl.constexpr(128)


def exact_part(p: Problem, target: Tensor) -> Problem:
    """The exact problem for the rows whose `target` is not -1."""
    return p._replace(target=target.view(p.target.shape), ignore_index=-1, screened=False, differentiable=False)


@kernel("rows")
def _take_exact(
    summary: Ptr, rows: Int, exact_logp: Ptr, exact_entropy: Ptr | None, exact_stats: Ptr, logp: Ptr,
    entropy: Ptr | None, stats: Ptr,
) -> None:  # fmt: skip
    """A row whose logp passed keeps it, since its bits must not depend on what else is wanted."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    verdict = tl.load(summary + row * SUMMARY + VERDICT, row < rows, SCREENED)
    redone, field = verdict != SCREENED, row[:, None] * STATS + tl.arange(0, STATS)[None, :]
    tl.store(logp + row, tl.load(exact_logp + row, redone), verdict == EXACT)
    tl.store(stats + field, tl.load(exact_stats + field, redone[:, None]), redone[:, None])
    if entropy is not None:
        tl.store(entropy + row, tl.load(exact_entropy + row, redone), redone)


def _screen(backend: Backend, p: Problem, scores: Scores) -> Tensor:
    packing = pack(p)
    frame = frame_of(p, packing)
    depth, part_tiles = frame.shape[1], tiles_a_part(p.vocab, backend.WIDTH)
    tiles = PARTS * part_tiles
    # Each slab of rows rounds the head again, so the rows' sums come first. The rest holds as many parts as fit.
    budget = scratch(p, scores.kept)
    slab = even_parts(p.rows, budget * 5 // 8 // (16 * tiles), ROWS)
    part_bytes = (part_tiles * backend.WIDTH + slab) * round_up(depth, LINE)
    at_once = even_parts(PARTS, (budget - 16 * tiles * slab) // part_bytes, 1)

    rounded = head.empty_head(p, frame, at_once * part_tiles, backend.WIDTH)
    copies, records = empty_codes(frame, at_once * slab, depth), hidden.blank_records(frame, slab)
    partials, unscreened = frame.new_empty((slab, tiles, 4)), frame.new_empty(p.rows, dtype=torch.int32)
    saved = saved_views(p, scores.kept, backend.WIDTH)
    scales = token_scales(p, scores.kept) if p.differentiable else None
    for first in range(0, p.rows, slab):
        rows = range(p.rows)[first : first + slab]
        hidden.describe(p, packing, frame, rows, part_tiles, records)
        for parts in (range(PARTS)[part : part + at_once] for part in range(0, PARTS, at_once)):
            if first == 0 or at_once < PARTS:
                head.round_head(p, frame, parts, backend.WIDTH, rounded, scales=scales, peaks=True)
            hidden.round_hidden(p, packing, frame, rows, records, parts, copies, judged=parts.stop == PARTS)
            sizes = packing.scored, first, len(rows), len(parts) * part_tiles, part_tiles
            results = saved.codes[first:], parts.start * part_tiles, partials
            backend.run(Job(copies, rounded, records, *sizes, p.softcap, p.entropy, *results))
        if saved.best.numel():
            saved.best[rows.start : rows.stop] = partials[: len(rows), : saved.best.shape[1], 0]
        rescore(p, packing, rows, records, partials, unscreened, scores)
    return unscreened


def forward(backend: str, p: Problem, scores: Scores) -> None:
    failed = exact_part(p, _screen(backend_named(backend), p, scores))
    dispatch.run_here("forward", failed, exact := dispatch.empty_scores(failed))
    _take_exact[(-(-p.rows // BLOCK.value),)](kept_views(p, scores.kept).summary, p.rows, *exact[:3], *scores[:3])
