"""Rounds the head to FP8, in the frame of frame.py. Memory bounds it.

Near-equal tokens must not share one rounding error, which no sum over them would average out. So each tile has a gain
of its own.

A token's rounding error times the batch's mean hidden state is its lean: what its logit is off by in every row. That
would not average out of its gradient, so the backward pass divides it out.
"""

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels import backends
from workbench.kernels.fp8.formats import decode_e4m3, encode_e4m3
from workbench.kernels.fp8.portable import GROUP
from workbench.kernels.fp8.problem import groups_in
from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.rows import load_rows
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened.frame import BATCH, DIRECTION, MEAN, PEAK, SPREAD, field, inverse_square
from workbench.kernels.logp.screened.tiles import PARTS, Head, empty_codes, native, token_at, token_slot, warps_for

GOLDEN, MASKED, LARGEST, LEAN = map(tl.constexpr, (rules.GOLDEN, rules.MASKED, rules.LARGEST, rules.LEAN))
CHANNELS = tl.constexpr(64)


@triton.jit
def _gain(index: Val) -> Val:
    """Between 1 and 2, and far from that of any index near by."""
    turns = (index % 4181) * GOLDEN
    return tl.exp2(turns - tl.floor(turns))


@triton.jit
def value_of(code: Val, NATIVE: tl.constexpr) -> Val:
    return (code.to(tl.float8e4nv, bitcast=True) if NATIVE else decode_e4m3(code)).to(tl.float32)


@kernel("first_tile", "tiles", "part_tiles")
def _round_head(
    weight: Ptr, weight_pitch: Int, step: Int, vocab: Int, depth: Int, bias: Ptr | None, bias_step: Int, frame: Ptr,
    first_tile: Int, tiles: Int, part_tiles: Int, codes: Ptr, pitch: Int, terms: Ptr, terms_pitch: Int,
    tile_records: Ptr, straighten: Ptr | None, WIDTH: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, DEPTH)
    inverse = 1 / field(frame, SPREAD, channel, depth, 1.0)
    shift, direction = -field(frame, MEAN, channel, depth) * inverse, field(frame, DIRECTION, channel, depth)
    to_unit = inverse_square(direction)
    if straighten is None:
        peak = tl.zeros((DEPTH,), tl.float32)
    else:
        batch = field(frame, BATCH, channel, depth)
        batch -= tl.sum(batch * direction, 0) * to_unit * direction
    for start in tl.range(tl.program_id(0) * TOKENS, tiles * WIDTH, tl.num_programs(0) * TOKENS, num_stages=4):
        tile, column = start // WIDTH, start % WIDTH + tl.arange(0, TOKENS)
        lowest, slot = token_at(first_tile + tile, 0, part_tiles), tile * WIDTH + token_slot(column)
        token = tl.minimum(lowest + column * (part_tiles * PARTS), vocab - 1).to(tl.int64)
        x = load_rows(weight, token * weight_pitch, channel, step, token >= 0, depth)
        x = x * inverse[None, :] + shift[None, :]
        along, gain = tl.sum(x * direction[None, :], 1), _gain(first_tile + tile)
        x -= (along * to_unit)[:, None] * direction[None, :]
        scaled = x * (1 / gain)
        code = encode_e4m3(scaled, NATIVE)
        tl.store(codes + slot.to(tl.int64)[:, None] * pitch + channel[None, :], code, (channel < depth)[None, :])
        tl.store(terms + slot, along)
        if bias is not None:
            value = tl.load(bias + token * bias_step).to(tl.float32)
            tl.store(terms + terms_pitch + slot, tl.where(value < MASKED, MASKED, value))
        if start % WIDTH == 0:
            tl.store(tile_records + 2 * tile, gain)
            tl.store(tile_records + 2 * tile + 1, tl.cdiv(tl.maximum(vocab - lowest, 0), part_tiles * PARTS))
        if straighten is None:
            peak = tl.maximum(peak, tl.max(tl.abs(x), 0))
        else:
            factor = tl.exp(tl.sum((scaled - value_of(code, NATIVE)) * batch[None, :], 1) * gain)
            tl.store(straighten + column * part_tiles + tile, tl.minimum(tl.maximum(factor, 1 / LEAN), LEAN))
    if straighten is None:
        peaks = (frame + PEAK * depth + channel).to(tl.pointer_type(tl.int32))  # positive floats sort as integers do
        tl.atomic_max(peaks, peak.to(tl.int32, bitcast=True), channel < depth, sem="relaxed")


