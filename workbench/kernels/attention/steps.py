"""What the Triton kernels of attention share: loading rows, one step of the online softmax, and the result."""

import math

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val


def query_arguments(q: Tensor) -> tuple[object, ...]:
    """Those of `query_rows`, and the step. D is in the alignment, so that a pitch of tokens x D cannot change it."""
    token_pitch, head_pitch, step = q.stride()
    return q, token_pitch, head_pitch, math.gcd(token_pitch, head_pitch, q.shape[2], 8), step


@triton.jit
def query_rows(q: Ptr, token_pitch: Int, head_pitch: Int, ALIGN: tl.constexpr, token: Val, head: Val) -> Ptr:
    return q + tl.multiple_of(token.to(tl.int64) * token_pitch + head.to(tl.int64) * head_pitch, ALIGN)


@triton.jit
def part(rows: Ptr, step: Int, seen: Val | None, start: Val, DIM: tl.constexpr, WIDTH: tl.constexpr) -> Val:
    """Columns of q, or of keys. A key that is not `seen` gives zeros, whatever its row holds."""
    columns = start + tl.arange(0, WIDTH)[None, :]
    values, inside = rows[:, None] + columns.to(tl.int64) * step, (columns < DIM) | (DIM % WIDTH == 0)
    if seen is None:  # a whole row is read once, so it need not stay in the nearer caches
        loaded = tl.load(values, inside, 0, eviction_policy="evict_first" if WIDTH >= DIM else "")
    else:
        loaded = tl.load(values, inside & seen[:, None], 0, cache_modifier=".cg" if WIDTH >= DIM else "")
    return loaded


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[Val, Val, Val]:
    """Each row's top score, its total weight, and its weighted sum of keys."""
    top = tl.full([ROWS], -3.4028234663852886e38, tl.float32)
    return top, tl.zeros([ROWS, 2, 8], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def add_tile(
    state: tl.tuple, query: tl.tuple, keys: Val, rows: Ptr, step: Int, seen: Val, bias: Val, span: tl.tuple | None,
    biased: Val, DIM: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[Val, Val, Val]:  # fmt: skip
    """One step of the online softmax, in log2. `keys` are the first columns of `rows`.

    Unless `biased`, every key is seen and has no bias. A `span` is each row's own first key, and how many it sees.
    """
    top, total, sums = state
    heads, q_step, first_part, scale = query
    scores = tl.dot(first_part, keys.T, input_precision=PRECISION)
    for column in range(DEPTH, DIM, DEPTH):
        some = part(heads, q_step, None, column, DIM, DEPTH)
        scores = tl.dot(some, part(rows, step, seen, column, DIM, DEPTH).T, scores, PRECISION)
    # Where Triton sees one product feed another, it splits the first among its warps by rows alone, and with few rows
    # they repeat each other's work. A branch hides that from it, but rules out its pipelining, which gained less.
    if not biased:
        scores *= scale
    elif span is None:
        scores = scores * scale + tl.where(seen, bias, -float("inf"))[None, :]
    else:
        place = (tl.arange(0, keys.shape[0])[None, :] - span[0][:, None]).to(tl.uint32)
        scores = tl.where(place < span[1].to(tl.uint32)[:, None], scores * scale, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    earlier, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
    if DEPTH < DIM:
        keys = part(rows, step, seen, 0, DIM, WIDTH)
    sums = tl.dot(weights.to(keys.dtype), keys, sums * earlier[:, None], PRECISION)
    # A row's total stays in 16 parts, which follow the layout of the scores: no tile then needs a sum across warps.
    parts = tl.sum(tl.reshape(weights, [weights.shape[0], 2, weights.shape[1] // 16, 8]), 2)
    return new_top, total * earlier[:, None, None] + parts, sums


@triton.jit
def store_result(state: tl.tuple, sink: Val | None, out: Ptr, row: Val, live: Val, DIM: tl.constexpr) -> None:
    top, parts, sums = state
    total = tl.sum(tl.sum(parts, 2), 1)
    if sink is not None:
        total += tl.exp2(sink - top)
    columns = tl.arange(0, sums.shape[1])[None, :]
    to = out + row[:, None] * DIM + columns
    tl.store(to, sums * (1 / total)[:, None], live[:, None] & (columns < DIM), eviction_policy="evict_first")
