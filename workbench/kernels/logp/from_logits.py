"""`logp` from logits, in Triton. Memory bounds both passes: one read forward, one read and one write backward.

Forward, a program walks one row in blocks. Each lane keeps its own sum, and the lanes are added in a fixed tree, so
a row has the same bits however it is aligned.
"""

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Gradients, Problem, Scores, Upstream
from workbench.kernels.logp.rows import addressing
from workbench.kernels.logp.softmax import (
    LARGEST,
    exponential,
    finish_row,
    rebase,
    row_gradient,
    row_offset,
    row_settings,
    soft_cap,
    through_cap,
    tree_sum,
)

LONG_ROW = 8192  # from here on, loading ahead through shared memory pays
FEW_ROWS = 256  # so few leave room on the card for four times the warps
VARYING = ["inner", "outer_stride", "inner_stride", "targets", "temperatures", "ignore_index"]


@triton.jit
def _add_block(
    z: Val, skip: Val, top: Val, total: Val, moment: Val, scale: Val, softcap: Val | None,
) -> tuple[Val, Val, Val]:  # fmt: skip
    z = tl.where(skip, float("-inf"), soft_cap(z.to(tl.float32), softcap))
    new_top = tl.maximum(top, tl.max(z, 0))
    total, moment = rebase(top, total, moment, new_top, scale)
    e, x = exponential(z, new_top, scale)
    return new_top, total + e, tl.fma(e, x, moment)


@kernel(*VARYING)
def _forward(
    logits: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr,
    targets: Ptr, temperatures: Ptr | None, temperature: Val, softcap: Val | None, vocab: Int, ignore_index: Int,
    logp: Ptr, entropy: Ptr | None, stats: Ptr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    target, scale, live, blank = row_settings(targets, temperatures, temperature, row, row >= 0, vocab, ignore_index)
    logits += row_offset(row, inner, outer_stride, inner_stride, ALIGN)
    picked = soft_cap(tl.load(logits + target.to(tl.int64) * step, live, 0.0).to(tl.float32), softcap)
    top = tl.full((), -LARGEST, tl.float32)
    total, moment = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    lanes = tl.arange(0, BLOCK)
    whole = vocab // BLOCK * BLOCK
    if live:
        for start in tl.range(0, whole, BLOCK, num_stages=STAGES):  # a mask here would stop wide loads at an odd vocab
            z = tl.load(logits + (start + lanes).to(tl.int64) * step, eviction_policy="evict_first")
            top, total, moment = _add_block(z, lanes == target - start, top, total, moment, scale, softcap)
        if whole < vocab:
            column = whole + lanes
            z = tl.load(logits + column.to(tl.int64) * step, column < vocab, 0.0)
            skip = (column == target) | (column >= vocab)
            top, total, moment = _add_block(z, skip, top, total, moment, scale, softcap)
    moments = tl.sum(tree_sum(moment[None, :]), 0) if entropy is not None else 0.0
    totals = tl.sum(tree_sum(total[None, :]), 0)
    finish_row(top, totals, moments, picked, scale, live, blank, row, row >= 0, logp, entropy, stats)


@kernel(*VARYING, "of_logp", "of_entropy")
def _backward(
    logits: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr,
    targets: Ptr, temperatures: Ptr | None, temperature: Val, softcap: Val | None, vocab: Int, ignore_index: Int,
    stats: Ptr, of_logp: Ptr, of_entropy: Ptr | None, out: Ptr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(vocab, BLOCK)
    row, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    logits += row_offset(row, inner, outer_stride, inner_stride, ALIGN) + column.to(tl.int64) * step
    target, scale, live, _ = row_settings(targets, temperatures, temperature, row, row >= 0, vocab, ignore_index)
    z = soft_cap(tl.load(logits, live & (column < vocab), 0.0, eviction_policy="evict_first").to(tl.float32), softcap)
    top, constant, slope, hit = row_gradient(stats, of_logp, of_entropy, row, live, scale, softcap)
    e, x = exponential(z, top, scale)
    gradient = through_cap(e * (constant if of_entropy is None else constant + slope * x), z, softcap)
    tl.store(out + row.to(tl.int64) * vocab + column, tl.where(column == target, hit, gradient), column < vocab)


def _arguments(p: Problem) -> tuple[object, ...]:
    return *addressing(p.x), p.target, p.temperatures, p.temperature, p.softcap, p.vocab, p.ignore_index


def _block(vocab: int, most: int) -> int:
    return min(max(1 << (vocab - 1).bit_length(), 512), most)


def forward(p: Problem, scores: Scores) -> None:
    block, stages = _block(p.vocab, 2048), 3 if p.vocab >= LONG_ROW else 1
    warps, other = (block // 128, block // 512) if p.rows <= FEW_ROWS else (block // 512, block // 128)
    # Fused multiply-adds would be formed differently for different layouts.
    _forward[(p.rows,)](
        *_arguments(p), *scores[:3], block, stages, num_warps=warps, other_warps=other, enable_fp_fusion=False
    )


def backward(
    p: Problem, stats: Tensor, kept: Tensor | None, upstream: Upstream, gradients: Gradients, live: int | None
) -> None:
    block = _block(p.vocab, 4096)
    grid = (p.rows * -(-p.vocab // block),)
    _backward[grid](*_arguments(p), stats, *upstream, gradients.x, block, num_warps=max(block // 1024, 1))
