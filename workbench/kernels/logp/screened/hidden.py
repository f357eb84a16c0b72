"""Rounds the hidden states to FP8, in the frame of frame.py. Memory bounds it.

Near-equal tokens must not share one rounding error, so each part of the vocabulary meets another rounding: a value
that lies 3/8 of the way to the next e4m3 is rounded up in 3 of its 8 copies.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.fp8.formats import encode_e4m3
from workbench.kernels.launch import Int, Ptr, kernel
from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.rows import Packing, addressing
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened import tiles as fields
from workbench.kernels.logp.screened.frame import DIRECTION, MEAN, PEAK, SPREAD, field, inverse_square
from workbench.kernels.logp.screened.tiles import RECORD, native, place_of, warps_for
from workbench.kernels.logp.softmax import row_offset
from workbench.kernels.logp.workspace import ROWS, round_up

NOISE, HIDDEN_TOP, LARGEST = map(tl.constexpr, (rules.NOISE, rules.HIDDEN_TOP, rules.LARGEST))
assert rules.PARTS == 8, "a copy's dither takes three bits"


@kernel("inner", "outer_stride", "inner_stride", "first")
def _describe_hidden(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    count: Ptr, order: Ptr, targets: Ptr, scales: Ptr, first: Int, frame: Ptr, part_tiles: Int, records: Ptr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    here, channel = tl.program_id(0).to(tl.int64), tl.arange(0, DEPTH)
    if first + here >= tl.load(count):
        return
    record, direction = records + here * RECORD, field(frame, DIRECTION, channel, depth)
    state = hidden + row_offset(tl.load(order + first + here), inner, outer_stride, inner_stride, ALIGN)
    x = tl.load(state + channel.to(tl.int64) * step, channel < depth, 0.0).to(tl.float32)
    tl.store(record + fields.OFFSET, tl.sum(x * field(frame, MEAN, channel, depth), 0))
    x *= field(frame, SPREAD, channel, depth)
    along = tl.sum(x * direction, 0) * inverse_square(direction)
    x -= along * direction
    tl.store(record + fields.ALONG, along)
    tl.store(record + fields.GAIN, tl.maximum(tl.max(tl.abs(x), 0), 1e-30) / HIDDEN_TOP)
    tl.store(record + fields.SCALE, tl.load(scales + first + here))
    tile, column = place_of(tl.load(targets + first + here), part_tiles)
    tl.store(record + fields.TARGET, (tile * 256 + column).to(tl.float32, bitcast=True))
    tl.store(record + fields.USUAL, tl.sqrt(tl.sum(x * x, 0)) * NOISE)


@kernel("inner", "outer_stride", "inner_stride", "first", "first_part", "parts", "judged")
def _round_hidden(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    count: Ptr, order: Ptr, first: Int, frame: Ptr, records: Ptr, first_part: Int, parts: Int, codes: Ptr, pitch: Int,
    padded_rows: Int, judged: Int, DEPTH: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    here, channel = tl.program_id(0), tl.arange(0, DEPTH)
    if first + here >= tl.load(count):
        return
    record, inside = records + here.to(tl.int64) * RECORD, channel < depth
    state = hidden + row_offset(tl.load(order + first + here), inner, outer_stride, inner_stride, ALIGN)
    x = tl.load(state + channel.to(tl.int64) * step, inside, 0.0).to(tl.float32) * field(frame, SPREAD, channel, depth)
    x -= tl.load(record + fields.ALONG) * field(frame, DIRECTION, channel, depth)
    if judged:
        peak = field(frame, PEAK, channel, depth)
        worst = x * tl.where(peak <= LARGEST, peak, float("inf"))
        tl.store(record + fields.WORST, tl.sqrt(tl.sum(worst * worst, 0)) * NOISE)
    x *= 1 / tl.load(record + fields.GAIN)
    bits = x.to(tl.int32, bitcast=True)
    ulp = (bits & 0x7F800000).to(tl.float32, bitcast=True) / 8
    phase = bits + (channel * 40503 >> 13)  # else one copy would round every channel down, and shrink its logits
    x, phase = x - 1.4375 * ulp, (phase + first_part) << 20
    for part in range(parts):
        dither = ((phase + (part << 20)) & 0x700000 | 0x3F800000).to(tl.float32, bitcast=True)  # 1, 1.125 ... 1.875
        to = codes + (part * padded_rows + here).to(tl.int64) * pitch + channel
        tl.store(to, encode_e4m3(x + dither * ulp, NATIVE), inside)


def blank_records(like: Tensor, rows: int) -> Tensor:
    """A row that stays blank has a gradient of 0."""
    return like.new_zeros((round_up(rows, ROWS), RECORD.value), dtype=torch.float32)


def describe(p: Problem, packing: Packing, frame: Tensor, rows: range, part_tiles: int, records: Tensor) -> None:
    """Writes the records of the packed `rows`, but for their WORST."""
    block = triton.next_power_of_2(frame.shape[1])
    _describe_hidden[(len(rows),)](
        *addressing(p.x), frame.shape[1], *packing, rows.start, frame, part_tiles, records, block,
        num_warps=warps_for(block // 4),
    )  # fmt: skip


def round_hidden(
    p: Problem, packing: Packing, frame: Tensor, rows: range, records: Tensor, parts: range, codes: Tensor,
    judged: bool = False,
) -> None:  # fmt: skip
    """Writes a copy of the packed `rows` for each of the `parts`. If `judged`, their WORST too, from the peaks."""
    block = triton.next_power_of_2(frame.shape[1])
    _round_hidden[(len(rows),)](
        *addressing(p.x), frame.shape[1], *packing[:2], rows.start, frame, records, parts.start, len(parts), codes,
        codes.stride(0), round_up(len(rows), ROWS), int(judged), block, native(frame),
        num_warps=warps_for(block // 2),
    )  # fmt: skip
