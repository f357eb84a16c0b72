"""Rounds the head to FP8, in the frame of frame.py. Memory bounds it.

Near-equal tokens must not share one rounding error, which no sum over them would average out. So each tile has a gain
of its own.

A token's rounding error times the batch's mean hidden state is its lean: what its logit is off by in every row. That
would not average out of its gradient, so it is kept for the backward pass to divide out.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels import backends
from workbench.kernels.fp8.formats import decode_e4m3, encode_e4m3
from workbench.kernels.launch import INTERPRETED, Int, Ptr, Val, kernel, shared_kib
from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.rows import load_rows
from workbench.kernels.logp.screened import rules, tiles
from workbench.kernels.logp.screened.frame import BATCH, DIRECTION, MEAN, PEAK, SPREAD, field, inverse_square
from workbench.kernels.logp.screened.tiles import PARTS, Head, gain_of, saturated, token_at, token_slot
from workbench.kernels.logp.workspace import round_up

MASKED, LEAN = tl.constexpr(rules.MASKED), tl.constexpr(rules.LEAN)


@triton.jit
def value_of(code: Val, NATIVE: tl.constexpr) -> Val:
    return (code.to(tl.float8e4nv, bitcast=True) if NATIVE else decode_e4m3(code)).to(tl.float32)


@kernel("first_tile", "count", "part_tiles")
def _round_head(
    weight: Ptr, weight_pitch: Int, step: Int, vocab: Int, depth: Int, bias: Ptr | None, bias_step: Int, frame: Ptr,
    first_tile: Int, count: Int, part_tiles: Int, pitch: Int, codes: Ptr | None, terms: Ptr | None,
    tile_records: Ptr | None, terms_pitch: Int, whole: Ptr | None, scales: Ptr | None, scales_pitch: Int,
    PEAKS: tl.constexpr, CENTRED: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
    STAGES: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, DEPTH)
    inverse, inside = 1 / field(frame, SPREAD, channel, depth, 1.0), (channel < depth)[None, :]
    shift, direction = -field(frame, MEAN, channel, depth) * inverse, field(frame, DIRECTION, channel, depth)
    to_unit, peak = inverse_square(direction), tl.zeros((DEPTH,), tl.float32)
    if scales is not None:
        batch = field(frame, BATCH, channel, depth)
        batch -= tl.sum(batch * direction, 0) * to_unit * direction
    for start in tl.range(tl.program_id(0) * TOKENS, count * WIDTH, tl.num_programs(0) * TOKENS, num_stages=STAGES):
        tile, column = start // WIDTH, start % WIDTH + tl.arange(0, TOKENS)
        lowest, gain = token_at(first_tile + tile, 0, part_tiles), gain_of(first_tile + tile)
        dealt = lowest + column * (part_tiles * PARTS)
        token = tl.minimum(dealt, vocab - 1).to(tl.int64)
        row = load_rows(weight, token * weight_pitch, channel, step, token >= 0, depth)
        x = row * inverse[None, :] + shift[None, :]
        if whole is not None:
            scaled = (x if CENTRED else row * inverse[None, :]) * tl.where(dealt < vocab, 1 / gain, 0.0)[:, None]
            to = whole + (tile * WIDTH + column).to(tl.int64)[:, None] * pitch + channel[None, :]
            tl.store(to, saturated(scaled, NATIVE), inside)
        if codes is not None:
            along, slot = tl.sum(x * direction[None, :], 1), tile * WIDTH + token_slot(column)
            x -= (along * to_unit)[:, None] * direction[None, :]
            scaled, peak = x * (1 / gain), tl.maximum(peak, tl.max(tl.abs(x), 0))
            code = encode_e4m3(scaled, NATIVE)
            tl.store(codes + slot.to(tl.int64)[:, None] * pitch + channel[None, :], code, inside)
            tl.store(terms + slot, along)
            if bias is not None:
                value = tl.load(bias + token * bias_step).to(tl.float32)
                tl.store(terms + terms_pitch + slot, tl.where(value < MASKED, MASKED, value))
            if start % WIDTH == 0:
                tl.store(tile_records + 2 * tile, gain)
                tl.store(tile_records + 2 * tile + 1, tl.cdiv(tl.maximum(vocab - lowest, 0), part_tiles * PARTS))
            if scales is not None:
                factor = tl.exp(tl.sum((scaled - value_of(code, NATIVE)) * batch[None, :], 1) * gain)
                factor = tl.minimum(tl.maximum(factor, 1 / LEAN), LEAN) / gain
                tl.store(scales + token % PARTS * scales_pitch + token // PARTS, factor, dealt < vocab)
    if PEAKS:
        peaks = (frame + PEAK * depth + channel).to(tl.pointer_type(tl.int32))  # positive floats sort as integers do
        tl.atomic_max(peaks, peak.to(tl.int32, bitcast=True), channel < depth, sem="relaxed")


@functools.cache
def _stages(device: torch.device, step_bytes: int) -> int:
    return 1 if INTERPRETED else min(1 + (shared_kib(device) - 8 << 10) // step_bytes, 4)


def empty_head(p: Problem, frame: Tensor, count: int, width: int) -> Head:
    terms = frame.new_empty((1 + (p.bias is not None), count * width))
    return Head(tiles.empty_codes(frame, count * width, frame.shape[1]), terms, frame.new_empty((count, 2)))


def round_head(
    p: Problem, frame: Tensor, parts: range, width: int, head: Head | None, whole: Tensor | None = None,
    scales: Tensor | None = None, peaks: bool = False,
) -> None:  # fmt: skip
    """`whole` gets the tokens with their direction, by column. `scales` gets those of `rules.token_scales`."""
    assert p.weight is not None
    depth, part_tiles = frame.shape[1], tiles.tiles_a_part(p.vocab, width)
    count, block = len(parts) * part_tiles, triton.next_power_of_2(depth)
    rows, warps = min(max(2048 // block, 4), max(16_384 // block, 1), 64), tiles.warps_for(block)
    stages = _stages(frame.device, rows * block * p.x.itemsize)
    resident = max(8 // warps, 1) * backends.multiprocessors(frame.device.index) if frame.is_cuda else 1
    _round_head[(min(resident, count * width // rows),)](
        p.weight, *p.weight.stride(), p.vocab, depth, p.bias, 1 if p.bias is None else p.bias.stride(0), frame,
        parts.start * part_tiles, count, part_tiles, round_up(depth, tiles.LINE), *(head or (None,) * 3),
        0 if head is None else head.terms.stride(0), whole, scales, 0 if scales is None else scales.stride(0), peaks,
        p.softcap is None, width, rows, block, stages, tiles.native(frame), num_warps=warps,
    )  # fmt: skip
