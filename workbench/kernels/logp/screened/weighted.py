"""The rows' factors meet a block of the tail's gradient here: on the hidden states, and alone for the bias."""

import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, kernel
from workbench.kernels.logp.problem import Problem
from workbench.kernels.logp.rows import Packing, addressing, load_rows
from workbench.kernels.logp.screened.head import value_of
from workbench.kernels.logp.screened.tiles import FACTOR, LARGEST, PARTS, RECORD, Job, empty_codes, native, saturated
from workbench.kernels.logp.softmax import row_offset
from workbench.kernels.logp.workspace import round_up

ROWS, COLUMNS = tl.constexpr(128), tl.constexpr(64)


@kernel("inner", "outer_stride", "inner_stride", "rows")
def _weigh_hidden(
    hidden: Ptr, inner: Int, outer_stride: tl.int64, inner_stride: tl.int64, step: Int, ALIGN: tl.constexpr, depth: Int,
    order: Ptr, rows: Int, records: Ptr, scales: Ptr, codes: Ptr | None, pitch: Int, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offset = row_offset(tl.load(order + row, row < rows, 0), inner, outer_stride, inner_stride, ALIGN)
    x = load_rows(hidden, offset, channel, step, row < rows, depth)
    x *= tl.load(records + row.to(tl.int64) * RECORD + FACTOR, row < rows, 0.0)[:, None]
    if codes is None:
        needed = tl.maximum(tl.max(tl.abs(x), 0) / LARGEST, 1e-37).to(tl.int32, bitcast=True)
        tl.atomic_max((scales + channel).to(tl.pointer_type(tl.int32)), needed, sem="relaxed")  # they sort as floats do
    else:
        x *= 1 / tl.load(scales + channel)[None, :]
        to = codes + channel.to(tl.int64)[None, :] * pitch + row[:, None]
        tl.store(to, saturated(x, NATIVE), (channel < depth)[None, :])


@kernel("rows", "tiles", "part", "tokens")
def _add_to_bias(
    block: Ptr, pitch: Int, rows: Int, tiles: Int, records: Ptr, scales: Ptr, part: Int, tokens: Int, out: Ptr,
    WIDTH: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    column, total = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, rows, ROWS, num_stages=3):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        codes = tl.load(block + row * pitch + column[None, :], row < rows, 0)
        total += value_of(codes, NATIVE) * tl.load(records + row * RECORD + FACTOR, row < rows, 0.0)
    token = column % WIDTH * tiles + column // WIDTH
    sums = tl.sum(total, 0) * tl.load(scales + token, token < tokens)
    tl.atomic_add(out + token * PARTS + part, sums, token < tokens, sem="relaxed")  # alone


def weighted_hidden(p: Problem, packing: Packing, rows: int, records: Tensor) -> tuple[Tensor, Tensor]:
    """The first packed `rows` times their factors, transposed and in e4m3, and a scale a channel."""
    depth = p.x.shape[-1]
    codes, scales = empty_codes(records, depth, rows), records.new_zeros(round_up(depth, 256))
    for out in None, codes:
        _weigh_hidden[(-(-rows // ROWS.value), -(-depth // COLUMNS.value))](
            *addressing(p.x), depth, packing.order, rows, records, scales, out, codes.stride(0), native(records)
        )
    return codes, scales


def add_to_bias(job: Job, part: int, scales: Tensor, of_bias: Tensor) -> None:
    """`scales` are those of the part's tokens."""
    _add_to_bias[(job.out.shape[1] // COLUMNS.value,)](
        job.out, job.out.stride(0), job.rows, job.tiles, job.records, scales, part, len(scales), of_bias,
        job.out.shape[1] // job.tiles, native(job.out), num_warps=8,
    )  # fmt: skip
