"""The portable sampler's first pass, which sums up each tile of logits. The read bounds it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp.rows import addressing
from workbench.kernels.logp.softmax import LARGEST, exponential, row_offset, scale_of, tree_sum
from workbench.kernels.sampling.keys import Row, load_tiles
from workbench.kernels.sampling.problem import Problem, Slab
from workbench.kernels.sampling.search import WALK
from workbench.kernels.sampling.settings import setting, setting_arguments

MOST_TILES = 2048  # a larger vocabulary gets wider tiles


@kernel("inner", "outer_stride", "inner_stride", "row_first", "first", "temperatures", "t_stride")
def _summarise(
    logits: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, vocab: Int,
    row_first: Int, first: Int, temperatures: Ptr | None, t_stride: Int, temperature: Val, summaries: Ptr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    AT_ONCE: tl.constexpr = max(WALK // WIDTH, 1)
    here, tile = tl.program_id(1), tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)
    tiles = tl.cdiv(vocab, WIDTH)
    logits += row_offset(row_first + here, inner, outer_stride, inner_stride, ALIGN)
    z, _ = load_tiles(Row(logits, step, vocab, 0.0, 0.0), tile, tile < tiles, WIDTH)
    scale, _valid = scale_of(setting(temperatures, t_stride, temperature, first + here))
    top = tl.maximum(tl.max(z, 1), -LARGEST)
    mine = summaries + (here * tiles + tile) * 4
    tl.store(mine, top, tile < tiles)
    tl.store(mine + 1, tree_sum(exponential(z, top[:, None], scale)[0]), tile < tiles)
    tl.store(mine + 2, tl.sum((z > float("-inf")).to(tl.float32), 1), tile < tiles)


def summarise(p: Problem, logits: Tensor, row_first: int, first: int, rows: int) -> Slab:
    """Of the problem's rows from `first` on, which lie in `logits` from `row_first` on."""
    width = max(triton.next_power_of_2(-(-p.vocab // MOST_TILES)), 128)
    tiles = -(-p.vocab // width)
    summaries = logits.new_empty((rows, tiles, 4), dtype=torch.float32)
    _summarise[(-(-tiles // max(WALK.value // width, 1)), rows)](
        *addressing(logits), p.vocab, row_first, first, *setting_arguments(p.settings.temperature), summaries, width,
        enable_fp_fusion=False,
    )  # fmt: skip
    return Slab(first, logits, summaries, width)
