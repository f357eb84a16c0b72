"""The rows' factors meet a block of the tail's gradient here: on the hidden states, and alone for the bias."""

import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, kernel
from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.rows import addressing, load_rows
from workbench.kernels.logp.screened.entries import Entries
from workbench.kernels.logp.screened.head import value_of
from workbench.kernels.logp.screened.kept import Kept
from workbench.kernels.logp.screened.layout import token_at
from workbench.kernels.logp.screened.product import STAGE
from workbench.kernels.logp.screened.tiles import LARGEST, Job, empty_codes, native, saturated
from workbench.kernels.logp.softmax import row_offset
from workbench.kernels.logp.workspace import round_up

COLUMNS = tl.constexpr(64)


@kernel("inner", "outer_stride", "inner_stride")
def _weigh_hidden(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    count: Ptr, order: Ptr, factors: Ptr, scales: Ptr, codes: Ptr | None, pitch: Int, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0) * STAGE + tl.arange(0, STAGE), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = row < tl.load(count)
    offset = row_offset(tl.load(order + row, live, 0), inner, outer_stride, inner_stride, ALIGN)
    x = load_rows(hidden, offset, channel, step, live, depth) * tl.load(factors + row)[:, None]
    if codes is None:
        needed = tl.maximum(tl.max(tl.abs(x), 0) / LARGEST, 1e-37).to(tl.int32, bitcast=True)
        tl.atomic_max((scales + channel).to(tl.pointer_type(tl.int32)), needed, sem="relaxed")  # they sort as floats do
    else:
        x *= 1 / tl.load(scales + channel)[None, :]
        to = codes + channel.to(tl.int64)[None, :] * pitch + row[:, None]
        tl.store(to, saturated(x, NATIVE), (channel < depth)[None, :])


@kernel("first", "rows", "first_tile", "part_tiles", "vocab")
def _add_to_bias(
    block: Ptr, pitch: Int, count: Ptr, first: Int, rows: Int, factors: Ptr, scales: Ptr, first_tile: Int,
    part_tiles: Int, vocab: Int, out: Ptr, WIDTH: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    column, total = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.zeros((STAGE, COLUMNS), tl.float32)
    rows = tl.minimum(rows, tl.load(count) - first)
    for start in tl.range(0, rows, STAGE, num_stages=3):
        row = (start + tl.arange(0, STAGE)).to(tl.int64)[:, None]
        codes = tl.load(block + row * pitch + column[None, :], row < rows, 0)
        total += value_of(codes, NATIVE) * tl.load(factors + first + row)
    token = token_at(first_tile + column // WIDTH, column % WIDTH, part_tiles)
    sums = tl.sum(total, 0) * tl.load(scales + first_tile * WIDTH + column)
    tl.atomic_add(out + token, sums, token < vocab, sem="relaxed")  # alone


def weighted_hidden(p: Problem, e: Entries) -> tuple[Tensor, Tensor]:
    """The packed rows times their factors, transposed and in e4m3, and a scale a channel."""
    depth = p.x.shape[-1]
    codes, scales = empty_codes(e.factors, depth, p.rows), e.factors.new_zeros(round_up(depth, 256))
    for out in None, codes:
        _weigh_hidden[(-(-p.rows // STAGE.value), -(-depth // COLUMNS.value))](
            *addressing(p.x), depth, *e.packing[:2], e.factors, scales, out, codes.stride(0), native(codes)
        )
    return codes, scales


def add_to_bias(job: Job, kept: Kept, e: Entries, first_tile: int, width: int, of_bias: Tensor) -> None:
    _add_to_bias[(job.out.shape[1] // COLUMNS.value,)](
        job.out, job.out.stride(0), job.scored, job.first, job.rows, e.factors, kept.scales, first_tile, job.part_tiles,
        len(of_bias), of_bias, width, native(job.out), num_warps=8,
    )  # fmt: skip
