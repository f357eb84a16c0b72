"""Prefill attention in portable Triton. A program takes some heads of one query as the rows of its tiles.

Where a whole q fits, a tile of keys is read once for both products. Elsewhere the scores go over D in steps.

What lost on an H100: persistent programs; pipelined loops; loading a tile during the softmax of the one before;
skipping the rescale where no maximum moved; q or the result by descriptor.
"""

import functools
from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from workbench.kernels import backends, launch
from workbench.kernels.attention.problem import LONGEST, Problem, strides
from workbench.kernels.launch import INTERPRETED, LOG2E, Int, Ptr, Val, kernel

Descriptor: TypeAlias = tl.tensor  # for the reader


class Tile(NamedTuple):
    warps: int
    heads: int
    first_keys: int  # the first tile can be larger, since no sums take up registers yet
    keys: int
    depth: int  # the columns of one step of the scores
    width: int  # D, padded
    graded: int = 0  # 1 if a run of compressed rows also takes tiles of half as many keys, and by descriptor of twice
    ahead: int = 0  # a program has L2 fetch the inputs of one this much later
    described: bool = False  # whether the card copies a whole tile by descriptor, past the registers


def tile_for(dtype: torch.dtype, heads: int, dim: int, shared_kib: int, wave: int, multiprocessors: int) -> Tile:
    """Never by the lengths: a query's bits must not change with the chunk that it is in."""
    width, rows = (max(triton.next_power_of_2(size), 16) for size in (dim, heads))
    if shared_kib <= 64:  # AMD. More of q at once would spill on gfx1151, and more keys on gfx942
        if dtype == torch.float32:
            return Tile(max(width // wave, 4), 16, 16, 16, 16, width)
        return Tile(max(width // wave, 4), min(rows, 32), 32, 1024 // wave, min(width, 32), width)
    if dtype == torch.float32:
        return Tile(4, 16, 32, 32, min(width, 64), width)
    if shared_kib < 220:
        return Tile(8, min(rows, 32), 32, 32, width, width)
    if rows < 64 or width < 512:
        rows = min(rows, 64)
        return Tile(8 if width * rows > 8192 else 4, rows, 64, 64, width, width, described=width >= 256)
    return Tile(8, 64, 128, 64, width, width, 1, multiprocessors, True)


@triton.jit
def _part(rows: Ptr, step: Int, seen: Val | None, start: Val, DIM: tl.constexpr, WIDTH: tl.constexpr) -> Val:
    """Columns of q, or of keys. A key that is not `seen` gives zeros, whatever its row holds."""
    columns = start + tl.arange(0, WIDTH)[None, :]
    values, inside = rows[:, None] + columns.to(tl.int64) * step, (columns < DIM) | (DIM % WIDTH == 0)
    if seen is None:  # a whole row is read once, so it need not stay in the nearer caches
        part = tl.load(values, inside, 0, eviction_policy="evict_first" if WIDTH >= DIM else "")
    else:
        part = tl.load(values, inside & seen[:, None], 0, cache_modifier=".cg" if WIDTH >= DIM else "")
    return part


@triton.jit
def _prefetch(lines: Ptr) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def _add_tile(
    state: tl.tuple, query: tl.tuple, keys: Val, rows: Ptr, step: Int, seen: Val, bias: Val, biased: Val,
    DIM: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[Val, Val, Val]:  # fmt: skip
    """One step of the online softmax, in log2. `keys` are the first columns of `rows`.

    Unless `biased`, every key is seen and has no bias.
    """
    top, total, sums = state
    heads, q_step, first_part, scale = query
    scores = tl.dot(first_part, keys.T, input_precision=PRECISION)
    for column in range(DEPTH, DIM, DEPTH):
        some = _part(heads, q_step, None, column, DIM, DEPTH)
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
    # A head's total stays in 16 parts, which follow the layout of the scores: no tile then needs a sum across warps.
    parts = tl.sum(tl.reshape(weights, [weights.shape[0], 2, weights.shape[1] // 16, 8]), 2)
    return new_top, total * earlier[:, None, None] + parts, sums


@triton.jit
def _add_run(
    state: tl.tuple, query: tl.tuple, run: tl.tuple, end: Val, descriptor: Descriptor | None, PITCH: tl.constexpr,
    KEYS: tl.constexpr, DIM: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[Val, Val, Val]:  # fmt: skip
    """The rows of a run that come just before `end`. With a constant pitch, their addresses take no registers."""
    matrix, step, first = run
    start = end - KEYS
    rows = matrix + tl.cast(start, tl.int64) * PITCH + tl.arange(0, KEYS).to(tl.int64) * PITCH
    seen = start + tl.arange(0, KEYS) >= first
    keys = _part(rows, step, seen, 0, DIM, DEPTH) if descriptor is None else descriptor.load([start, 0])
    return _add_tile(state, query, keys, rows, step, seen, 0.0, start < first, DIM, DEPTH, WIDTH, PRECISION)


@kernel(
    "sinks", "sink_step", "indices", "index_pitch", "index_step", "mask", "mask_pitch", "mask_step", "history",
    "window", "ratio", "position", "compressed_rows", "listed",
)  # fmt: skip
def _attend(
    q: Ptr, token_pitch: Int, head_pitch: Int, q_step: Int, kv: Ptr, KV_PITCH: tl.constexpr, kv_step: Int,
    sinks: Ptr | None, sink_step: Int, compressed: Ptr | None, COMPRESSED_PITCH: tl.constexpr, compressed_step: Int,
    indices: Ptr | None, index_pitch: tl.int64, index_step: tl.int64, mask: Ptr | None, mask_pitch: tl.int64,
    mask_step: tl.int64, out: Ptr, heads: Int, history: Int, window: Int, ratio: Int, position: Int,
    compressed_rows: Int, listed: Int, scale: Val, PRECISION: tl.constexpr, DIM: tl.constexpr,
    LONG_WINDOW: tl.constexpr, HEADS: tl.constexpr, FIRST_KEYS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr,
    WIDTH: tl.constexpr, GRADED: tl.constexpr, AHEAD: tl.constexpr, first_raw: Descriptor | None,
    more_raw: Descriptor | None, double: Descriptor | None, single: Descriptor | None, half: Descriptor | None,
) -> None:  # fmt: skip
    head_blocks = tl.cdiv(heads, HEADS)
    token, head = tl.program_id(0) // head_blocks, tl.program_id(0) % head_blocks * HEADS + tl.arange(0, HEADS)
    wide, live = token.to(tl.int64), head < heads
    its_rows = q + wide * token_pitch + tl.minimum(head, heads - 1).to(tl.int64) * head_pitch
    query = its_rows, q_step, _part(its_rows, q_step, None, 0, DIM, DEPTH), scale
    if AHEAD:
        later = tl.minimum(AHEAD // head_blocks, tl.num_programs(0) // head_blocks - 1 - token).to(tl.int64)
        lines = tl.arange(0, WIDTH // 64).to(tl.int64) * 64 % DIM
        _prefetch((its_rows + later * token_pitch)[:, None] + (lines * q_step)[None, :])
        _prefetch(kv + (history + wide + later) * KV_PITCH + lines * kv_step)
        if indices is not None:
            _prefetch(
                indices + (wide + later) * index_pitch + tl.minimum(tl.arange(0, 32) * 32, listed - 1) * index_step
            )
    if sinks is not None:
        sink = tl.load(sinks + head * sink_step, live, 0).to(tl.float32) * LOG2E
    top = tl.full([HEADS], -float("inf"), tl.float32)
    state = top, tl.zeros([HEADS, 2, 8], tl.float32), tl.zeros([HEADS, WIDTH], tl.float32)

    # Raw keys count back from the query's own, so that its first tile has a score.
    own_end = history + token + 1
    first, always = tl.maximum(own_end - window, 0), window > 0  # which Triton cannot know: see `_add_tile`
    run = kv, kv_step, first
    state = _add_run(state, query, run, own_end, first_raw, KV_PITCH, FIRST_KEYS, DIM, DEPTH, WIDTH, PRECISION)
    if not always:  # these sums feed a product too
        state = state[0], state[1], -state[2]
    if LONG_WINDOW:
        for end in tl.range(own_end - FIRST_KEYS, first, -KEYS, disable_licm=True):
            state = _add_run(state, query, run, end, more_raw, KV_PITCH, KEYS, DIM, DEPTH, WIDTH, PRECISION)

    visible = tl.minimum((position + token + 1) // ratio, compressed_rows)
    if indices is not None or mask is not None:
        for start in range(0, visible if indices is None else listed, KEYS):
            row, bias = start + tl.arange(0, KEYS), 0.0
            if indices is not None:
                row = tl.load(indices + wide * index_pitch + row * index_step, row < listed, -1)
            seen = (row >= 0) & (row < visible)
            if mask is not None:
                bias = tl.load(mask + wide * mask_pitch + row * mask_step, seen, 0).to(tl.float32) * LOG2E
                seen &= bias != -float("inf")
            rows = compressed + row.to(tl.int64) * COMPRESSED_PITCH
            keys = _part(rows, compressed_step, seen, 0, DIM, DEPTH)
            state = _add_tile(
                state, query, keys, rows, compressed_step, seen, bias, always, DIM, DEPTH, WIDTH, PRECISION
            )
    elif compressed is not None:
        rest = compressed, compressed_step, 0
        for nth in tl.static_range(1 if double is None else 0, 2 + GRADED):  # tiles of 2 KEYS >> nth
            smaller = (2 * KEYS >> nth) - (KEYS >> GRADED)  # the rows that the smaller ones hold together
            for end in tl.range(visible, smaller, -(2 * KEYS >> nth), disable_licm=True):
                state = _add_run(
                    state, query, rest, end, (double, single, half)[nth], COMPRESSED_PITCH, 2 * KEYS >> nth, DIM, DEPTH,
                    WIDTH, PRECISION,
                )  # fmt: skip
            visible -= tl.cdiv(tl.maximum(visible - smaller, 0), 2 * KEYS >> nth) * (2 * KEYS >> nth)

    top, parts, sums = state
    total = tl.sum(tl.sum(parts, 2), 1)
    if sinks is not None:
        total += tl.exp2(sink - top)
    columns = tl.arange(0, WIDTH)[None, :]
    to = out + (wide * heads + head[:, None]) * DIM + columns
    tl.store(to, sums * (1 / total)[:, None], live[:, None] & (columns < DIM), eviction_policy="evict_first")


def _precision(dtype: torch.dtype) -> str:
    """Six products in bf16 keep fp32's digits, and are several times faster than NVIDIA's plain units."""
    precision = launch.dot_precision(dtype)
    if dtype != torch.float32 or precision != "ieee" or INTERPRETED:
        return precision
    return "bf16x6" if triton.runtime.driver.active.get_current_target().backend == "cuda" else precision


@functools.cache
def _tile_on(device: torch.device, dtype: torch.dtype, heads: int, dim: int) -> Tile:
    if INTERPRETED:  # few and large steps, and with few heads two of them over D = 512
        tile = tile_for(torch.float16, heads, dim, 227, 32, 0)
        return tile if tile.graded else tile._replace(depth=min(tile.width, 256), described=tile.width <= 256)
    wave = triton.runtime.driver.active.get_current_target().warp_size
    return tile_for(dtype, heads, dim, launch.shared_kib(device), wave, backends.multiprocessors(device.index))


def _descriptors(matrix: Tensor | None, tile: Tile, *heights: int) -> list[TensorDescriptor | None]:
    """One for each height but 0, where the card and the layout allow it. They give zeros outside the matrix."""
    if matrix is not None and tile.described:
        pitch, step = matrix.stride()
        if step == 1 and pitch >= matrix.shape[1] and (matrix.data_ptr() | pitch * matrix.itemsize) % 16 == 0:
            return [TensorDescriptor.from_tensor(matrix, [rows, tile.width]) if rows else None for rows in heights]
    return [None] * len(heights)


def attend(p: Problem, out: Tensor) -> None:
    tokens, heads, dim = out.shape
    tile = _tile_on(out.device, out.dtype, heads, dim)
    beyond = p.window - tile.first_keys
    # A descriptor would read the rows of a tile that lie before the window, and a weight of 0 does not undo a NaN.
    whole_tiles = p.window == LONGEST or (beyond >= 0 and beyond % tile.keys == 0)
    raw = _descriptors(p.kv if whole_tiles else None, tile, tile.first_keys, tile.keys * (beyond > 0))
    run = p.compressed if p.indices is None and p.mask is None else None
    compressed = _descriptors(run, tile, 2 * tile.keys * tile.graded, tile.keys, tile.keys // 2 * tile.graded)
    _attend[(tokens * -(-heads // tile.heads),)](
        p.q, *p.q.stride(), p.kv, *p.kv.stride(), p.sinks, *strides(p.sinks, 1), p.compressed, *strides(p.compressed),
        p.indices, *strides(p.indices), p.mask, *strides(p.mask), out, heads, p.history, p.window, p.ratio, p.position,
        p.compressed_rows, p.listed, p.scale * LOG2E.value, _precision(out.dtype), dim, beyond > 0, *tile[1:-1],
        *raw, *compressed, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
