"""The FP8 half of the screened backward pass: the gradient of the tail's logits, a block at a time, and its products.

The logits are those of the forward pass again. With any others, a row's gradients would not add up to 0, and the rest
would enter the hidden gradient times a whole row of the head.

FP8 products sum along both operands' rows, so a block is stored by rows and by tokens, and the head and the hidden
states are transposed. A row's factor stays out of the block, and goes onto its hidden state and its sums.
"""

import torch
import triton.language as tl
from torch import Tensor

from workbench.kernels.fp8 import dispatch as fp8
from workbench.kernels.fp8.problem import E4M3, GROUP, groups_in
from workbench.kernels.launch import Int, Ptr, kernel
from workbench.kernels.logp.problem import Gradients, Problem
from workbench.kernels.logp.rows import Packing, gather, padded
from workbench.kernels.logp.screened import head, hidden, rules
from workbench.kernels.logp.screened.entries import Entries, place_kept
from workbench.kernels.logp.screened.head import value_of
from workbench.kernels.logp.screened.saved import expand, saved_views, scratch
from workbench.kernels.logp.screened.tiles import FACTOR, PARTS, Job, backend_named, empty_codes, native, tiles_a_part
from workbench.kernels.logp.workspace import ROWS, even_parts, round_up

ALIGNED = 16  # a product's depth is padded to this with zeros, so that one compiled kernel serves every count of rows
ROUNDINGS = 4  # with more slabs of rows, a part's weight gradient is summed in fp32


@kernel("rows", "factors", "part")
def _sum_rows(
    by_token: Ptr, pitch: Int, rows: Int, factors: Ptr, straighten: Ptr, part: Int, out: Ptr, NATIVE: tl.constexpr
) -> None:
    token, total = tl.program_id(0), tl.zeros((2048,), tl.float32)
    for start in range(0, rows, 2048):
        row = start + tl.arange(0, 2048)
        codes = tl.load(by_token + token.to(tl.int64) * pitch + row, row < rows, 0)
        total += value_of(codes, NATIVE) * tl.load(factors + row, row < rows, 0.0)
    tl.atomic_add(out + token * PARTS + part, tl.sum(total, 0) * tl.load(straighten + token), sem="relaxed")  # alone


def _add_product(backend: str, block: Tensor, scales: Tensor, b: Tensor, b_scales: Tensor, out: Tensor) -> None:
    """out += scales[:, None] * block @ b.T, where b has blockwise scales."""
    scales = scales[:, None].expand(len(block), groups_in(block.shape[1]))
    fp8.multiply(block.view(E4M3), scales, b.view(E4M3), b_scales, out, out.dtype, True, backend)


def _weighted_hidden(p: Problem, packing: Packing, rows: range, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Transposed, times their factors, which fp16 lacks the range for."""
    states = padded(factors if p.x.dtype == torch.float16 else p.x, round_up(len(rows), ALIGNED), p.x.shape[-1])
    gather(p, packing, states, rows.start, factors)
    return fp8.quantize(states.T, GROUP, False, "triton")


def add_tails(
    name: str, p: Problem, packing: Packing, rows: int, frame: Tensor, records: Tensor, kept: Tensor | None, e: Entries,
    wanted: Gradients,
) -> Tensor | None:  # fmt: skip
    """Adds to the gradients of the head. Returns the hidden gradient's sums, in the frame's units."""
    backend, depth, (of_hidden, of_weight, of_bias) = backend_named(name), frame.shape[1], wanted
    part_tiles, saved = tiles_a_part(p.vocab, backend.WIDTH), saved_views(p, kept, backend.WIDTH)
    columns, layouts = part_tiles * backend.WIDTH, (of_hidden is not None, of_weight is not None or of_bias is not None)
    # With fewer rows a block than channels, adding to the weight gradient would cost more than the product.
    fit = (scratch(p, kept) - (1 + layouts[0]) * columns * depth) // (sum(layouts) * columns + depth)
    slab = even_parts(rows, max(fit, depth), ROWS)
    slabs = [range(rows)[first : first + slab] for first in range(0, rows, slab)]

    hidden.describe(p, packing, frame, range(rows), part_tiles, records)
    factors, ones, straighten = records[:, FACTOR.value].contiguous(), frame.new_ones(slab), frame.new_empty(columns)
    weighted = {some: _weighted_hidden(p, packing, some, factors) for some in slabs if of_weight is not None}
    sums = None if of_hidden is None else frame.new_zeros((rows, depth))
    rounded, copy = head.empty_head(p, frame, part_tiles, backend.WIDTH), empty_codes(frame, slab, depth).zero_()
    by_row = empty_codes(frame, slab, columns) if layouts[0] else None
    by_token = empty_codes(frame, columns, slab) if layouts[1] else None
    for part in range(min(rules.PARTS, p.vocab)):
        tokens = len(range(part, p.vocab, rules.PARTS))
        head.round_head(p, frame, range(part, part + 1), part_tiles, rounded, straighten)
        transposed = head.transposed_head(p, frame, part, part_tiles, backend.WIDTH) if layouts[0] else ()
        own = of_part = None if of_weight is None else of_weight[part :: rules.PARTS]
        if own is not None and (len(slabs) > ROUNDINGS or own.dtype == torch.float16):  # which no product writes
            of_part = own.float()
        for some in slabs:
            sizes = packing.scored, some.start, len(some), part_tiles, part_tiles
            job = Job(copy, rounded, records[some.start :], *sizes, p.softcap, p.entropy, 0, None, by_row, by_token)
            if part * part_tiles < saved.best.shape[1]:
                expand(job, saved, rules.kept_views(p, kept), packing, part)
            else:
                hidden.round_hidden(p, packing, frame, some, job.records, range(part, part + 1), copy)
                backend.run(job)
            place_kept(p, packing, e, job, part, straighten)
            if by_row is not None and sums is not None and transposed:
                _add_product(name, by_row[: len(some)], ones[: len(some)], *transposed, sums[some.start : some.stop])
            if by_token is not None and of_part is not None:
                block = by_token[:tokens, : round_up(len(some), ALIGNED)]
                _add_product(name, block, straighten[:tokens], *weighted[some], of_part)
            if by_token is not None and of_bias is not None:
                _sum_rows[(tokens,)](
                    by_token, by_token.stride(0), len(some), factors[some.start :], straighten, part, of_bias,
                    native(frame),
                )  # fmt: skip
        if own is not None and of_part is not None:
            own.copy_(of_part)  # nothing, if they are the same
        del transposed, of_part
    return sums
