"""The coordinates in which both operands are rounded to FP8, taken from a sample of the head's rows.

A token's row is centred, and each channel divided by its spread, by which the hidden states are multiplied. The parts
along the direction of the frequent tokens are then taken out of both, and multiplied in fp32. Any frame gives the same
logits before rounding. A good one leaves small products to round.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels import backends
from workbench.kernels.launch import INTERPRETED, Int, Ptr, Val, kernel, shared_kib
from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.rows import Packing, addressing, load_rows
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.softmax import LN2, row_offset

# Its rows. PEAK is the largest size in each channel of the rounded head so far. BATCH is the mean of the hidden
# states over their temperatures, which only the gradient of the head depends on.
MEAN, SPREAD, PEAK, DIRECTION, BATCH = map(tl.constexpr, range(rules.FRAME))
SAMPLE, COMMON, CHANNELS = map(tl.constexpr, (rules.SAMPLE, rules.COMMON, 16))


@triton.jit
def _evenly(count: Int) -> Val:
    return tl.arange(0, SAMPLE).to(tl.int64) * count // SAMPLE


@kernel("inner", "outer_stride", "inner_stride")
def _frame(
    weight: Ptr, pitch: Int, weight_step: Int, vocab: Int, depth: Int, frame: Ptr, hidden: Ptr, inner: Int,
    outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, count: Ptr, order: Ptr,
    scales: Ptr, DIFFERENTIABLE: tl.constexpr,
) -> None:  # fmt: skip
    column, every = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.full((SAMPLE,), True, tl.int1)
    sample = load_rows(weight, _evenly(vocab) * pitch, column, weight_step, every, depth)
    common = load_rows(weight, _evenly(vocab // COMMON) * pitch, column, weight_step, every, depth)
    mean = tl.sum(sample, 0) / SAMPLE
    sample -= mean[None, :]
    spread = tl.maximum(tl.sqrt(tl.sum(sample * sample, 0) / SAMPLE), 1e-18)
    to, inside = frame + column, column < depth
    tl.store(to + MEAN * depth, mean, inside)
    tl.store(to + SPREAD * depth, spread, inside)
    tl.store(to + PEAK * depth, 0.0, inside)
    tl.store(to + DIRECTION * depth, tl.sum(common - mean[None, :], 0) / spread, inside)
    if DIFFERENTIABLE:
        chosen = _evenly(tl.load(count))
        offset = row_offset(tl.load(order + chosen), inner, outer_stride, inner_stride, ALIGN)
        states = load_rows(hidden, offset, column, step, every, depth) * tl.load(scales + chosen)[:, None]
        states *= spread[None, :] * LN2
        # A row far larger than the others is computed exactly, and must not count.
        most = 8 * tl.exp2(tl.sum(tl.log2(tl.abs(states) + 1e-4), 0) / SAMPLE)[None, :]
        tl.store(to + BATCH * depth, tl.sum(tl.minimum(tl.maximum(states, -most), most), 0) / SAMPLE, inside)


@triton.jit
def field(frame: Ptr, which: Int, column: Val, depth: Int, outside: tl.constexpr = 0.0) -> Val:
    return tl.load(frame + which * depth + column, column < depth, outside)


@triton.jit
def inverse_square(direction: Val) -> Val:
    """Of its length. 0 if it is too short or too long to be one."""
    square = tl.sum(direction * direction, 0)
    return tl.where((square > 1e-30) & (square < 1e30), 1 / square, 0.0)


@functools.cache
def _fitting_stages(device: torch.device, step_bytes: int) -> int:
    return 1 if INTERPRETED else 1 + (shared_kib(device) - 8 << 10) // step_bytes


class Walk(NamedTuple):
    """Programs that load the frame once, and then take the rows of a matrix in turn."""

    channels: int  # a thread
    resident_warps: int  # a multiprocessor
    stages: int

    def launch(self, matrix: Tensor, steps: int, rows: int = 1) -> tuple[tuple[int], int, int, int]:
        """The grid, the channels' block, the stages and the warps, for steps of so many `rows`."""
        block = triton.next_power_of_2(matrix.shape[-1])
        warps = min(max(block // (32 * self.channels), 1), 16)
        cores = backends.multiprocessors(matrix.device.index) if matrix.is_cuda else 1
        stages = min(_fitting_stages(matrix.device, rows * block * matrix.itemsize), self.stages)
        return (min(steps, max(self.resident_warps // warps, 1) * cores),), block, stages, warps


def find_frame(p: Problem, packing: Packing, frame: Tensor) -> None:
    assert p.weight is not None
    depth = p.weight.shape[1]
    _frame[(-(-depth // CHANNELS.value),)](
        p.weight, *p.weight.stride(), p.vocab, depth, frame, *addressing(p.x), packing.scored, packing.order,
        packing.scale, p.differentiable,
    )  # fmt: skip