@kernel("first_tile", "part_tiles", "scales_pitch")
def _transpose_head(
    weight: Ptr, pitch: Int, step: Int, vocab: Int, depth: Int, frame: Ptr, first_tile: Int, part_tiles: Int,
    codes: Ptr, codes_pitch: Int, scales: Ptr, scales_pitch: Int, WIDTH: tl.constexpr, CENTRED: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    channel, group = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(1)
    place, gain = group * GROUP + tl.arange(0, GROUP), _gain(2 * first_tile + group)
    token = token_at(first_tile + place // WIDTH, place % WIDTH, part_tiles).to(tl.int64)
    x = load_rows(weight, token * pitch, channel, step, token < vocab, depth)
    if CENTRED:
        x -= field(frame, MEAN, channel, depth)[None, :]
    x *= (1 / (field(frame, SPREAD, channel, depth, 1.0) * gain))[None, :]
    x = tl.where((token < vocab)[:, None], tl.minimum(tl.maximum(x, -LARGEST), LARGEST), 0.0)
    to = codes + channel.to(tl.int64)[None, :] * codes_pitch + place[:, None]
    tl.store(to, encode_e4m3(x, NATIVE), (channel < depth)[None, :])
    tl.store(scales + tl.program_id(0) * CHANNELS // GROUP * scales_pitch + group, gain)


def empty_head(p: Problem, frame: Tensor, tiles: int, width: int) -> Head:
    terms = frame.new_empty((1 + (p.bias is not None), tiles * width))
    return Head(empty_codes(frame, tiles * width, frame.shape[1]), terms, frame.new_empty((tiles, 2)))


def round_head(
    p: Problem, frame: Tensor, parts: range, part_tiles: int, head: Head, straighten: Tensor | None = None
) -> None:
    """For one part, `straighten` gets what undoes each token's lean."""
    assert p.weight is not None
    depth, width, tiles = frame.shape[1], len(head.codes) // len(head.tiles), len(parts) * part_tiles
    block = triton.next_power_of_2(depth)
    rows, warps = min(max(1024 // block, 2), 64) if block <= 8192 else 1, warps_for(block)
    resident = max(12 // warps, 1) * backends.multiprocessors(frame.device.index) if frame.is_cuda else 1
    _round_head[(min(resident, tiles * width // rows),)](
        p.weight, *p.weight.stride(), p.vocab, depth, p.bias, 1 if p.bias is None else p.bias.stride(0), frame,
        parts.start * part_tiles, tiles, part_tiles, head.codes, head.codes.stride(0), head.terms, head.terms.stride(0),
        head.tiles, straighten, width, rows, block, native(frame), num_warps=warps,
    )  # fmt: skip


def transposed_head(p: Problem, frame: Tensor, part: int, part_tiles: int, width: int) -> tuple[Tensor, Tensor]:
    """A part in the frame's units and in the order of its tiles, with blockwise scales. It keeps its direction."""
    assert p.weight is not None
    depth, columns = frame.shape[1], part_tiles * width
    codes, scales = empty_codes(frame, depth, columns), frame.new_empty((groups_in(depth), groups_in(columns)))
    _transpose_head[(triton.cdiv(depth, CHANNELS.value), groups_in(columns))](
        p.weight, *p.weight.stride(), p.vocab, depth, frame, part * part_tiles, part_tiles, codes, codes.stride(0),
        scales, scales.stride(0), width, p.softcap is None, native(frame),
    )  # fmt: skip
    return codes, scales
