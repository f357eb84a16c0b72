"""The head of `linear_sample`: the GEMM of `linear_logp`, whose epilogue also does the sampler's first pass."""

from collections.abc import Iterator

import torch
import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val, kernel
from workbench.kernels.logp import workspace
from workbench.kernels.logp.rows import Packing, addressing, load_rows, padded, row_block, row_grid, store_rows
from workbench.kernels.logp.softmax import row_offset, scale_of
from workbench.kernels.logp.tiles import Backend, Job, padded_bias
from workbench.kernels.sampling.problem import SLAB_ROWS, Problem, Slab
from workbench.kernels.sampling.settings import setting, setting_arguments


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


def slabs(backend: Backend, p: Problem) -> Iterator[Slab]:
    """Each reuses the memory of the one before."""
    assert p.weight is not None
    depth, width, bias = p.x.shape[-1], backend.tile_columns(p.weight), padded_bias(p.bias)
    tiles = -(-p.vocab // width)
    fitting = workspace.DEFAULT // (4 * tiles * width + depth * p.x.itemsize)
    height = min(p.rows, SLAB_ROWS, fitting // workspace.ROWS * workspace.ROWS or max(fitting, 1))
    hidden, logits = padded(p.x, height, depth), p.x.new_empty((height, tiles * width), dtype=torch.float32)
    partials = logits.new_empty((height, tiles, 4))
    count, targets = (logits.new_empty(size, dtype=torch.int32) for size in (1, height))
    packing = Packing(count, targets, targets, logits.new_empty(height))  # the job reads no order
    for first in range(0, p.rows, height):
        if (rows := p.rows - first) < height:
            hidden, logits, partials = hidden[:rows], logits[:rows], partials[:rows]
        _prepare[row_grid(*hidden.shape)](
            *addressing(p.x), *setting_arguments(p.settings.temperature), first, *hidden.shape, hidden,
            hidden.stride(0), count, targets, packing.scale,
        )  # fmt: skip
        backend.run(Job(hidden, p.weight, bias, p.softcap, packing, 0, 0, p.vocab, partials, logits=logits))
        yield Slab(first, logits[:, : p.vocab], partials, width)
