"""Rounds the head and the hidden states to FP8, in the frame of frame.py. Memory bounds it.

Near-equal tokens must not share one rounding error, which no sum over them would average out. So each tile of the head
has a gain of its own, and each part of the vocabulary meets another rounding of the hidden states: a value that lies
3/8 of the way to the next e4m3 is rounded up in 3 of its 8 copies.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels import backends
from workbench.kernels.fp8.formats import encode_e4m3
from workbench.kernels.fp8.portable import card
from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.rows import Packing, addressing, load_rows
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened import tiles as fields
from workbench.kernels.logp.screened.frame import MEAN, PEAK, SPREAD, directions, field, rank_of
from workbench.kernels.logp.screened.tiles import RECORD, Head, empty_codes, row_slot, token_slot
from workbench.kernels.logp.softmax import row_offset
from workbench.kernels.logp.workspace import ROWS, round_up

PARTS, GOLDEN, NOISE, MASKED = map(tl.constexpr, (rules.PARTS, rules.GOLDEN, rules.NOISE, rules.MASKED))
HIDDEN_TOP, LARGEST = tl.constexpr(rules.HIDDEN_TOP), tl.constexpr(rules.LARGEST)
assert rules.PARTS == 8, "a copy's dither takes three bits"


class Tokens(NamedTuple):
    """Column c of tile t is token `first + t // part_tiles + t % part_tiles * tile_step + c * column_step`."""

    first: int
    tiles: int
    part_tiles: int
    tile_step: int
    column_step: int
    seed: int  # of the tiles' gains


def native(x: Tensor) -> bool:
    return card(x.device)[0] == "e4m3"


@triton.jit
def gain_of(index: Val) -> Val:
    """Between 1 and 2, and far from that of any index near by."""
    turns = (index % 4181) * GOLDEN
    return tl.exp2(turns - tl.floor(turns))


@kernel("first", "tiles", "part_tiles", "seed")
def _round_head(
    weight: Ptr, weight_pitch: Int, step: Int, vocab: Int, depth: Int, bias: Ptr | None, bias_step: Int, frame: Ptr,
    first: Int, tiles: Int, part_tiles: Int, tile_step: Int, column_step: Int, seed: Int, codes: Ptr, pitch: Int,
    terms: Ptr, terms_pitch: Int, tile_records: Ptr, WIDTH: tl.constexpr, RANK: tl.constexpr, TOKENS: tl.constexpr,
    DEPTH: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, DEPTH)
    inverse = 1 / field(frame, SPREAD, channel, depth, 1.0)
    mean, peak = field(frame, MEAN, channel, depth), tl.zeros((DEPTH,), tl.float32)
    basis = directions(frame, channel, depth, RANK)
    for start in tl.range(tl.program_id(0) * TOKENS, tiles * WIDTH, tl.num_programs(0) * TOKENS, num_stages=3):
        tile, place = start // WIDTH, start + tl.arange(0, TOKENS)
        lowest = first + tile // part_tiles + tile % part_tiles * tile_step
        token, slot = (lowest + (place - tile * WIDTH) * column_step).to(tl.int64), token_slot(place)
        token = tl.minimum(token, vocab - 1)
        x = load_rows(weight, token * weight_pitch, channel, step, token >= 0, depth)
        x = (x - mean[None, :]) * inverse[None, :]
        for term in tl.static_range(RANK):
            along = tl.sum(x * basis[term][None, :], 1)
            x -= along[:, None] * basis[term][None, :]
            tl.store(terms + term * terms_pitch + slot, along)
        if bias is not None:
            value = tl.load(bias + token * bias_step).to(tl.float32)
            tl.store(terms + RANK * terms_pitch + slot, tl.where(value < MASKED, MASKED, value))
        peak, gain = tl.maximum(peak, tl.max(tl.abs(x), 0)), gain_of(seed + tile)
        to = codes + slot.to(tl.int64)[:, None] * pitch + channel[None, :]
        tl.store(to, encode_e4m3(x * (1 / gain), NATIVE), (channel < depth)[None, :])
        tl.store(tile_records + 2 * tile, gain, start % WIDTH == 0)
        tl.store(tile_records + 2 * tile + 1, tl.cdiv(tl.maximum(vocab - lowest, 0), column_step), start % WIDTH == 0)
    peaks = (frame + PEAK * depth + channel).to(tl.pointer_type(tl.int32))  # positive floats sort as integers do
    tl.atomic_max(peaks, peak.to(tl.int32, bitcast=True), channel < depth, sem="relaxed")


@kernel("inner", "outer_stride", "inner_stride", "first", "first_part", "parts")
def _round_hidden(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    count: Ptr, order: Ptr, targets: Ptr, scales: Ptr, first: Int, frame: Ptr, part_tiles: Int, first_part: Int,
    parts: Int, codes: Ptr, pitch: Int, padded_rows: Int, records: Ptr, RANK: tl.constexpr, DEPTH: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    here, channel = tl.program_id(0), tl.arange(0, DEPTH)
    if first + here >= tl.load(count):
        return
    record, inside = records + here * RECORD, channel < depth
    state = hidden + row_offset(tl.load(order + first + here), inner, outer_stride, inner_stride, ALIGN)
    x = tl.load(state + channel.to(tl.int64) * step, inside, 0.0).to(tl.float32)
    tl.store(record + fields.OFFSET, tl.sum(x * field(frame, MEAN, channel, depth), 0))
    x *= field(frame, SPREAD, channel, depth)
    basis = directions(frame, channel, depth, RANK)
    for term in tl.static_range(RANK):
        along = tl.sum(x * basis[term], 0)
        x -= along * basis[term]
        tl.store(record + fields.ALONG + term, along)
    gain = tl.maximum(tl.max(tl.abs(x), 0), 1e-30) / HIDDEN_TOP
    tl.store(record + fields.GAIN, gain)
    tl.store(record + fields.SCALE, tl.load(scales + first + here))
    if RANK == 1:  # the forward pass
        target, peak = tl.load(targets + first + here), field(frame, PEAK, channel, depth)
        residue, column = target % (PARTS * part_tiles), target // (PARTS * part_tiles)
        tile = residue % PARTS * part_tiles + residue // PARTS
        tl.store(record + fields.TARGET, (tile * 256 + column).to(tl.float32, bitcast=True))
        worst = x * tl.where(peak <= LARGEST, peak, float("inf"))
        tl.store(record + fields.USUAL, tl.sqrt(tl.sum(x * x, 0)) * NOISE)
        tl.store(record + fields.WORST, tl.sqrt(tl.sum(worst * worst, 0)) * NOISE)

    x *= 1 / gain
    bits = x.to(tl.int32, bitcast=True)
    ulp = (bits & 0x7F800000).to(tl.float32, bitcast=True) / 8
    phase = bits + (channel * 40503 >> 13)  # else one copy would round every channel down, and shrink its logits
    x, phase = x - 1.4375 * ulp, (phase + first_part) << 20
    for part in range(parts):
        dither = ((phase + (part << 20)) & 0x700000 | 0x3F800000).to(tl.float32, bitcast=True)  # 1, 1.125 ... 1.875
        to = codes + (part * padded_rows + row_slot(here)).to(tl.int64) * pitch + channel
        tl.store(to, encode_e4m3(x + dither * ulp, NATIVE), inside)


def empty_head(p: Problem, frame: Tensor, tiles: int, width: int) -> Head:
    terms = frame.new_empty((rank_of(frame) + (p.bias is not None), tiles * width))
    return Head(empty_codes(frame, tiles * width, frame.shape[1]), terms, frame.new_empty((tiles, 2)))


def round_head(p: Problem, frame: Tensor, tokens: Tokens, head: Head) -> None:
    assert p.weight is not None
    depth, width = frame.shape[1], len(head.codes) // len(head.tiles)
    block = triton.next_power_of_2(depth)
    rows, warps = min(max(8192 // block, 1), 64), 8 if block <= 4096 else 16
    resident = 2 * backends.multiprocessors(frame.device.index) if frame.is_cuda else 1
    _round_head[(min(resident, tokens.tiles * width // rows),)](
        p.weight, *p.weight.stride(), p.vocab, depth, p.bias, 1 if p.bias is None else p.bias.stride(0), frame, *tokens,
        head.codes, head.codes.stride(0), head.terms, head.terms.stride(0), head.tiles, width, rank_of(frame), rows,
        block, native(frame), num_warps=warps,
    )  # fmt: skip


def round_hidden(
    p: Problem, packing: Packing, frame: Tensor, rows: range, parts: range, part_tiles: int, codes: Tensor,
    records: Tensor,
) -> None:  # fmt: skip
    """Writes a copy of the packed `rows` for each of the `parts`, and their records."""
    depth = frame.shape[1]
    block = triton.next_power_of_2(depth)
    _round_hidden[(len(rows),)](
        *addressing(p.x), depth, *packing, rows.start, frame, part_tiles, parts.start, len(parts), codes,
        codes.stride(0), round_up(len(rows), ROWS), records, rank_of(frame), block, native(frame),
        num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip


def blank_records(like: Tensor, rows: int) -> Tensor:
    """A row that stays blank has a gradient of 0."""
    return like.new_zeros((round_up(rows, ROWS), RECORD.value), dtype=torch.float32)
