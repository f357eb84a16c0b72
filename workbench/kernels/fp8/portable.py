"""The product in portable Triton, a tile of the result a program."""

import functools
import math

import torch
import triton
import triton.language as tl

from workbench.kernels.bands import tile_of_program
from workbench.kernels.fp8 import problem
from workbench.kernels.fp8.formats import decode_scale, operand
from workbench.kernels.fp8.problem import Product, as_bytes
from workbench.kernels.launch import INTERPRETED, Int, Ptr, kernel

GROUP = tl.constexpr(problem.GROUP)
BAND = tl.constexpr(8)  # tiles of rows that stay in L2 while b streams past them
FEW_ROWS = 128


@functools.cache
def card(device: torch.device) -> tuple[str, int]:
    """What its matrix units take ("e4m3", MI300's "fnuz", or with no 8-bit floats "fp16"), and the stages that fit."""
    if INTERPRETED:
        return "fp16", 1
    target = triton.runtime.driver.active.get_current_target()
    if target.backend == "hip":
        return "fnuz" if target.arch == "gfx942" else "fp16", 2
    return "e4m3" if target.arch >= 89 else "fp16", 3


@kernel("m", "a_scales", "a_scales_row", "a_scales_group", "b_scales", "b_scales_row", "b_scales_group")
def _multiply(
    a: Ptr,
    a_scales: Ptr,
    b: Ptr,
    b_scales: Ptr,
    out: Ptr,
    m: Int,
    n: Int,
    depth: Int,
    a_pitch: Int,
    b_pitch: Int,
    out_pitch: Int,
    a_scales_row: tl.int64,
    a_scales_group: tl.int64,
    b_scales_row: tl.int64,
    b_scales_group: tl.int64,
    WHOLE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ENCODING: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    down, across = tile_of_program(tl.cdiv(m, BM), tl.cdiv(n, BN), BAND)
    row, column = down.to(tl.int64) * BM + tl.arange(0, BM), across.to(tl.int64) * BN + tl.arange(0, BN)
    a_row, b_row = tl.minimum(row, m - 1), tl.minimum(column, n - 1)

    sums, depth = tl.zeros((BM, BN), tl.float32), depth // WHOLE * WHOLE  # so that its mask allows wider loads
    for group in range(tl.cdiv(depth, GROUP)):
        k = group * GROUP + tl.arange(0, GROUP)
        x = operand(tl.load(a + a_row[:, None] * a_pitch + k, k[None, :] < depth, 0), ENCODING)
        y = operand(tl.load(b + b_row[:, None] * b_pitch + k, k[None, :] < depth, 0), ENCODING)
        x_scale = decode_scale(tl.load(a_scales + a_row * a_scales_row + group * a_scales_group))
        y_scale = decode_scale(tl.load(b_scales + b_row // BLOCK_ROWS * b_scales_row + group * b_scales_group))
        sums += tl.dot(x, y.T) * x_scale[:, None] * y_scale[None, :]
    if ENCODING == "fnuz":
        sums *= 4

    to, inside = out + row[:, None] * out_pitch + column, (row < m)[:, None] & (column < n)
    if ACCUMULATE:
        sums += tl.load(to, inside).to(tl.float32)
    tl.store(to, sums, inside)


def multiply(p: Product) -> None:
    (m, depth), n, (kind, stages) = p.a.shape, p.b.shape[0], card(p.a.device)
    a, b = (x if x.stride(1) == 1 else x.contiguous() for x in map(as_bytes, (p.a, p.b)))
    arguments = (
        a, as_bytes(p.a_scales), b, as_bytes(p.b_scales), p.out, m, n, depth, a.stride(0), b.stride(0), p.out.stride(0),
        *p.a_scales.stride(), *p.b_scales.stride(), math.gcd(depth, 16), problem.GROUP if p.blockwise else 1,
        p.accumulate, kind,
    )  # fmt: skip
    # Both are compiled, and the one with an empty grid is not run: a new row count never compiles.
    for (bm, bn), wanted in ((64, 32), m <= FEW_ROWS), ((64, 128), m > FEW_ROWS):
        blocks = -(-m // bm) * -(-n // bn) if wanted else 0
        _multiply[(blocks,)](*arguments, bm, bn, num_warps=4, num_stages=stages)
