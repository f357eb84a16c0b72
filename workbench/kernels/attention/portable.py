"""Prefill attention in portable Triton. A program takes some heads of one query as the rows of its tiles.

Where a whole q fits, a tile of keys is read once for both products. Elsewhere the scores go over D in steps.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels import backends, launch
from workbench.kernels.attention.problem import Problem, strides
from workbench.kernels.launch import INTERPRETED, LOG2E, Int, Ptr, Val, kernel


class Tile(NamedTuple):
    heads: int
    first_keys: int  # the first tile can be larger, since no sums take up registers yet
    keys: int
    depth: int  # the columns of one step of the scores
    width: int  # D, padded
    ahead: int  # on NVIDIA, a program has L2 fetch the q of the one this much later. Programs that stayed were slower
    warps: int


def tile_for(dtype: torch.dtype, heads: int, dim: int, shared_kib: int, wave: int, multiprocessors: int) -> Tile:
    """Never by the lengths: a query's bits must not change with the chunk that it is in."""
    width, rows = (max(triton.next_power_of_2(size), 16) for size in (dim, heads))
    if dtype == torch.float32:
        return Tile(16, 16, 16, 16, width, 0, max(width // wave, 4))
    if shared_kib <= 64:  # AMD. More of q at once would spill on gfx1151, and more keys on gfx942
        return Tile(min(rows, 32), 32, 1024 // wave, min(width, 32), width, 0, max(width // wave, 4))
    if shared_kib < 220:
        return Tile(min(rows, 32), 32, 32, width, width, 0, 8)
    if rows < 64 or width < 512:
        return Tile(min(rows, 64), 64, 64, width, width, 0, 8 if width * min(rows, 64) > 8192 else 4)
    return Tile(64, 128, 64, width, width, multiprocessors, 8)


@triton.jit
def _part(rows: Ptr, step: Int, wanted: Val, start: Val, DIM: tl.constexpr, WIDTH: tl.constexpr) -> Val:
    """Columns of the rows, with zeros for a row that is not wanted, whatever it holds."""
    columns = start + tl.arange(0, WIDTH)
    inside = wanted[:, None] if DIM % WIDTH == 0 else wanted[:, None] & (columns < DIM)[None, :]
    return tl.load(rows[:, None] + columns[None, :].to(tl.int64) * step, inside, 0)


@triton.jit
def _add_tile(
    state: tl.tuple, query: tl.tuple, rows: Ptr, step: Int, seen: Val, bias: Val, biased: Val, DIM: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[Val, Val, Val]:  # fmt: skip
    """One step of the online softmax, in log2. Unless `biased`, every key is seen and has no bias."""
    top, total, sums = state
    heads, q_step, every, first_part, scale = query
    keys = _part(rows, step, seen, 0, DIM, DEPTH)
    scores = tl.dot(first_part, keys.T, input_precision=PRECISION)
    for column in range(DEPTH, DIM, DEPTH):
        some = _part(heads, q_step, every, column, DIM, DEPTH)
        scores = tl.dot(some, _part(rows, step, seen, column, DIM, DEPTH).T, scores, PRECISION)
    # Where Triton sees one product feed another, it splits the first among its warps by rows alone, and with few rows
    # they repeat each other's work. A branch hides that from it, but rules out its pipelining, which gained less.
    if biased:
        scores = scores * scale + tl.where(seen, bias, -float("inf"))[None, :]
    else:
        scores *= scale
    new_top = tl.maximum(top, tl.max(scores, 1))
    earlier, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
    if DEPTH < DIM:
        keys = _part(rows, step, seen, 0, DIM, WIDTH)
    sums = tl.dot(weights.to(keys.dtype), keys, sums * earlier[:, None], PRECISION)
    return new_top, total * earlier + tl.sum(weights, 1), sums


@triton.jit
def _add_raw(
    state: tl.tuple, query: tl.tuple, own: Ptr, pitch: Int, step: Int, start: Val, count: Val, KEYS: tl.constexpr,
    DIM: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[Val, Val, Val]:  # fmt: skip
    """Raw keys count back from the query's own, so that its first tile has a score."""
    behind = start + tl.arange(0, KEYS)
    rows = own - behind.to(tl.int64) * pitch
    return _add_tile(state, query, rows, step, behind < count, 0.0, start + KEYS > count, DIM, DEPTH, WIDTH, PRECISION)


@kernel(
    "sinks", "sink_step", "indices", "index_pitch", "index_step", "mask", "mask_pitch", "mask_step", "history",
    "window", "ratio", "position", "compressed_rows", "listed",
)  # fmt: skip
def _attend(
    q: Ptr, token_pitch: Int, head_pitch: Int, q_step: Int, kv: Ptr, kv_pitch: Int, kv_step: Int, sinks: Ptr | None,
    sink_step: Int, compressed: Ptr | None, compressed_pitch: Int, compressed_step: Int, indices: Ptr | None,
    index_pitch: tl.int64, index_step: tl.int64, mask: Ptr | None, mask_pitch: tl.int64, mask_step: tl.int64, out: Ptr,
    heads: Int, history: Int, window: Int, ratio: Int, position: Int, compressed_rows: Int, listed: Int,
    scale: Val, PRECISION: tl.constexpr, DIM: tl.constexpr, LONG_WINDOW: tl.constexpr, HEADS: tl.constexpr,
    FIRST_KEYS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    head_blocks = tl.cdiv(heads, HEADS)
    token, head = tl.program_id(0) // head_blocks, tl.program_id(0) % head_blocks * HEADS + tl.arange(0, HEADS)
    wide, live, every = token.to(tl.int64), head < heads, tl.full([HEADS], True, tl.int1)
    its_rows = q + wide * token_pitch + tl.minimum(head, heads - 1).to(tl.int64) * head_pitch
    query = its_rows, q_step, every, _part(its_rows, q_step, every, 0, DIM, DEPTH), scale
    if AHEAD:
        later = tl.minimum(AHEAD // head_blocks, tl.num_programs(0) // head_blocks - 1 - token).to(tl.int64)
        lines = (its_rows + later * token_pitch)[:, None] + (tl.arange(0, WIDTH // 64) * 64 % DIM * q_step)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)
    zeros = tl.zeros([HEADS], tl.float32)
    state = zeros - float("inf"), zeros, tl.zeros([HEADS, WIDTH], tl.float32)

    own, raw = kv + (history + wide) * kv_pitch, tl.minimum(history + token + 1, window)
    state = _add_raw(state, query, own, kv_pitch, kv_step, 0, raw, FIRST_KEYS, DIM, DEPTH, WIDTH, PRECISION)
    if raw < 1:  # never: it hides that these sums feed a product, as in `_add_tile`
        state = state[0], state[1], -state[2]
    if LONG_WINDOW:
        for start in range(FIRST_KEYS, raw, KEYS):
            state = _add_raw(state, query, own, kv_pitch, kv_step, start, raw, KEYS, DIM, DEPTH, WIDTH, PRECISION)

    if compressed is not None:
        visible = tl.minimum((position + token + 1) // ratio, compressed_rows)
        for start in range(0, visible if indices is None else listed, KEYS):
            row, bias = start + tl.arange(0, KEYS), 0.0
            if indices is not None:
                row = tl.load(indices + wide * index_pitch + row * index_step, row < listed, -1)
            seen = (row >= 0) & (row < visible)
            biased = (start + KEYS > visible) | (listed > 0) | (mask is not None)
            if mask is not None:
                bias = tl.load(mask + wide * mask_pitch + row * mask_step, seen, 0).to(tl.float32) * LOG2E
                seen &= bias != -float("inf")
            rows = compressed + row.to(tl.int64) * compressed_pitch
            state = _add_tile(state, query, rows, compressed_step, seen, bias, biased, DIM, DEPTH, WIDTH, PRECISION)

    top, total, sums = state
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head * sink_step, live, 0).to(tl.float32) * LOG2E - top)
    columns = tl.arange(0, WIDTH)[None, :]
    to = out + (wide * heads + head[:, None]) * DIM + columns
    tl.store(to, sums * (1 / total)[:, None], live[:, None] & (columns < DIM))


def arguments(p: Problem, out: Tensor, tile: Tile) -> tuple[Any, ...]:
    return (
        p.q, *p.q.stride(), p.kv, *p.kv.stride(), p.sinks, *strides(p.sinks, 1), p.compressed, *strides(p.compressed),
        p.indices, *strides(p.indices), p.mask, *strides(p.mask), out, out.shape[1], p.history, p.window, p.ratio,
        p.position, p.compressed_rows, p.listed, p.scale * LOG2E.value, launch.dot_precision(out.dtype), out.shape[2],
        p.window > tile.first_keys, *tile[:6],
    )  # fmt: skip


@functools.cache
def _tile_on(device: torch.device, dtype: torch.dtype, heads: int, dim: int) -> Tile:
    if INTERPRETED:  # few and large steps, and two of them over D = 512
        tile = tile_for(torch.float16, heads, dim, 227, 32, 0)
        return tile._replace(depth=min(tile.width, 256))
    wave = triton.runtime.driver.active.get_current_target().warp_size
    return tile_for(dtype, heads, dim, launch.shared_kib(device), wave, backends.multiprocessors(device.index))


def attend(p: Problem, out: Tensor) -> None:
    tokens, heads, dim = out.shape
    tile = _tile_on(out.device, out.dtype, heads, dim)
    _attend[(tokens * -(-heads // tile.heads),)](*arguments(p, out, tile), num_warps=tile.warps, num_stages=1)
