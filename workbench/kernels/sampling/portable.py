"""The sampler in portable Triton. A program takes a row: whole if it is narrow, and else by way of wide.py.

One uniform number picks the token, in the order of the ids.
"""

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val, kernel, most_registers
from workbench.kernels.logp.rows import addressing
from workbench.kernels.logp.softmax import LARGEST, row_offset, scale_of
from workbench.kernels.sampling.keys import Filters, Row, key_of, logp_of, lowest_key, mass_of, token_of
from workbench.kernels.sampling.problem import SLAB_ROWS, Problem, Sample, Slab, always_greedy, kinds_of_row
from workbench.kernels.sampling.search import MANY
from workbench.kernels.sampling.settings import setting, setting_arguments
from workbench.kernels.sampling.shortlist import FEW, draw_among
from workbench.kernels.sampling.summaries import MOST_TILES, summarise
from workbench.kernels.sampling.wide import draw_by_tiles

NARROW = 8192  # tokens
# On an H100, 16 warps take up to a quarter off a few wide rows, and add 13 to 31% to many under top-k.
REGISTERS, BY_WARP, WARPS = 128, 512, 8
ADDRESSING = "inner", "outer_stride", "inner_stride", "first"
SETTINGS = "temperatures", "t_stride", "top_ks", "k_stride", "top_k", "top_ps", "p_stride", "min_ps", "m_stride"
DRAW = "seeds", "seed_stride", "seed", "offsets", "offset_stride", "offset"


@triton.jit
def _uniform(seed: Val, offset: Val, stream: Val) -> Val:
    """As in philox.py."""
    zero = tl.full((), 0, tl.uint32)
    a, b, _, _ = tl.philox(
        seed.to(tl.int64), offset.to(tl.uint32), (offset.to(tl.int64) >> 32).to(tl.uint32), stream.to(tl.uint32), zero
    )
    return (a.to(tl.int64) << 21 | (b >> 11).to(tl.int64)).to(tl.float64) * 2.0**-53


@kernel(*ADDRESSING, *SETTINGS, *DRAW, "row_first", "support_size")
def _draw(
    logits: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, vocab: Int,
    row_first: Int, first: Int, temperatures: Ptr | None, t_stride: Int, temperature: Val, top_ks: Ptr | None,
    k_stride: Int, top_k: Int, top_ps: Ptr | None, p_stride: Int, top_p: Val, min_ps: Ptr | None, m_stride: Int,
    min_p: Val, seeds: Ptr | None, seed_stride: Int, seed: tl.int64, offsets: Ptr | None, offset_stride: Int,
    offset: tl.int64, tokens: Ptr, logps: Ptr, full_logps: Ptr, kepts: Ptr, support: Ptr | None, support_size: Int,
    summaries: Ptr | None, scratch: Ptr | None, TILES: tl.constexpr, WIDTH: tl.constexpr, GREEDY: tl.constexpr,
    TOP_K: tl.constexpr, TOP_P: tl.constexpr, MIN_P: tl.constexpr,
) -> None:  # fmt: skip
    """Without summaries, the row is one tile."""
    here = tl.program_id(0)
    at = first + here
    logits += row_offset(row_first + here, inner, outer_stride, inner_stride, ALIGN)
    if summaries is None:
        ids = tl.arange(0, WIDTH)
        z = tl.load(logits + ids.to(tl.int64) * step, ids < vocab, float("-inf")).to(tl.float32)
        top = tl.max(tl.where(z == z, z, float("inf")), 0)
    else:
        tile = tl.arange(0, TILES)
        mine, exists = summaries + (here * tl.cdiv(vocab, WIDTH) + tile) * 4, tile < tl.cdiv(vocab, WIDTH)
        totals, finite = tl.load(mine + 1, exists, 0.0), tl.load(mine + 2, exists, 0.0)
        tops = tl.where(finite > 0, tl.load(mine, exists, 0.0), float("-inf"))
        top = tl.max(tl.where(totals >= 0, tops, float("inf")), 0)  # NaN and +inf both leave a total of NaN
    t, k = setting(temperatures, t_stride, temperature, at), setting(top_ks, k_stride, top_k, at).to(tl.int64)
    p, least = setting(top_ps, p_stride, top_p, at), setting(min_ps, m_stride, min_p, at)
    stream = tl.where(seed_stride == 0, at + 1, 0)
    chance = _uniform(setting(seeds, seed_stride, seed, at), setting(offsets, offset_stride, offset, at), stream)
    scale, good = scale_of(t)
    good &= (k >= 0) & (p >= 0) & (p <= 1) & (least >= 0) & (least <= 1) & (tl.abs(top) <= LARGEST)
    if TOP_K:
        k = tl.where((t == 0) | (p == 0), 1, tl.where(k < vocab, k, 0))
    else:
        k = tl.full((), GREEDY, tl.int64)
    row = Row(logits, step, vocab, top, scale)
    f = Filters(k, p if TOP_P else tl.full((), 1, tl.float32), least if MIN_P else tl.zeros_like(least))
    if support is not None:
        support += at.to(tl.int64) * support_size

    token, kept, logp, full_logp = -1, 0, float("nan"), float("nan")
    if good:
        if summaries is None:
            whole, low = tl.sum(mass_of(z, row), 0), lowest_key(row, tl.zeros_like(top))
            drawn, mass, kept = draw_among(row, key_of(z, ids), low, f, whole, chance, support, support_size)
        else:
            drawn, mass, kept, whole = draw_by_tiles(
                row, tops, totals, finite, f, chance, scratch + here * (2 * TILES + MANY), support, support_size, WIDTH
            )
        token, logp, full_logp = token_of(drawn), logp_of(drawn, row, mass), logp_of(drawn, row, whole)
    tl.store(tokens + at, token)
    tl.store(logps + at, logp)
    tl.store(full_logps + at, full_logp)
    tl.store(kepts + at, kept)
    if support is not None:
        for start in range(kept, support_size, FEW):
            place = start + tl.arange(0, FEW)
            tl.store(support + place, -1, place < support_size)


