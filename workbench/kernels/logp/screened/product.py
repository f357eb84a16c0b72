"""The product of the backward pass, in FP8 with fp32 sums, and its portable kernel."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from workbench.kernels.bands import tile_of_program
from workbench.kernels.fp8.portable import _operand, card
from workbench.kernels.launch import Int, Ptr, kernel

BM, BN, BK, BAND = map(tl.constexpr, (128, 128, 64, 8))


class Product(NamedTuple):
    """out += row_scales[:, None] * (a.T @ b.T) * column_scales, for operands of e4m3 bytes with contiguous rows.

    The columns of `a` come in tiles of `width`, and column c of tile t goes to row `c * tiles + t`, if `out` has it.
    """

    a: Tensor  # [depth, tiles * width]
    b: Tensor  # [columns, depth]. It is read up to a multiple of 16, and must be finite there
    width: int
    row_scales: Tensor
    column_scales: Tensor  # padded to a multiple of 256
    out: Tensor  # fp32 with any strides, or 16-bit with rows of whole 16 bytes
    one_sign: bool = False  # whether long runs of products may share one, which takes 2.5% longer to sum well


@kernel("height", "width", "rows", "columns", "depth")
def _screened_product(
    a: Ptr, a_pitch: Int, b: Ptr, b_pitch: Int, height: Int, width: Int, rows: Int, columns: Int, depth: Int,
    row_scales: Ptr, column_scales: Ptr, out: Ptr, pitch: Int, step: Int, ENCODING: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tile_of_program(tl.cdiv(height, BM), tl.cdiv(columns, BN), BAND)
    m, n, k = down * BM + tl.arange(0, BM), across * BN + tl.arange(0, BN), tl.arange(0, BK)
    a += k.to(tl.int64)[None, :] * a_pitch + m[:, None]  # a pitch of whole cache lines holds the last tile
    b += tl.minimum(n, columns - 1).to(tl.int64)[None, :] * b_pitch + k[:, None]
    sums = tl.zeros((BM, BN), tl.float32)
    for done in range(0, depth, BK):
        x, y = tl.load(a, (k < depth - done)[None, :], 0), tl.load(b, (k < tl.cdiv(depth - done, 16) * 16)[:, None], 0)
        sums = tl.dot(_operand(x, ENCODING), _operand(y, ENCODING), sums, max_num_imprecise_acc=BK)
        a, b = a + BK * a_pitch, b + BK
    row = tl.where(m < height, m % width * (height // width) + m // width, rows)
    sums *= tl.load(row_scales + row, row < rows, 0.0)[:, None] * (4 if ENCODING == "fnuz" else 1)
    to, inside = out + row.to(tl.int64)[:, None] * pitch + n.to(tl.int64)[None, :] * step, (row < rows)[:, None]
    inside &= (n < columns)[None, :]
    tl.store(to, tl.load(to, inside).to(tl.float32) + sums * tl.load(column_scales + n)[None, :], inside)


def multiply(p: Product) -> None:
    (encoding, stages), (depth, height), (rows, columns) = card(p.a.device), p.a.shape, p.out.shape
    _screened_product[(-(-height // BM.value) * -(-columns // BN.value),)](
        p.a, p.a.stride(0), p.b, p.b.stride(0), height, p.width, rows, columns, depth, p.row_scales, p.column_scales,
        p.out, *p.out.stride(), encoding, num_warps=8, num_stages=stages,
    )  # fmt: skip
