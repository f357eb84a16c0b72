"""The product of the backward pass, in FP8 with fp32 sums, and its portable kernel."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from workbench.kernels.bands import tile_of_program
from workbench.kernels.fp8.formats import operand
from workbench.kernels.fp8.portable import card
from workbench.kernels.launch import Int, Ptr, kernel
from workbench.kernels.logp.screened.layout import token_at

BM, BN, BK, BAND = map(tl.constexpr, (128, 128, 64, 8))
STAGE = tl.constexpr(128)


class Product(NamedTuple):
    """out (+)= row_scales[:, None] * (a.T @ b.T) * column_scales, for operands of e4m3 bytes with contiguous rows.

    The count of the batch's rows is on the device. For the hidden gradient they are the columns of `out`, and those
    past it are left alone. For the weight gradient they are summed over: up to the next multiple of STAGE, `a` must
    then be finite and `b` 0. The columns of `a` are then tokens, each of which goes to its row, if `out` has it.
    """

    a: Tensor  # [depth, height]
    b: Tensor  # [columns, depth]. It is read up to a multiple of 16, and must be finite there
    row_scales: Tensor  # [height]
    column_scales: Tensor  # padded to a multiple of 256
    out: Tensor  # fp32 with any strides, or 16-bit with rows of whole 16 bytes
    add: bool
    scored: Tensor  # [1]: the count, of which this product's start at `first`
    first: int
    dealt: tuple[int, int, int] | None = None  # for the weight gradient: a tile's width, and `token_at`'s last two

    @property
    def layout(self) -> tuple[int, int, int]:
        return self.dealt or (self.a.shape[1], 1, 1)


@kernel("height", "rows", "columns", "depth", "add", "first", "width", "part_tiles", "parts")
def _screened_product(
    a: Ptr, a_pitch: Int, b: Ptr, b_pitch: Int, height: Int, rows: Int, columns: Int, depth: Int, row_scales: Ptr,
    column_scales: Ptr, out: Ptr, pitch: Int, step: Int, add: Int, count: Ptr, first: Int, width: Int, part_tiles: Int,
    parts: Int, OVER_ROWS: tl.constexpr, ENCODING: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tile_of_program(tl.cdiv(height, BM), tl.cdiv(columns, BN), BAND)
    if OVER_ROWS:
        depth = tl.minimum(depth, tl.load(count) - first)
    else:
        columns = tl.minimum(columns, tl.load(count) - first)
    if (across * BN >= columns) | ((depth <= 0) & (add != 0)):
        return
    m, n, k = down * BM + tl.arange(0, BM), across * BN + tl.arange(0, BN), tl.arange(0, BK)
    a += k.to(tl.int64)[None, :] * a_pitch + m[:, None]  # a pitch of whole cache lines holds the last tile
    b += tl.minimum(n, columns - 1).to(tl.int64)[None, :] * b_pitch + k[:, None]
    sums = tl.zeros((BM, BN), tl.float32)
    for done in range(0, depth, BK):
        x, y = tl.load(a, (k < depth - done)[None, :], 0), tl.load(b, (k < tl.cdiv(depth - done, 16) * 16)[:, None], 0)
        sums = tl.dot(operand(x, ENCODING), operand(y, ENCODING), sums, max_num_imprecise_acc=BK)
        a, b = a + BK * a_pitch, b + BK
    row = tl.where(m < height, token_at(m // width, m % width, part_tiles, parts), rows)
    sums *= tl.load(row_scales + m, row < rows, 0.0)[:, None] * (4 if ENCODING == "fnuz" else 1)
    to, inside = out + row.to(tl.int64)[:, None] * pitch + n.to(tl.int64)[None, :] * step, (row < rows)[:, None]
    inside &= (n < columns)[None, :]
    before = tl.load(to, inside & (add != 0), 0.0).to(tl.float32)
    tl.store(to, before + sums * tl.load(column_scales + n)[None, :], inside)


def multiply(p: Product) -> None:
    (encoding, stages), (depth, height), (rows, columns) = card(p.a.device), p.a.shape, p.out.shape
    _screened_product[(-(-height // BM.value) * -(-columns // BN.value),)](
        p.a, p.a.stride(0), p.b, p.b.stride(0), height, rows, columns, depth, p.row_scales, p.column_scales, p.out,
        *p.out.stride(), int(p.add), p.scored, p.first, *p.layout, p.dealt is not None, encoding, num_warps=8,
        num_stages=stages,
    )  # fmt: skip
