"""The head of `linear_sample`: the GEMM of `linear_logp`, whose epilogue also does the sampler's first pass."""

from collections.abc import Iterator

import torch
import triton.language as tl
from torch import Tensor

from workbench.kernels.backends import in_whole_rows
from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp import workspace
from workbench.kernels.logp.rows import Packing, addressing, load_rows, padded, row_block, row_grid, store_rows
from workbench.kernels.logp.softmax import row_offset, scale_of
from workbench.kernels.logp.tiles import Backend, Job, padded_bias
from workbench.kernels.sampling.problem import SLAB_ROWS, Problem, Slab
from workbench.kernels.sampling.settings import setting, setting_arguments

SLAB_LOGITS = 1 << 24  # narrow rows need so many to fill the card


@kernel("inner", "outer_stride", "inner_stride", "temperatures", "stride", "first", "rows")
def _prepare(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr,
    temperatures: Ptr | None, stride: Int, temperature: Val, first: Int, rows: Int, depth: Int, out: Ptr, pitch: Int,
    count: Ptr, targets: Ptr, scales: Ptr,
) -> None:  # fmt: skip
    """Packs the hidden states, and fills in a `Packing` in which every row counts and none has a target."""
    row, column = row_block()
    live = row < rows
    at = first + tl.minimum(row, rows - 1)
    values = load_rows(hidden, row_offset(at, inner, outer_stride, inner_stride, ALIGN), column, step, live, depth)
    store_rows(out, row.to(tl.int64) * pitch, column, values, live, depth)
    if tl.program_id(1) == 0:
        tl.store(count, rows)
        tl.store(targets + row, -1, live)
        tl.store(scales + row, scale_of(setting(temperatures, stride, temperature, at))[0], live)


def slabs(backend: Backend, p: Problem, weight: Tensor) -> Iterator[Slab]:
    """Each reuses the memory of the one before."""
    depth, width, bias = p.x.shape[-1], backend.tile_columns(weight), padded_bias(p.bias)
    tiles, in_place = -(-p.vocab // width), p.x.ndim == 2 and depth % 16 == 0 and in_whole_rows(p.x)
    fitting = workspace.DEFAULT // (4 * tiles * width + depth * p.x.itemsize)
    whole_blocks = min(fitting, max(SLAB_ROWS, SLAB_LOGITS // p.vocab)) // workspace.ROWS * workspace.ROWS
    height = min(p.rows, whole_blocks or max(fitting, 1))
    hidden = p.x if in_place else padded(p.x, height, depth)
    logits = p.x.new_empty((height, tiles * width), dtype=torch.float32)
    partials = logits.new_empty((height, tiles, 4))
    count, targets = logits.new_empty(1, dtype=torch.int32), logits.new_empty(height, dtype=torch.int32)
    packing = Packing(count, targets, targets, logits.new_empty(height))  # the job reads no order
    for first in range(0, p.rows, height):
        if height < p.rows:
            rows = p.rows - first
            hidden = p.x[first : first + height] if in_place else hidden[:rows]
            logits, partials = logits[:rows], partials[:rows]
        _prepare[row_grid(hidden.shape[0], 1 if in_place else depth)](
            *addressing(p.x), *setting_arguments(p.settings.temperature), first, hidden.shape[0],
            0 if in_place else depth, hidden, hidden.stride(0), count, targets, packing.scale,
        )  # fmt: skip
        backend.run(Job(hidden, weight, bias, p.softcap, packing, 0, 0, p.vocab, partials, logits=logits))
        yield Slab(first, logits[:, : p.vocab], partials, width)
