"""Rounds the head to FP8, in the frame of frame.py. Memory bounds it.

Near-equal tokens must not share one rounding error, which no sum over them would average out. So each tile has a gain
of its own.

A token's rounding error times the batch's mean hidden state is its lean: what its logit is off by in every row. That
would not average out of its gradient, so it is kept for the backward pass to divide out.
"""

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.fp8.formats import decode_e4m3, encode_e4m3
from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.rows import load_rows
from workbench.kernels.logp.screened import rules, tiles
from workbench.kernels.logp.screened.frame import BATCH, DIRECTION, MEAN, PEAK, SPREAD, Walk, field, inverse_square
from workbench.kernels.logp.screened.kept import Kept, may_save
from workbench.kernels.logp.screened.layout import PARTS, gain_of, token_at, token_slot
from workbench.kernels.logp.screened.tiles import Head, saturated

MASKED, LEAN = tl.constexpr(rules.MASKED), tl.constexpr(rules.LEAN)
ROUNDING = Walk(16, 8, 4)


@triton.jit
def value_of(code: Val, NATIVE: tl.constexpr) -> Val:
    return (code.to(tl.float8e4nv, bitcast=True) if NATIVE else decode_e4m3(code)).to(tl.float32)


@kernel("first_tile", "count", "part_tiles", "terms_pitch", "with_codes", "with_whole")
def _round_head(
    weight: Ptr, weight_pitch: Int, step: Int, vocab: Int, depth: Int, bias: Ptr | None, bias_step: Int, frame: Ptr,
    first_tile: Int, count: Int, part_tiles: Int, pitch: Int, codes: Ptr, terms: Ptr, tile_records: Ptr,
    terms_pitch: Int, with_codes: Int, whole: Ptr | None, with_whole: Int, scales: Ptr | None, FORWARD: tl.constexpr,
    CENTRED: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, DEPTH)
    inverse, inside = 1 / field(frame, SPREAD, channel, depth, 1.0), (channel < depth)[None, :]
    shift, direction = -field(frame, MEAN, channel, depth) * inverse, field(frame, DIRECTION, channel, depth)
    to_unit, peak = inverse_square(direction), tl.zeros((DEPTH,), tl.float32)
    if scales is not None:
        batch = field(frame, BATCH, channel, depth)
        batch -= tl.sum(batch * direction, 0) * to_unit * direction
        batch = batch[None, :]
    inverse, shift, direction = inverse[None, :], shift[None, :], direction[None, :]  # or each step would lay them out
    for start in tl.range(tl.program_id(0) * TOKENS, count * WIDTH, tl.num_programs(0) * TOKENS, num_stages=STAGES):
        tile, column = start // WIDTH, start % WIDTH + tl.arange(0, TOKENS)
        lowest, gain = token_at(first_tile + tile, 0, part_tiles), gain_of(first_tile + tile)
        dealt = lowest + column * (part_tiles * PARTS)
        token = tl.minimum(dealt, vocab - 1).to(tl.int64)
        row = load_rows(weight, token * weight_pitch, channel, step, token >= 0, depth)
        x = row * inverse + shift
        if whole is not None:  # a branch would move to the end of the step, and keep x in registers until then
            entire = (x if CENTRED else row * inverse) * tl.where(dealt < vocab, 1 / gain, 0.0)[:, None]
            to = whole + (tile * WIDTH + column).to(tl.int64)[:, None] * pitch + channel[None, :]
            tl.store(to, saturated(entire, NATIVE), inside & (with_whole != 0))
        if FORWARD or with_codes != 0:
            along, slot = tl.sum(x * direction, 1), tile * WIDTH + token_slot(column)
            rest = x - (along * to_unit)[:, None] * direction
            scaled, peak = rest * (1 / gain), tl.maximum(peak, tl.max(tl.abs(rest), 0))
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
                factor = tl.exp(tl.sum((scaled - value_of(code, NATIVE)) * batch, 1) * gain)
                factor = tl.minimum(tl.maximum(factor, 1 / LEAN), LEAN) / gain
                tl.store(scales + (first_tile + tile) * WIDTH + column, factor)
    if FORWARD:
        peaks = (frame + PEAK * depth + channel).to(tl.pointer_type(tl.int32))  # positive floats sort as integers do
        tl.atomic_max(peaks, peak.to(tl.int32, bitcast=True), channel < depth, sem="relaxed")


def empty_head(p: Problem, frame: Tensor, count: int, width: int) -> Head:
    terms = frame.new_empty((1 + (p.bias is not None), count * width))
    return Head(tiles.empty_codes(frame, count * width, frame.shape[1]), terms, frame.new_empty((count, 2)))


def round_head(
    p: Problem, kept: Kept, parts: range, width: int, head: Head, whole: Tensor, with_codes: bool = True,
    forward: bool = False,
) -> None:  # fmt: skip
    """`whole`, unless it is empty, gets the tokens with their direction, by column. The `forward` pass also notes the
    frame's peaks and the tokens' scales."""
    assert p.weight is not None
    frame, with_whole = kept.frame, len(whole) > 0
    count = (with_codes or with_whole) * len(parts) * kept.part_tiles
    block = triton.next_power_of_2(frame.shape[1])
    rows = min(max(2048 // block, 4), max(16_384 // block, 1), 64)
    grid, _, stages, warps = ROUNDING.launch(p.weight, count * width // rows, rows)
    _round_head[grid](
        p.weight, *p.weight.stride(), p.vocab, frame.shape[1], p.bias, 1 if p.bias is None else p.bias.stride(0), frame,
        parts.start * kept.part_tiles, count, kept.part_tiles, kept.head.stride(0), *head, head.terms.stride(0),
        int(with_codes), whole if not forward or may_save(p) else None, int(with_whole),
        kept.scales if forward and p.differentiable else None, forward, p.softcap is None, width, rows, block, stages,
        tiles.native(frame), num_warps=warps,
    )  # fmt: skip