def _filters(p: Problem) -> tuple[bool, ...]:
    """Whether every row is greedy, and whether any has top-k, top-p or min-p. A greedy one has a top-k of 1."""
    greedy, top_k, top_p, min_p, _ = kinds_of_row(p.settings, p.vocab)
    always = always_greedy(p.settings)
    return always, top_k or (greedy and not always), top_p, min_p


def _launch(p: Problem, out: Sample, logits: Tensor, row_first: int, first: int, rows: int, *route: object) -> None:
    """`row_first` is the place in `logits` of the problem's row `first`. `route` ends in the warps."""
    settings = [argument for each in p.settings for argument in setting_arguments(each)]
    _draw[(rows,)](
        *addressing(logits), p.vocab, row_first, first, *settings, *out, p.support, *route[:-1],
        *_filters(p), num_warps=route[-1], enable_fp_fusion=False, **most_registers(REGISTERS),
    )  # fmt: skip


def _narrow(p: Problem, out: Sample, logits: Tensor, first: int, rows: int) -> None:
    width = max(1 << (p.vocab - 1).bit_length(), 512)
    _launch(p, out, logits, 0, first, rows, None, None, 1, width, width // BY_WARP)


def _wide(p: Problem, out: Sample, slab: Slab, row_first: int) -> None:
    rows, tiles = len(slab.summaries), max(1 << (slab.summaries.shape[1] - 1).bit_length(), FEW.value)
    scratch = out.token.new_empty(rows * (2 * tiles + MANY.value))
    _launch(p, out, slab.logits, row_first, slab.first, rows, slab.summaries, scratch, tiles, slab.width, WARPS)


def from_summaries(p: Problem, slab: Slab, out: Sample) -> None:
    if p.vocab <= NARROW:
        _narrow(p, out, slab.logits, slab.first, len(slab.logits))
    elif slab.summaries.shape[1] > MOST_TILES:  # more than a program can hold
        _wide(p, out, summarise(p, slab.logits, 0, slab.first, len(slab.logits)), 0)
    else:
        _wide(p, out, slab, 0)


def from_logits(p: Problem, out: Sample) -> None:
    if p.vocab <= NARROW:
        return _narrow(p, out, p.x, 0, p.rows)
    for first in range(0, p.rows, SLAB_ROWS):
        _wide(p, out, summarise(p, p.x, first, first, min(SLAB_ROWS, p.rows - first)), first)
