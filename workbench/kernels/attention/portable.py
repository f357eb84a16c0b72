"""Prefill attention in portable Triton. A program takes some heads of one query as the rows of its tiles.

Where a whole q fits, a tile of keys is read once for both products. Elsewhere the scores go over D in steps.

What lost on an H100: persistent programs; pipelined loops; loading a tile during the softmax of the one before;
skipping the rescale where no maximum moved; q or the result by descriptor.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from workbench.kernels import backends, launch
from workbench.kernels.attention.problem import LONGEST, Problem, strides
from workbench.kernels.attention.steps import add_tile, empty_state, part, query_arguments, query_rows, store_result
from workbench.kernels.attention.tiles import Tile, tile_on
from workbench.kernels.launch import LOG2E, Int, Ptr, Val, kernel

Descriptor: TypeAlias = tl.tensor  # for the reader


@triton.jit
def _prefetch(lines: Ptr) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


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
    keys = part(rows, step, seen, 0, DIM, DEPTH) if descriptor is None else descriptor.load([start, 0])
    return add_tile(state, query, keys, rows, step, seen, 0.0, None, start < first, DIM, DEPTH, WIDTH, PRECISION)


@kernel(
    "token_pitch", "head_pitch", "sinks", "sink_step", "indices", "index_pitch", "index_step", "mask", "mask_pitch",
    "mask_step", "history", "window", "ratio", "position", "compressed_rows", "listed",
)  # fmt: skip
def _attend(
    q: Ptr, token_pitch: tl.int64, head_pitch: tl.int64, ALIGN: tl.constexpr, q_step: Int, kv: Ptr,
    KV_PITCH: tl.constexpr, kv_step: Int, sinks: Ptr | None, sink_step: Int, compressed: Ptr | None,
    COMPRESSED_PITCH: tl.constexpr, compressed_step: Int, indices: Ptr | None, index_pitch: tl.int64,
    index_step: tl.int64, mask: Ptr | None, mask_pitch: tl.int64, mask_step: tl.int64, out: Ptr, heads: Int,
    history: Int, window: Int, ratio: Int, position: Int, compressed_rows: Int, listed: Int, scale: Val,
    PRECISION: tl.constexpr, DIM: tl.constexpr, LONG_WINDOW: tl.constexpr, HEADS: tl.constexpr,
    FIRST_KEYS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, GRADED: tl.constexpr,
    AHEAD: tl.constexpr, first_raw: Descriptor | None, more_raw: Descriptor | None, double: Descriptor | None,
    single: Descriptor | None, half: Descriptor | None,
) -> None:  # fmt: skip
    head_blocks = tl.cdiv(heads, HEADS)
    token, head = tl.program_id(0) // head_blocks, tl.program_id(0) % head_blocks * HEADS + tl.arange(0, HEADS)
    wide, live = token.to(tl.int64), head < heads
    its_rows = query_rows(q, token_pitch, head_pitch, ALIGN, token, tl.minimum(head, heads - 1))
    query = its_rows, q_step, part(its_rows, q_step, None, 0, DIM, DEPTH), scale
    if AHEAD:
        later = tl.minimum(AHEAD // head_blocks, tl.num_programs(0) // head_blocks - 1 - token).to(tl.int64)
        lines = tl.arange(0, WIDTH // 64).to(tl.int64) * 64 % DIM
        _prefetch((its_rows + later * token_pitch)[:, None] + (lines * q_step)[None, :])
        _prefetch(kv + (history + wide + later) * KV_PITCH + lines * kv_step)
        if indices is not None:
            _prefetch(
                indices + (wide + later) * index_pitch + tl.minimum(tl.arange(0, 32) * 32, listed - 1) * index_step
            )
    sink = None if sinks is None else tl.load(sinks + head * sink_step, live, 0).to(tl.float32) * LOG2E
    state = empty_state(HEADS, WIDTH)

    # Raw keys count back from the query's own, so that its first tile has a score.
    own_end = history + token + 1
    first, always = tl.maximum(own_end - window, 0), window > 0  # which Triton cannot know: see `add_tile`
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
            keys = part(rows, compressed_step, seen, 0, DIM, DEPTH)
            state = add_tile(
                state, query, keys, rows, compressed_step, seen, bias, None, always, DIM, DEPTH, WIDTH, PRECISION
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
    store_result(state, sink, out, wide * heads + head, live, DIM)


def _descriptors(matrix: Tensor | None, tile: Tile, *heights: int) -> list[TensorDescriptor | None]:
    """One for each height but 0, where the card and the layout allow it. They give zeros outside the matrix."""
    if matrix is not None and tile.described and backends.in_whole_rows(matrix):
        return [TensorDescriptor.from_tensor(matrix, [rows, tile.width]) if rows else None for rows in heights]
    return [None] * len(heights)


def attend(p: Problem, out: Tensor) -> None:
    tokens, heads, dim = out.shape
    tile = tile_on(out.device, out.dtype, heads, dim)
    beyond = p.window - tile.first_keys
    # A descriptor would read the rows of a tile that lie before the window, and a weight of 0 does not undo a NaN.
    whole_tiles = p.window == LONGEST or (beyond >= 0 and beyond % tile.keys == 0)
    raw = _descriptors(p.kv if whole_tiles else None, tile, tile.first_keys, tile.keys * (beyond > 0))
    run = p.compressed if p.indices is None and p.mask is None else None
    compressed = _descriptors(run, tile, 2 * tile.keys * tile.graded, tile.keys, tile.keys // 2 * tile.graded)
    _attend[(tokens * -(-heads // tile.heads),)](
        *query_arguments(p.q), p.kv, *p.kv.stride(), p.sinks, *strides(p.sinks, 1), p.compressed,
        *strides(p.compressed), p.indices, *strides(p.indices), p.mask, *strides(p.mask), out, heads, p.history,
        p.window, p.ratio, p.position, p.compressed_rows, p.listed, p.scale * LOG2E.value,
        launch.dot_precision(out.dtype), dim, beyond > 0, *tile[1:-1], *raw, *compressed, num_warps=tile.warps,
        num_stages=1,
    )  # fmt: skip
