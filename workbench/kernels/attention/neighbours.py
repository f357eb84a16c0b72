"""Prefill attention in Triton for few heads: a program's rows are the heads of several queries, which share their keys.

Tiles of keys start at fixed positions, and one that a query does not see leaves its sums as they are. Its bits are
therefore the same beside any neighbours. A neighbour's key that is not finite would spoil it all the same, since a
weight of 0 does not undo a NaN: the program then takes its queries again, one at a time.

What lost on an H100: pipelined loops; 128 rows.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels import launch
from workbench.kernels.attention.problem import Problem, strides
from workbench.kernels.attention.steps import add_tile, empty_state, part, query_arguments, query_rows, store_result
from workbench.kernels.attention.tiles import Tile, tile_on
from workbench.kernels.launch import INTERPRETED, LOG2E, Int, Ptr, Val, kernel


@triton.jit
def _add_run(
    state: tl.tuple, query: tl.tuple, matrix: Ptr, PITCH: tl.constexpr, step: Int, origin: Val, begins: Val, ends: Val,
    KEYS: tl.constexpr, DIM: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[Val, Val, Val]:  # fmt: skip
    """Each row sees the keys from its begin to its end. `origin` is the position of the matrix's first."""
    begin, end, all_from, all_to = tl.min(begins, 0), tl.max(ends, 0), tl.max(begins, 0), tl.min(ends, 0)
    for start in range(begin - (origin + begin) % KEYS, end, KEYS):
        key = start + tl.arange(0, KEYS)
        rows = matrix + tl.cast(start, tl.int64) * PITCH + tl.arange(0, KEYS).to(tl.int64) * PITCH
        seen, edge = (key >= begin) & (key < end), (start < all_from) | (start + KEYS > all_to)
        keys, span = part(rows, step, seen, 0, DIM, DEPTH), (begins - start, ends - begins)
        state = add_tile(state, query, keys, rows, step, seen, 0.0, span, edge, DIM, DEPTH, WIDTH, PRECISION)
    return state


@kernel(
    "token_pitch", "head_pitch", "sinks", "sink_step", "tokens", "history", "window", "ratio", "position",
    "compressed_rows",
)  # fmt: skip
def _attend_together(
    q: Ptr, token_pitch: tl.int64, head_pitch: tl.int64, ALIGN: tl.constexpr, q_step: Int, kv: Ptr,
    KV_PITCH: tl.constexpr, kv_step: Int, sinks: Ptr | None, sink_step: Int, compressed: Ptr | None,
    COMPRESSED_PITCH: tl.constexpr, compressed_step: Int, out: Ptr, tokens: Int, history: Int, window: Int, ratio: Int,
    position: Int, compressed_rows: Int, scale: Val, PRECISION: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * ROWS  # the last queries have the most keys
    first, place = (first_row // HEADS).to(tl.int32), (first_row % HEADS).to(tl.int32) + tl.arange(0, ROWS)
    own, head = first + place // HEADS, place % HEADS
    end = tl.minimum(first + ((first_row % HEADS).to(tl.int32) + ROWS - 1) // HEADS + 1, tokens)
    last = end - 1
    while first < end:
        token = tl.minimum(tl.maximum(own, first), last)
        its_rows = query_rows(q, token_pitch, head_pitch, ALIGN, token, head)
        query, ends = (its_rows, q_step, part(its_rows, q_step, None, 0, DIM, DEPTH), scale), history + token + 1
        state = _add_run(
            empty_state(ROWS, WIDTH), query, kv, KV_PITCH, kv_step, position - history, tl.maximum(ends - window, 0),
            ends, KEYS, DIM, DEPTH, WIDTH, PRECISION,
        )  # fmt: skip
        if compressed is not None:
            ends = tl.minimum((position + token + 1) // ratio, compressed_rows)
            state = _add_run(
                state, query, compressed, COMPRESSED_PITCH, compressed_step, 0, tl.zeros_like(ends), ends, KEYS, DIM,
                DEPTH, WIDTH, PRECISION,
            )  # fmt: skip
        sink = None if sinks is None else tl.load(sinks + head * sink_step).to(tl.float32) * LOG2E
        store_result(state, sink, out, first_row + tl.arange(0, ROWS), own == token, DIM)
        summed = tl.sum(state[2])
        first = tl.where((summed == summed) | (first == last), last + 1, first)
        last = first


@functools.cache
def _tile(device: torch.device, dtype: torch.dtype, dim: int) -> Tile:
    """That for 64 heads of one query, but with rows for four warps where they have the registers."""
    tile = tile_on(device, dtype, 64, dim)
    if tile.width <= (128 if dtype == torch.float32 else 256) and (INTERPRETED or launch.shared_kib(device) > 160):
        return Tile(4, 64, 0, 32 if dtype == torch.float32 or dim % 2 else 64, tile.width, tile.width)
    return tile


def attend(p: Problem, out: Tensor) -> None:
    tokens, heads, dim = out.shape
    tile = _tile(out.device, out.dtype, dim)
    _attend_together[(-(-tokens * heads // tile.heads),)](
        *query_arguments(p.q), p.kv, *p.kv.stride(), p.sinks, *strides(p.sinks, 1), p.compressed,
        *strides(p.compressed), out, tokens, p.history, p.window, p.ratio, p.position, p.compressed_rows,
        p.scale * LOG2E.value, launch.dot_precision(out.dtype), heads, dim, tile.heads, tile.keys, tile.depth,
        tile.width, num_warps=tile.warps, num_stages=1, enable_fp_fusion=False,
    )  # fmt: skip
