"""Quantises in one pass, a tile of rows by one group of 128 a program. Memory bounds it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels import backends
from workbench.kernels.fp8 import problem
from workbench.kernels.fp8.formats import NAN_BITS, encode_e4m3
from workbench.kernels.launch import INTERPRETED, Int, Ptr, Val, kernel

GROUP, LARGEST, SMALLEST_SCALE = map(tl.constexpr, (problem.GROUP, problem.LARGEST, problem.SMALLEST_SCALE))
FUSED = tl.constexpr(not INTERPRETED)  # the interpreter rounds twice in `fma`
ROWS, WARPS, BLOCK_WARPS = 32, 4, 16


@triton.jit
def _quotient(x: Val, scale: Val) -> Val:
    """`x / scale` by its inverse and one correction. The divider takes more instructions, and far more for a 0."""
    if FUSED:
        inverse = tl.div_rn(-1.0, scale)  # negated throughout, which keeps the sign of a zero
        guess = x * inverse
        quotient = tl.fma(tl.fma(guess, scale, x), inverse, guess) * -1.0
    else:
        quotient = x / scale
    return quotient


@kernel("rows", "group_stride")
def _quantize(
    x: Ptr,
    q: Ptr,
    scales: Ptr,
    rows: Int,
    depth: Int,
    row_stride: Int,
    step: Int,
    q_pitch: Int,
    group_stride: tl.int64,
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    groups = tl.cdiv(depth, GROUP)
    tile, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    row, k = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS), group * GROUP + tl.arange(0, GROUP)
    inside = (row < rows)[:, None] & (k < depth // WHOLE * WHOLE)
    if HOPPER:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    values = tl.load(x + (row * (row_stride // WHOLE * WHOLE))[:, None] + k.to(tl.int64) * step, inside, 0).to(
        tl.float32
    )

    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)  # as integers, in which NaN wins
    if BLOCKWISE:
        largest = tl.max(largest, 0, keep_dims=True)
    scale = tl.maximum(tl.div_rn(largest.to(tl.float32, bitcast=True), LARGEST), SMALLEST_SCALE)
    bits = tl.where(largest == 0, 127 << 23, scale.to(tl.int32, bitcast=True))
    if scales.dtype.element_ty == tl.uint8:
        bits = (bits + 0x7FFFFF) & 0x7F800000
    bits = tl.where(largest >= 0x7F800000, NAN_BITS, bits)
    scale = bits.to(tl.float32, bitcast=True)

    codes = encode_e4m3(_quotient(values, scale[:, None]), HOPPER)
    tl.store(q + row[:, None] * q_pitch + k, codes, (row < rows)[:, None] & (k < q_pitch))
    stored = (bits >> 23).to(tl.uint8) if scales.dtype.element_ty == tl.uint8 else scale
    if BLOCKWISE:
        tl.store(scales + tl.program_id(0) + tl.arange(0, 1), stored)
    else:
        tl.store(scales + group * group_stride + row, stored, row < rows)


def quantize(x: Tensor, q: Tensor, scales: Tensor, block_rows: int) -> None:
    """Fills `q` and `scales`, which are laid out as dispatch.py allocates them."""
    (rows, depth), blockwise, hopper = x.shape, block_rows > 1, backends.is_hopper(x.device)
    tile_rows = block_rows if blockwise else ROWS
    warps = BLOCK_WARPS if blockwise and x.stride(1) == 1 else WARPS
    options = {"num_warps": warps} | ({"launch_pdl": True} if hopper else {})
    _quantize[(-(-rows // tile_rows) * scales.shape[1],)](
        x, q.view(torch.uint8), problem.as_bytes(scales), rows, depth, *x.stride(), q.stride(0), scales.stride(1),
        math.gcd(x.stride(0), depth, 8), tile_rows, blockwise, hopper, **options,
    )  # fmt: skip
