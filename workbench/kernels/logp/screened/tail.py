"""The FP8 half of the screened backward pass: the gradient of the tail's logits, a block at a time, and its products.

The logits are those of the forward pass again. With any others, a row's gradients would not add up to 0, and the rest
would enter the hidden gradient times a whole row of the head.

A block is some parts of the vocabulary by a slab of rows. A row's factor stays out of it, and goes onto the row's
hidden state and its sums. A tile's gain is in it, since the head lacks that.
"""

from torch import Tensor

from workbench.kernels.logp.problem import Gradients, Problem
from workbench.kernels.logp.screened import head, hidden
from workbench.kernels.logp.screened.entries import Entries, place_kept
from workbench.kernels.logp.screened.frame import SPREAD
from workbench.kernels.logp.screened.kept import Kept, may_save
from workbench.kernels.logp.screened.product import Product
from workbench.kernels.logp.screened.rules import PARTS
from workbench.kernels.logp.screened.saved import expand
from workbench.kernels.logp.screened.tiles import Backend, Job, empty_codes, pieces
from workbench.kernels.logp.screened.weighted import add_to_bias, weighted_hidden
from workbench.kernels.logp.workspace import DEFAULT, ROWS, even_parts

ROUNDINGS = 4  # with more slabs of rows, a part's weight gradient is summed in fp32


class Tail:
    def __init__(self, backend: Backend, p: Problem, kept: Kept, e: Entries, wanted: Gradients) -> None:
        self.backend, self.p, self.kept, self.e, self.wanted = backend, p, kept, e, wanted
        frame, depth, columns = kept.frame, p.x.shape[-1], kept.part_tiles * backend.WIDTH
        recomputes, rounds = kept.saved_parts < PARTS, not len(kept.head)

        # The rows come first: with fewer than channels, adding to the weight gradient would cost more than the
        # product. Then as many parts as fit beside the rows' sums and states.
        head_bytes, row_bytes = (recomputes + rounds) * columns * depth, columns + recomputes * depth
        slab = even_parts(p.rows, max((min(kept.scratch, DEFAULT) - head_bytes) // row_bytes, depth), ROWS)
        self.slabs = pieces(range(p.rows), slab)
        self.in_fp32 = len(self.slabs) > ROUNDINGS or depth % 8 != 0
        fitting = (kept.scratch - 5 * p.rows * depth) // (head_bytes + slab * row_bytes)
        self.at_once = parts = 1 if self.in_fp32 else even_parts(PARTS, fitting, 1)

        self.block = empty_codes(frame, slab, parts * columns)
        self.rounded = head.empty_head(p, frame, recomputes * parts * kept.part_tiles, backend.WIDTH)
        self.copies = empty_codes(frame, recomputes * parts * slab, depth).zero_()  # finite past the count
        self.whole = empty_codes(frame, (rounds and wanted.x is not None) * parts * columns, depth)
        self.sums = None if wanted.x is None else frame.new_empty(p.rows, depth)
        self.states = None if wanted.weight is None else weighted_hidden(p, e)

    def _job(self, parts: range, rows: range) -> Job:
        sizes = self.e.packing.scored, rows.start, len(rows), len(parts) * self.kept.part_tiles, self.kept.part_tiles
        records, block = self.e.records[rows.start :], self.block[: len(rows), : sizes[3] * self.backend.WIDTH]
        return Job(self.copies, self.rounded, records, *sizes, self.p.softcap, self.p.entropy, block)

    def _fill(self, job: Job, parts: range, saved: bool) -> None:
        if saved:
            expand(job, self.kept, parts.start * job.part_tiles, self.backend.WIDTH)
        else:
            hidden.round_hidden(self.p, self.e.packing, self.kept.frame, job, parts)
            self.backend.run(job)

    def _to_weight(self, job: Job, first_slot: int, out: Tensor) -> None:
        assert self.states is not None
        (codes, scales), dealt = self.states, (self.backend.WIDTH, job.part_tiles, 1 if self.in_fp32 else PARTS)
        operands = job.out, codes[:, job.first : job.first + job.rows], self.kept.scales[first_slot:], scales
        self.backend.multiply(Product(*operands, out, job.first > 0, job.scored, job.first, dealt))

    def _multiply(self, parts: range) -> None:
        p, kept, e, backend, (_, of_weight, of_bias) = self.p, self.kept, self.e, self.backend, self.wanted
        first_tile, saved, width = parts.start * kept.part_tiles, parts.start < kept.saved_parts, backend.WIDTH
        slots = slice(first_tile * width, parts.stop * kept.part_tiles * width)
        head.round_head(p, kept, parts, width, self.rounded, self.whole, with_codes=not saved)
        whole = kept.head[slots] if len(kept.head) else self.whole[: slots.stop - slots.start]
        out = own = None if of_weight is None else of_weight[parts.start :: PARTS if self.in_fp32 else 1]
        if own is not None and self.in_fp32:
            out = kept.frame.new_empty(own.shape)
        for rows in self.slabs:
            self._fill(job := self._job(parts, rows), parts, saved)
            if self.sums is not None:
                place_kept(job, kept, e, first_tile, width, None)
                scales, sums = (kept.frame[SPREAD.value], e.factors[rows.start :]), self.sums[rows.start : rows.stop]
                backend.multiply(Product(whole, job.out, *scales, sums.T, parts.start > 0, job.scored, job.first))
            if of_weight is not None or of_bias is not None:
                place_kept(job, kept, e, first_tile, width, kept.scales)
            if out is not None:
                self._to_weight(job, slots.start, out)
            if of_bias is not None:
                add_to_bias(job, kept, e, first_tile, width, of_bias)
        if own is not None and out is not None and self.in_fp32:
            own.copy_(out)

    def run(self) -> Tensor | None:
        """Writes the weight's gradient, and adds to the bias's. Returns the hidden gradient's sums, by packed row."""
        used, saved = range(min(PARTS, self.p.vocab)), self.kept.saved_parts
        for parts in pieces(used[:saved], self.at_once) + pieces(used[saved:], self.at_once):
            self._multiply(parts)
        # Empty launches, so that a row count that takes another path finds its kernels compiled.
        nothing, of_weight = self._job(range(0), range(0)), self.wanted.weight
        if may_save(self.p):
            self._fill(nothing, range(0), saved=not saved)
        if of_weight is not None and of_weight.shape[1] % 8 == 0:
            self._to_weight(nothing, 0, (of_weight if self.in_fp32 else self.kept.frame)[:0])
        return self.sums
