"""The forward pass of `linear_logp` on a GPU: pack the rows, reduce each tile of logits, add up each row's tiles.

A row's tiles are fixed by the vocabulary and added in one order, so its bits do not depend on the batch.

Exponentials that are kept for the backward pass need their origin before the row's maximum is known. It is put
HEADROOM bits above the target's logit. A row whose maximum lands too far from it (log p below about -66) would leave
the exponent's range in the backward products: its origin moves to the maximum, and a second launch, which otherwise
finds nothing to do, stores it again. The host never waits to find out.
"""

import torch
import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp import workspace
from workbench.kernels.logp.problem import Problem, Scores
from workbench.kernels.logp.rows import DEPTH, ROWS, gather, load_rows, pack, padded, row_grid
from workbench.kernels.logp.softmax import LARGEST, SHIFT, STATS, finish_row, rebase, soft_cap
from workbench.kernels.logp.tiles import Backend, Job, padded_bias

HEADROOM = tl.constexpr(48.0)
TILE = tl.constexpr(workspace.ROWS)
FINISH_ROWS, FINISH_TILES = tl.constexpr(8), tl.constexpr(128)


@kernel("first", "rows")
def _estimate_origin(
    hidden: Ptr, pitch: Int, weight: Ptr, weight_pitch: Int, step: Int, depth: Int, bias: Ptr | None,
    softcap: Val | None, targets: Ptr, scales: Ptr, first: Int, rows: Int, origin: Ptr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    target = tl.load(targets + first + row, row < rows, -1)
    live = target >= 0
    products = tl.zeros((ROWS, DEPTH), tl.float32)
    for done in range(0, depth, DEPTH):
        column = done + tl.arange(0, DEPTH)
        mine = load_rows(hidden, row.to(tl.int64) * pitch, column, 1, live, depth)
        products += mine * load_rows(weight, target.to(tl.int64) * weight_pitch, column, step, live, depth)
    z = tl.sum(products, 1)
    if bias is not None:
        z += tl.load(bias + target, live, 0.0)
    tl.store(origin + first + row, soft_cap(z, softcap) + HEADROOM / tl.load(scales + first + row, live, 1.0), live)


@kernel("first", "rows", "targets", "ignore_index", "stored")
def _finish(
    partials: Ptr, tiles: Int, pitch: Int, picked: Ptr, count: Ptr, order: Ptr, scales: Ptr, first: Int, rows: Int,
    targets: Ptr, ignore_index: Int, logp: Ptr, entropy: Ptr | None, stats: Ptr, stored: Int, origin: Ptr, stale: Ptr,
) -> None:  # fmt: skip
    here = tl.program_id(0) * FINISH_ROWS + tl.arange(0, FINISH_ROWS)
    at, scored = first + here, tl.load(count)
    live = (here < rows) & (at < scored)
    scale = tl.load(scales + at, live, 1.0)
    top = tl.full((FINISH_ROWS,), -LARGEST, tl.float32)
    total, moment = tl.zeros((FINISH_ROWS,), tl.float32), tl.zeros((FINISH_ROWS,), tl.float32)
    for start in range(0, tiles, FINISH_TILES):
        tile = start + tl.arange(0, FINISH_TILES)
        mine, mask = partials + tile[:, None] * pitch + here[None, :], (tile < tiles)[:, None] & live[None, :]
        tops, totals = tl.load(mine, mask, -LARGEST), tl.load(mine + tiles * pitch, mask, 0.0)
        moments = tl.load(mine + 2 * tiles * pitch, mask, 0.0) if entropy is not None else tl.zeros_like(totals)
        new_top = tl.maximum(top, tl.max(tops, 0))
        total, moment = rebase(top, total, moment, new_top, scale)
        totals, moments = rebase(tops, totals, moments, new_top[None, :], scale[None, :])
        top, total, moment = new_top, total + tl.sum(totals, 0), moment + tl.sum(moments, 0)

    row = tl.load(order + at, here < rows, 0)
    blank = tl.where(tl.load(targets + row).to(tl.int64) == ignore_index, 0.0, float("nan"))
    chosen = tl.load(picked + at, live, 0.0)
    top = finish_row(top, total, moment, chosen, scale, live, blank, row, here < rows, logp, entropy, stats)
    if stored > 0:
        shift = (tl.load(origin + at, live, 0.0) - top) * scale
        lost = live & ~((shift >= -HEADROOM) & (shift <= HEADROOM + 16))
        tl.store(stats + row.to(tl.int64) * STATS + SHIFT, tl.where(lost, 0.0, shift), live)
        tl.debug_barrier()  # several warps hold a copy of each row, and all must have read its origin
        tl.store(origin + at, top, lost)
        # To the end of a tile, since the rows of a tile that lie past a launch's count get zeros.
        tl.atomic_max(stale + 0 * at, tl.minimum((at // TILE + 1) * TILE, scored), lost, sem="relaxed")


def forward(backend: Backend, p: Problem, scores: Scores) -> None:
    assert p.weight is not None
    packing, bias = pack(p), padded_bias(p.bias)
    kept = None if scores.kept is None else workspace.kept_matrix(p, scores.kept)
    stored = 0 if kept is None else kept.shape[1]
    depth, planes, tiles = p.x.shape[-1], 2 + p.entropy, -(-p.vocab // backend.tile_columns(p.weight))
    slab = workspace.forward_slab(p, depth * p.x.dtype.itemsize + planes * tiles * 4)
    packed = padded(p.x, slab, depth)
    partials = scores.logp.new_empty((planes, tiles, workspace.round_up(slab, workspace.LINE)))
    picked = torch.empty_like(packing.scale)
    origin, stale = (torch.empty_like(picked), packing.scored.new_zeros(1)) if stored else (picked, packing.scored)

    for first in range(0, p.rows, slab):
        rows = min(slab, p.rows - first)
        hidden = packed if rows == slab else packed[:rows]
        gather(p, packing, hidden, first)
        job = Job(hidden, p.weight, bias, p.softcap, packing, first, 0, p.vocab, partials, picked)
        if kept is not None:
            job = job._replace(out=kept[first : first + rows], origin=origin)
            _estimate_origin[row_grid(rows if stored else 0, 1)](
                hidden, hidden.stride(0), p.weight, *p.weight.stride(), depth, bias, p.softcap,
                packing.target, packing.scale, first, rows, origin,
            )  # fmt: skip
        backend.run(job)
        _finish[(-(-rows // FINISH_ROWS.value),)](
            partials, *partials.shape[1:], picked, packing.scored, packing.order, packing.scale, first, rows,
            p.target, p.ignore_index, *scores[:3], stored, origin, stale,
        )  # fmt: skip
        if stored:
            backend.run(job._replace(packing=packing._replace(scored=stale), columns=stored))
