"""The backward pass of `linear_logp` on a GPU: the gradient of the logits a block at a time, and two BLAS products.

A block is recomputed by the back end, or comes from the exponentials that the forward pass kept. Those lack only a
factor a row, which goes onto the small matrices instead: the hidden states, and the hidden gradient's sums.
No float is added atomically, so the gradients have the same bits on every run.
"""

from itertools import pairwise

import torch
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, kernel
from workbench.kernels.logp import gradient_rows, workspace
from workbench.kernels.logp.problem import Gradients, Problem, Upstream
from workbench.kernels.logp.rows import gather, load_rows, pack, padded, row_block, row_grid, store_rows
from workbench.kernels.logp.tiles import Backend, Job, padded_bias


@kernel("first", "rows", "columns")
def _from_kept(
    kept: Ptr, kept_pitch: Int, count: Ptr, shifts: Ptr, constants: Ptr, slopes: Ptr, first: Int, rows: Int,
    columns: Int, out: Ptr, pitch: Int,
) -> None:  # fmt: skip
    """With a gradient of the entropy, x comes back from the logarithm of the kept exponential."""
    row, column = row_block()
    at, width = first + row, tl.cdiv(columns, 16) * 16  # into the padding too, so that no mask splits a wide access
    live = (row < rows) & (at < tl.load(count))
    e = load_rows(kept, row.to(tl.int64) * kept_pitch, column, 1, live, width)
    e *= tl.exp2(tl.load(shifts + at, live, 0.0))[:, None]
    x = tl.log2(tl.maximum(e, 1e-37))
    values = e * (tl.load(constants + at, live, 0.0)[:, None] + tl.load(slopes + at, live, 0.0)[:, None] * x)
    store_rows(out, row.to(tl.int64) * pitch, column, values, row < rows, width)


@kernel("first", "columns")
def _clear_unscored(block: Ptr, pitch: Int, count: Ptr, first: Int, columns: Int) -> None:
    if first + tl.program_id(0) >= tl.load(count):
        for start in range(0, columns, 2048):
            column = start + tl.arange(0, 2048)
            tl.store(block + tl.program_id(0).to(tl.int64) * pitch + column, 0.0, column < tl.cdiv(columns, 16) * 16)


def _product(out: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    """out (+)= a @ b, where out may be fp32 beside 16-bit operands."""
    if out.dtype == a.dtype or not out.is_cuda:  # the CPU, under Triton's interpreter, has no mixed product
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))
    else:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)


