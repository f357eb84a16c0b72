"""The screened forward pass on a GPU: round, reduce the FP8 tiles, rescore, and compute exactly the rows that failed.

Nothing about a row depends on the other rows, or on the workspace.
"""

import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, kernel
from workbench.kernels.logp import dispatch
from workbench.kernels.logp.problem import Problem, Scores
from workbench.kernels.logp.rows import pack
from workbench.kernels.logp.screened import head, hidden
from workbench.kernels.logp.screened.frame import find_frame
from workbench.kernels.logp.screened.kept import Kept, views
from workbench.kernels.logp.screened.rescore import EXACT, SCREENED, SUMMARY, VERDICT, rescore
from workbench.kernels.logp.screened.rules import CODE_LINE, PARTS
from workbench.kernels.logp.screened.tiles import Backend, Job, backend_named, empty_codes, pieces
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


def _screen(backend: Backend, p: Problem, kept: Kept, scores: Scores) -> None:
    packing, frame, depth, width = pack(p), kept.frame, p.x.shape[-1], backend.WIDTH
    find_frame(p, packing, frame)
    # Each slab of rows rounds the head again, so the rows' sums come first. The rest holds as many parts as fit.
    tiles, columns = PARTS * kept.part_tiles, kept.part_tiles * width
    slab = even_parts(p.rows, kept.scratch * 5 // 8 // (16 * tiles), ROWS)
    at_once = even_parts(
        PARTS, (kept.scratch - 16 * tiles * slab) // ((columns + slab) * round_up(depth, CODE_LINE)), 1
    )

    rounded = head.empty_head(p, frame, at_once * kept.part_tiles, width)
    copies, partials = empty_codes(frame, at_once * slab, depth), frame.new_empty((slab, tiles, 4))
    for rows in pieces(range(p.rows), slab):
        records, codes, tops = (field[rows.start :] for field in (kept.records, kept.codes, kept.tops))
        for parts in pieces(range(PARTS), at_once):
            if rows.start == 0 or at_once < PARTS:
                whole = kept.head[:0] if rows.start else kept.head[parts.start * columns :]
                head.round_head(p, kept, parts, width, rounded, whole, forward=True)
            if rows.start == parts.start == 0:  # only now, since the device idles until it has the head
                hidden.describe(p, packing, kept)
            sizes = packing.scored, rows.start, len(rows), len(parts) * kept.part_tiles, kept.part_tiles
            results = codes, parts.start * kept.part_tiles, partials, tops
            job = Job(copies, rounded, records, *sizes, p.softcap, p.entropy, *results)
            hidden.round_hidden(p, packing, frame, job, parts, judged=parts.stop == PARTS)
            backend.run(job)
        rescore(p, packing, rows, partials, kept, scores)


def forward(backend: str, p: Problem, scores: Scores) -> None:
    kept = views(p, scores.kept, backend_named(backend).WIDTH)
    _screen(backend_named(backend), p, kept, scores)
    failed = exact_part(p, kept.failed)
    dispatch.run_here("forward", failed, exact := dispatch.empty_scores(failed))
    _take_exact[(-(-p.rows // BLOCK.value),)](kept.summary, p.rows, *exact[:3], *scores[:3])
