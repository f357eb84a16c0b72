"""The FP8 half of the screened backward pass: the gradient of the tail's logits, a block at a time, and its products.

FP8 products sum along both operands' rows, so a block is stored by rows and by tokens, and the head and the hidden
states are transposed. A row's factor stays out of the block, and goes onto its hidden state and its sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.fp8 import dispatch as fp8
from workbench.kernels.fp8.formats import decode_e4m3, encode_e4m3
from workbench.kernels.fp8.problem import E4M3, groups_in
from workbench.kernels.launch import Int, Ptr, kernel
from workbench.kernels.logp.problem import Gradients, Problem
from workbench.kernels.logp.rows import Packing, gather, load_rows, padded
from workbench.kernels.logp.screened import operands, rules
from workbench.kernels.logp.screened.entries import Entries, clear_kept
from workbench.kernels.logp.screened.frame import MEAN, SPREAD, field
from workbench.kernels.logp.screened.operands import gain_of
from workbench.kernels.logp.screened.rules import PARTS
from workbench.kernels.logp.screened.tiles import FACTOR, Job, backend_named, empty_codes
from workbench.kernels.logp.workspace import ROWS, even_parts, round_up

SLAB = 16_384  # rows. More would leave a block too few columns
GROUP, CHANNELS, LARGEST = tl.constexpr(128), tl.constexpr(64), tl.constexpr(rules.LARGEST)
STEP = 384  # blocks are multiples of this, which a group and each back end's tile divide
ALIGNED = 16  # a product's depth is padded to this with zeros, so that one compiled kernel serves every count


@kernel("lowest", "columns", "seed", "scales_pitch")
def _transpose_head(
    weight: Ptr, pitch: Int, step: Int, lowest: Int, columns: Int, depth: Int, frame: Ptr, seed: Int, codes: Ptr,
    codes_pitch: Int, scales: Ptr, scales_pitch: Int, CENTRED: tl.constexpr, PARTS: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    """In the frame's units, and with blockwise scales. They differ for the reason that operands.py gives."""
    channel, group = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(1)
    column, gain = group * GROUP + tl.arange(0, GROUP), gain_of(seed + group)
    x = load_rows(weight, (lowest + column * PARTS).to(tl.int64) * pitch, channel, step, column < columns, depth)
    if CENTRED:
        x -= field(frame, MEAN, channel, depth)[None, :]
    x *= (1 / (field(frame, SPREAD, channel, depth, 1.0) * gain))[None, :]
    x = tl.where((column < columns)[:, None], tl.minimum(tl.maximum(x, -LARGEST), LARGEST), 0.0)
    to = codes + channel.to(tl.int64)[None, :] * codes_pitch + column[:, None]
    tl.store(to, encode_e4m3(x, NATIVE), (channel < depth)[None, :])
    tl.store(scales + tl.program_id(0) * CHANNELS // GROUP * scales_pitch + group, gain)


@kernel("rows", "lowest")
def _sum_rows(by_token: Ptr, pitch: Int, rows: Int, factors: Ptr, lowest: Int, out: Ptr, PARTS: tl.constexpr) -> None:
    column, total = tl.program_id(0), tl.zeros((2048,), tl.float32)
    for start in range(0, rows, 2048):
        row = start + tl.arange(0, 2048)
        codes = tl.load(by_token + column.to(tl.int64) * pitch + row, row < rows, 0)
        total += decode_e4m3(codes).to(tl.float32) * tl.load(factors + row, row < rows, 0.0)
    tl.atomic_add(out + lowest + column * PARTS, tl.sum(total, 0), sem="relaxed")  # one writer a token


class Tail:
    """The buffers for slabs of up to `slab` packed rows."""

    def __init__(
        self, backend: str, p: Problem, packing: Packing, frame: Tensor, records: Tensor, e: Entries, rows: int,
        gradients: Gradients,
    ) -> None:  # fmt: skip
        self.name, self.backend, self.p, self.packing, self.frame = backend, backend_named(backend), p, packing, frame
        self.records, self.entries, self.gradients = records, e, gradients
        depth, self.slab = frame.shape[1], even_parts(rows, SLAB, ROWS)
        by_row, by_token = gradients.x is not None, gradients.weight is not None or gradients.bias is not None
        column_bytes = (by_row + by_token) * self.slab + (1 + by_row) * depth
        self.width = width = even_parts(-(-p.vocab // PARTS), p.workspace // column_bytes, STEP)
        self.head = operands.empty_head(p, frame, width // self.backend.WIDTH, self.backend.WIDTH)
        self.hidden = empty_codes(frame, self.slab, depth).zero_()
        self.by_row = empty_codes(frame, self.slab, width) if by_row else None
        self.by_token = empty_codes(frame, width, self.slab) if by_token else None
        self.transposed = empty_codes(frame, depth, width if by_row else 0)
        self.gains = frame.new_empty((groups_in(depth), groups_in(width)))
        self.ones = frame.new_ones(self.slab * width // GROUP.value)
        self.factors = records[:, FACTOR.value].contiguous()

    def product(self, block: Tensor, b: Tensor, b_scales: Tensor, out: Tensor) -> None:
        """out += block @ b.T"""
        shape = len(block), groups_in(block.shape[1])
        ones = self.ones.as_strided(shape, (1, round_up(len(block), 4)))
        to = out.float() if out.dtype == torch.float16 else out
        fp8.multiply(block.view(E4M3), ones, b.view(E4M3), b_scales, to, to.dtype, True, self.name)
        if to is not out:
            out.copy_(to)

    def block(self, rows: range, tokens: range) -> Job:
        # The seed follows the batch, so that a token's logits do not lean the same way at every step of training.
        seed, tiles = len(self.entries.token) % 997 + rows.start + tokens.start, -(-len(tokens) // self.backend.WIDTH)
        listed = operands.Tokens(tokens.start, tiles, tiles, PARTS * self.backend.WIDTH, PARTS, seed)
        operands.round_head(self.p, self.frame, listed, self.head)
        job = Job(
            self.hidden, self.head, self.records[rows.start :], self.packing.scored, rows.start, len(rows), tiles,
            tiles, 2, self.p.softcap, self.p.entropy, by_row=self.by_row, by_token=self.by_token,
        )  # fmt: skip
        self.backend.run(job)
        clear_kept(self.entries, job, tokens)
        return job

    def hidden_sums(self, rows: range, tokens: range, sums: Tensor) -> None:
        assert self.p.weight is not None and self.by_row is not None
        depth, groups = self.frame.shape[1], groups_in(len(tokens))
        _transpose_head[(triton.cdiv(depth, CHANNELS.value), groups)](
            self.p.weight, *self.p.weight.stride(), tokens.start, len(tokens), depth, self.frame, tokens.start * 257,
            self.transposed, self.transposed.stride(0), self.gains, self.gains.stride(0), self.p.softcap is None, PARTS,
            operands.native(sums),
        )  # fmt: skip
        columns = round_up(len(tokens), ALIGNED)
        self.product(self.by_row[: len(rows), :columns], self.transposed[:, :columns], self.gains[:, :groups], sums)

    def weighted_hidden(self, rows: range) -> tuple[Tensor, Tensor]:
        """Transposed, times their factors, which fp16 lacks the range for."""
        like = self.frame if self.p.x.dtype == torch.float16 else self.p.x
        states = padded(like, round_up(len(rows), ALIGNED), self.frame.shape[1])
        gather(self.p, self.packing, states, rows.start, self.factors)
        return fp8.quantize(states.T, GROUP.value, False, "triton")

    def run(self, rows: range) -> Tensor | None:
        """Adds to the gradient of the head. Returns the hidden gradient's sums, in the frame's units."""
        p, (of_hidden, of_weight, of_bias) = self.p, self.gradients
        weighted = None if of_weight is None else self.weighted_hidden(rows)
        sums = None if of_hidden is None else self.frame.new_zeros((len(rows), self.frame.shape[1]))
        for part in range(min(PARTS, p.vocab)):
            operands.round_hidden(
                p, self.packing, self.frame, rows, range(part, part + 1), 1, self.hidden, self.records[rows.start :]
            )
            members = range(part, p.vocab, PARTS)
            for start in range(0, len(members), self.width):
                tokens = members[start : start + self.width]
                by_token = self.block(rows, tokens).by_token
                if sums is not None:
                    self.hidden_sums(rows, tokens, sums)
                if by_token is not None and of_weight is not None and weighted is not None:
                    out = of_weight[tokens.start : tokens.stop : PARTS]
                    self.product(by_token[: len(tokens), : round_up(len(rows), ALIGNED)], *weighted, out)
                if by_token is not None and of_bias is not None:
                    factors = self.factors[rows.start :]
                    _sum_rows[(len(tokens),)](
                        by_token, by_token.stride(0), len(rows), factors, tokens.start, of_bias, PARTS
                    )
        return sums
