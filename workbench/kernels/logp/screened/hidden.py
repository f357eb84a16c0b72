"""Rounds the hidden states to FP8, in the frame of frame.py. Memory bounds it.

Near-equal tokens must not share one rounding error, so each part of the vocabulary meets another rounding: a value
that lies 3/8 of the way to the next e4m3 is rounded up in 3 of its 8 copies.
"""

import triton.language as tl
from torch import Tensor

from workbench.kernels.fp8.formats import encode_e4m3
from workbench.kernels.launch import Int, Ptr, kernel
from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.rows import Packing, addressing
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened import tiles as fields
from workbench.kernels.logp.screened.frame import DIRECTION, MEAN, PEAK, SPREAD, Walk, field, inverse_square
from workbench.kernels.logp.screened.kept import Kept
from workbench.kernels.logp.screened.layout import place_of
from workbench.kernels.logp.screened.tiles import RECORD, Job, native
from workbench.kernels.logp.softmax import row_offset

NOISE, HIDDEN_TOP, LARGEST = map(tl.constexpr, (rules.NOISE, rules.HIDDEN_TOP, rules.LARGEST))
DESCRIBING, ROUNDING = Walk(32, 12, 7), Walk(32, 8, 4)
assert rules.PARTS == 8, "a copy's dither takes three bits"


@kernel("inner", "outer_stride", "inner_stride")
def _describe_hidden(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    count: Ptr, order: Ptr, targets: Ptr, scales: Ptr, frame: Ptr, part_tiles: Int, records: Ptr, DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, DEPTH)
    mean, spread = field(frame, MEAN, channel, depth), field(frame, SPREAD, channel, depth)
    direction = field(frame, DIRECTION, channel, depth)
    to_unit = inverse_square(direction)
    for here in tl.range(tl.program_id(0), tl.load(count), tl.num_programs(0), num_stages=STAGES):
        record = records + tl.cast(here, tl.int64) * RECORD
        state = hidden + row_offset(tl.load(order + here), inner, outer_stride, inner_stride, ALIGN)
        x = tl.load(state + channel.to(tl.int64) * step, channel < depth, 0.0).to(tl.float32)
        tl.store(record + fields.OFFSET, tl.sum(x * mean, 0))
        x *= spread
        along = tl.sum(x * direction, 0) * to_unit
        x -= along * direction
        tl.store(record + fields.ALONG, along)
        tl.store(record + fields.GAIN, tl.maximum(tl.max(tl.abs(x), 0), 1e-30) / HIDDEN_TOP)
        tl.store(record + fields.SCALE, tl.load(scales + here))
        tile, column = place_of(tl.load(targets + here), part_tiles)
        tl.store(record + fields.TARGET, (tile * 256 + column).to(tl.float32, bitcast=True))
        tl.store(record + fields.USUAL, tl.sqrt(tl.sum(x * x, 0)) * NOISE)


@kernel("inner", "outer_stride", "inner_stride", "first", "rows", "first_part", "parts", "judged")
def _round_hidden(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    count: Ptr, order: Ptr, first: Int, rows: Int, frame: Ptr, records: Ptr, first_part: Int, parts: Int, codes: Ptr,
    pitch: Int, padded_rows: Int, judged: Int, DEPTH: tl.constexpr, STAGES: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, DEPTH)
    spread, direction = field(frame, SPREAD, channel, depth), field(frame, DIRECTION, channel, depth)
    peak, inside = field(frame, PEAK, channel, depth), channel < depth
    peak = tl.where(peak <= LARGEST, peak, float("inf"))
    rows = tl.minimum(rows, tl.load(count) - first)
    for here in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        record = records + tl.cast(here, tl.int64) * RECORD
        state = hidden + row_offset(tl.load(order + first + here), inner, outer_stride, inner_stride, ALIGN)
        x = tl.load(state + channel.to(tl.int64) * step, inside, 0.0).to(tl.float32) * spread
        x -= tl.load(record + fields.ALONG) * direction
        if judged:
            tl.store(record + fields.WORST, tl.sqrt(tl.sum(x * peak * (x * peak), 0)) * NOISE)
        x *= 1 / tl.load(record + fields.GAIN)
        bits = x.to(tl.int32, bitcast=True)
        ulp = (bits & 0x7F800000).to(tl.float32, bitcast=True) / 8
        phase = bits + (channel * 40503 >> 13)  # else one copy would round every channel down, and shrink its logits
        x, phase = x - 1.4375 * ulp, (phase & 7) << 20
        for part in tl.static_range(8):  # a loop here would keep the outer one from loading ahead
            if (part >= first_part) & (part < first_part + parts):
                dither = (phase ^ (part << 20 | 0x3F800000)).to(tl.float32, bitcast=True)  # 1, 1.125 ... 1.875
                to = codes + ((part - first_part) * padded_rows + here).to(tl.int64) * pitch + channel
                tl.store(to, encode_e4m3(x + dither * ulp, NATIVE), inside)


def describe(p: Problem, packing: Packing, kept: Kept) -> None:
    """Writes the rows' records, but for their WORST."""
    grid, block, stages, warps = DESCRIBING.launch(p.x, p.rows)
    _describe_hidden[grid](
        *addressing(p.x), p.x.shape[-1], *packing, kept.frame, kept.part_tiles, kept.records, block, stages,
        num_warps=warps,
    )  # fmt: skip


def round_hidden(p: Problem, packing: Packing, frame: Tensor, job: Job, parts: range, judged: bool = False) -> None:
    """Writes a copy of the job's rows for each of the `parts`. If `judged`, their WORST too, from the peaks."""
    grid, block, stages, warps = ROUNDING.launch(p.x, job.rows)
    _round_hidden[grid](
        *addressing(p.x), frame.shape[1], *packing[:2], job.first, job.rows, frame, job.records, parts.start,
        len(parts), job.hidden, job.hidden.stride(0), job.padded_rows, int(judged), block, stages, native(frame),
        num_warps=warps,
    )  # fmt: skip
