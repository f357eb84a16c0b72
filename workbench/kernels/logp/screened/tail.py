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
from workbench.kernels.logp.screened.rules import PARTS
from workbench.kernels.logp.screened.saved import expand, saved_views, scratch
from workbench.kernels.logp.screened.tiles import Head, Job, backend_named, empty_codes, tiles_a_part
from workbench.kernels.logp.screened.weighted import add_to_bias, weighted_hidden
from workbench.kernels.logp.workspace import ROWS, even_parts, round_up

ROUNDINGS = 4  # with more slabs of rows, a part's weight gradient is summed in fp32


class Tail:
    """Making one queues the work that needs no count of the rows, so that the device is busy while the host waits."""

    def __init__(
        self, backend: str, p: Problem, packing: Packing, frame: Tensor, kept: Tensor | None, wanted: Gradients
    ) -> None:
        self.backend, self.p, self.packing, self.frame = backend_named(backend), p, packing, frame
        self.kept, self.scales, self.wanted = rules.kept_views(p, kept), rules.token_scales(p, kept), wanted
        depth, width = frame.shape[1], self.backend.WIDTH
        self.tiles, self.saved = tiles_a_part(p.vocab, width), saved_views(p, kept, width)
        self.columns, self.saved_parts = self.tiles * width, self.saved.best.shape[1] // self.tiles

        # The block comes first: with fewer rows than channels, adding to the weight gradient would cost more than the
        # product. What it and the rows' sums and states would leave holds as many parts of the head as fit.
        budget, part_bytes = scratch(p, kept), (1 + (self.saved_parts < PARTS)) * self.columns * depth
        self.most_rows = max((budget - part_bytes) // (self.columns + depth), depth)
        block_bytes = even_parts(p.rows, self.most_rows, ROWS) * (self.columns + depth)
        self.at_once = even_parts(PARTS, (budget - block_bytes - 5 * p.rows * depth) // part_bytes, 1)
        self.spare_bytes = max(budget - self.at_once * part_bytes, 0)

        tiles = self.at_once * self.tiles
        self.rounded = head.empty_head(p, frame, tiles if self.saved_parts < PARTS else 0, width)
        self.whole = None if wanted.x is None else empty_codes(frame, tiles * width, depth)
        self.records = hidden.blank_records(frame, p.rows)
        hidden.describe(p, packing, frame, range(p.rows), self.tiles, self.records)
        self._round_head(0)

    def _round_head(self, first: int) -> None:
        parts = range(PARTS)[first : first + self.at_once]
        rounded = self.rounded if parts.stop > self.saved_parts else None
        if rounded is not None or self.whole is not None:
            head.round_head(self.p, self.frame, parts, self.backend.WIDTH, rounded, self.whole)

    def _head(self, part: int) -> tuple[Head, Tensor | None]:
        """For the logits, and for the hidden gradient. Ask for each part in turn."""
        place, (codes, terms, tiles) = part % self.at_once, self.rounded
        if part and not place:
            self._round_head(part)
        mine = slice(place * self.columns, (place + 1) * self.columns)
        whole = None if self.whole is None else self.whole[mine]
        if part < self.saved_parts:
            return self.rounded, whole
        return Head(codes[mine], terms[:, mine], tiles[place * self.tiles :]), whole

    def add(self, rows: int, e: Entries) -> Tensor | None:
        """Adds to the gradients of the head. Returns the hidden gradient's sums, in the frame's units."""
        p, packing, frame, backend = self.p, self.packing, self.frame, self.backend
        of_hidden, of_weight, of_bias = self.wanted
        depth, slab = frame.shape[1], even_parts(rows, self.most_rows, ROWS)
        slabs = [range(rows)[first : first + slab] for first in range(0, rows, slab)]
        block, copy = empty_codes(frame, slab, self.columns), empty_codes(frame, slab, depth)
        ones = frame.new_ones(round_up(max(slab, depth), 256))
        sums = None if of_hidden is None else frame.new_zeros(rows, depth)
        states = None if of_weight is None else weighted_hidden(p, packing, rows, self.records)
        for part in range(min(PARTS, p.vocab)):
            (rounded, whole), scales = self._head(part), self.scales[part, : len(range(part, p.vocab, PARTS))]
            own = of_part = None if of_weight is None else of_weight[part::PARTS]
            if own is not None and (len(slabs) > ROUNDINGS or depth % 8):
                of_part = own.float()
            for some in slabs:
                sizes, mine = (packing.scored, some.start, len(some), self.tiles, self.tiles), block[: len(some)]
                job = Job(copy, rounded, self.records[some.start :], *sizes, p.softcap, p.entropy, block)
                if part < self.saved_parts:
                    expand(job, self.saved, self.kept, packing, part)
                else:
                    hidden.round_hidden(p, packing, frame, some, job.records, range(part, part + 1), copy)
                    backend.run(job)
                if whole is not None and sums is not None:
                    place_kept(p, packing, e, job, part, None)
                    backend.multiply(Product(whole, mine, depth, ones, ones, sums[some.start : some.stop].T))
                if of_weight is not None or of_bias is not None:
                    place_kept(p, packing, e, job, part, scales)
                if states is not None and of_part is not None:
                    codes = states[0][:, some.start : some.stop]
                    backend.multiply(Product(mine, codes, backend.WIDTH, scales, states[1], of_part, one_sign=True))
                if of_bias is not None:
                    add_to_bias(job, part, scales, of_bias)
            if own is not None and of_part is not None and own is not of_part:
                own.copy_(of_part)
        return sums
