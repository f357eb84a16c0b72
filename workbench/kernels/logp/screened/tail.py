"""The FP8 half of the screened backward pass: the gradient of the tail's logits, a block at a time, and its products.

The logits are those of the forward pass again. With any others, a row's gradients would not add up to 0, and the rest
would enter the hidden gradient times a whole row of the head.

A block is a part of the vocabulary by a slab of rows. A row's factor stays out of it, and goes onto the row's hidden
state and its sums. A tile's gain is in it, since the head lacks that.
"""

from torch import Tensor

from workbench.kernels.logp.problem import Gradients, Problem
from workbench.kernels.logp.rows import Packing
from workbench.kernels.logp.screened import head, hidden, rules
from workbench.kernels.logp.screened.entries import Entries, place_kept
from workbench.kernels.logp.screened.product import Product
from workbench.kernels.logp.screened.saved import expand, saved_views, scratch
from workbench.kernels.logp.screened.tiles import Job, backend_named, empty_codes, tiles_a_part
from workbench.kernels.logp.screened.weighted import add_to_bias, weighted_hidden
from workbench.kernels.logp.workspace import ROWS, even_parts, round_up

ROUNDINGS = 4  # with more slabs of rows, a part's weight gradient is summed in fp32


def add_tails(
    name: str, p: Problem, packing: Packing, rows: int, frame: Tensor, records: Tensor, kept: Tensor | None, e: Entries,
    wanted: Gradients,
) -> Tensor | None:  # fmt: skip
    """Adds to the gradients of the head. Returns the hidden gradient's sums, in the frame's units."""
    backend, depth, (of_hidden, of_weight, of_bias) = backend_named(name), frame.shape[1], wanted
    part_tiles, saved = tiles_a_part(p.vocab, backend.WIDTH), saved_views(p, kept, backend.WIDTH)
    columns, lists = part_tiles * backend.WIDTH, rules.kept_views(p, kept)
    saved_parts = saved.best.shape[1] // part_tiles
    # With fewer rows a block than channels, adding to the weight gradient would cost more than the product.
    slab = even_parts(rows, max((scratch(p, kept) - 2 * columns * depth) // (columns + depth), depth), ROWS)
    slabs = [range(rows)[first : first + slab] for first in range(0, rows, slab)]

    hidden.describe(p, packing, frame, range(rows), part_tiles, records)
    block, rounded = empty_codes(frame, slab, columns), head.empty_head(p, frame, part_tiles, backend.WIDTH)
    copy, ones = empty_codes(frame, slab, depth), frame.new_ones(round_up(max(slab, depth), 256))
    whole = None if of_hidden is None else empty_codes(frame, columns, depth)
    sums = None if of_hidden is None else frame.new_zeros(rows, depth)
    states = None if of_weight is None else weighted_hidden(p, packing, rows, records)
    for part, padded_scales in enumerate(rules.token_scales(p, kept)[: p.vocab]):
        only, scales = range(part, part + 1), padded_scales[: len(range(part, p.vocab, rules.PARTS))]
        head.round_head(p, frame, only, backend.WIDTH, None if part < saved_parts else rounded, whole)
        own = of_part = None if of_weight is None else of_weight[part :: rules.PARTS]
        if own is not None and (len(slabs) > ROUNDINGS or depth % 8):
            of_part = own.float()
        for some in slabs:
            sizes, mine = (packing.scored, some.start, len(some), part_tiles, part_tiles), block[: len(some)]
            job = Job(copy, rounded, records[some.start :], *sizes, p.softcap, p.entropy, block)
            if part < saved_parts:
                expand(job, saved, lists, packing, part)
            else:
                hidden.round_hidden(p, packing, frame, some, job.records, only, copy)
                backend.run(job)
            if whole is not None and sums is not None:
                place_kept(p, packing, e, job, part, None)
                backend.multiply(Product(whole, mine, depth, ones, ones, sums[some.start : some.stop].T))
            if of_weight is not None or of_bias is not None:
                place_kept(p, packing, e, job, part, scales)
            if states is not None and of_part is not None:
                codes = states[0][:, some.start : some.stop]
                backend.multiply(Product(mine, codes, backend.WIDTH, scales, states[1], of_part))
            if of_bias is not None:
                add_to_bias(job, part, scales, of_bias)
        if own is not None and of_part is not None and own is not of_part:
            own.copy_(of_part)
    return sums