class _Pass:
    def __init__(
        self,
        backend: Backend,
        p: Problem,
        stats: Tensor,
        kept: Tensor,
        upstream: Upstream,
        gradients: Gradients,
        live: int | None,
        add: bool,
    ) -> None:
        assert p.weight is not None
        self.backend, self.p, self.gradients, self.add = backend, p, gradients, add
        self.weight, self.bias = p.weight, padded_bias(p.bias)
        self.packing, self.kept = pack(p), workspace.kept_matrix(p, kept)
        self.c = gradient_rows.coefficients(p, self.packing, stats, upstream, self.kept.shape[1] > 0)
        self.entropy = upstream.entropy is not None
        # A graph cannot shrink its products to the scored rows, so there the others take part as zeros.
        self.rows, self.counted = live or p.rows, live is not None
        depth = p.x.shape[-1]
        if gradients.x is not None and gradients.x.dtype == p.x.dtype and depth % workspace.LINE == 0:
            self.hidden = gradients.x.view(-1, depth)[: self.rows]  # it is written last, and is free until then
        else:
            self.hidden = padded(p.x, self.rows, depth)
        self.hidden_sums = None if gradients.x is None else stats.new_empty((self.rows, depth))
        self.bias_sums = None if gradients.bias is None else stats.new_empty((1, p.vocab))

    def recompute(self, block: Tensor, first: int, start: int) -> None:
        rows, columns = block.shape
        self.backend.run(
            Job(
                self.hidden[first : first + rows], self.weight, self.bias, self.p.softcap, self.packing, first, start,
                columns, out=block, origin=self.c.top, constant=self.c.constant,
                slope=self.c.slope if self.entropy else None,
            )
        )  # fmt: skip

    def restore(self, block: Tensor, first: int, start: int) -> None:
        _from_kept[row_grid(*block.shape)](
            self.kept[first:, start:], self.kept.stride(0), self.packing.scored, self.c.shift, self.c.constant,
            self.c.slope, first, *block.shape, block, block.stride(0),
        )  # fmt: skip

    def multiply(self, block: Tensor, first: int, start: int, of_weight: Tensor | None, factored: bool) -> None:
        rows, width = slice(first, first + block.shape[0]), block.shape[1]
        if not self.counted:
            _clear_unscored[(len(block),)](block, block.stride(0), self.packing.scored, first, width)
        gradient_rows.place_targets(self.packing, self.c, block, first, start, factored)
        if of_weight is not None and factored:
            gather(self.p, self.packing, self.hidden, factor=self.c.nudged)
        # cuBLAS is several times slower on a width that 8 does not divide, so the last few tokens go apart.
        for begin, end in pairwise(sorted({0, width // 8 * 8, width})):
            part, tokens = block[:, begin:end], slice(start + begin, start + end)
            if self.hidden_sums is not None:
                _product(self.hidden_sums[rows], part, self.weight[tokens], add=tokens.start > 0)
            if of_weight is not None:
                _product(of_weight[begin:end], part.T, self.hidden[rows], add=first > 0 or self.add)
            if self.bias_sums is not None:
                weights = self.c.nudged[None, rows].to(block.dtype) if factored else block.new_ones((1, len(block)))
                _product(self.bias_sums[:, tokens], weights, part, add=first > 0)

    def walk(self, begin: int) -> None:
        """Takes the vocabulary from `begin` on in blocks."""
        p, of_weight = self.p, self.gradients.weight
        height, width = workspace.backward_block(p, self.rows, p.vocab - begin, self.kept.nbytes)
        scratch = padded(p.x, height, min(width, p.vocab - begin))
        sums = self.c.top.new_empty((width, p.x.shape[-1])) if height < self.rows and of_weight is not None else None
        restorable = self.kept.shape[1] if p.softcap is None else 0  # the cap's slope in the kept values hides x
        gather(p, self.packing, self.hidden)
        for start in range(begin, p.vocab, width):
            columns = min(width, p.vocab - start)
            fill = self.restore if start + columns <= restorable else self.recompute
            finished = None if of_weight is None else of_weight[start : start + columns]
            if self.add and finished is not None and sums is not None:
                sums[:columns] = finished
            for first in range(0, self.rows, height):
                block = scratch[: self.rows - first, :columns]
                fill(block, first, start)
                self.multiply(block, first, start, finished if sums is None else sums[:columns], factored=False)
            if finished is not None and sums is not None:
                finished.copy_(sums[:columns])

    def run(self) -> None:
        of_hidden, of_weight, of_bias = self.gradients
        # With a split head, a higher logit on another rank can take a row's factor out of range.
        by_blocks = self.entropy or self.p.group is not None
        done = 0 if by_blocks else self.kept.shape[1]
        if done:
            self.multiply(self.kept[: self.rows], 0, 0, None if of_weight is None else of_weight[:done], factored=True)
        factored = done == self.p.vocab
        if not factored:
            if done and self.hidden_sums is not None:
                self.hidden_sums *= self.c.factor[: self.rows, None]
            self.walk(done)
        if of_weight is not None or of_bias is not None:
            gradient_rows.add_single_targets(self.p, self.packing, self.c, of_weight, self.bias_sums)
        if of_bias is not None and self.bias_sums is not None:
            (of_bias.add_ if self.add else of_bias.copy_)(self.bias_sums[0])
        if of_hidden is not None and self.hidden_sums is not None:
            gradient_rows.finish_hidden(self.weight, self.packing, self.c, self.hidden_sums, factored, of_hidden)
        # Empty launches, so that a row count that takes another path finds its kernels compiled.
        if factored or by_blocks:
            self.recompute(self.kept[:0], 0, 0)
        if by_blocks:
            self.restore(self.kept[:0], 0, 0)


def backward(
    backend: Backend,
    p: Problem,
    stats: Tensor,
    kept: Tensor | None,
    upstream: Upstream,
    gradients: Gradients,
    live: int | None,
    add: bool = False,
) -> None:
    """With `add`, it adds to what the gradients of the head hold."""
    _Pass(backend, p, stats, p.x.new_empty(0) if kept is None else kept, upstream, gradients, live, add).run()
