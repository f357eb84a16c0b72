"""The public functions."""

import torch
from torch import Tensor

from workbench.kernels import backends
from workbench.kernels.fp8 import checks, dispatch


def quantize_fp8(
    x: Tensor, block: tuple[int, int] = (1, 128), *, power_of_two: bool = False, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Returns `q` in e4m3 and its scales, with `x ≈ q * scales`. Neither has a gradient.

    A scale is the largest magnitude in its block over 448, or 1 for a block of zeros.

    Args:
        x: `[rows, K]` in bf16, fp16 or fp32.
        block: what shares a scale: (1, 128) gives `[rows, ⌈K/128⌉]` scales, and (128, 128) `[⌈rows/128⌉, ⌈K/128⌉]`.
        power_of_two: round each scale up to one, and return the scales in e8m0 in place of fp32.
        backend: "triton" or "torch". By default the fastest that can run.
    """
    block_rows = checks.quantizable(x, block, power_of_two)
    return dispatch.quantize(x, block_rows, power_of_two, backends.named(backend, x))


def fp8_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    accumulate: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`(a * a_scales) @ (b * b_scales).T`, summed in fp32 after every 128 of K. It has no gradient.

    Scales are fp32, bf16 or e8m0, in any strides. Those from `quantize_fp8` are the fastest. On Hopper, a large
    product with groupwise e8m0 scales may round a value by up to 2^-14 of the largest in its group.

    Args:
        a: `[M, K]` in e4m3.
        a_scales: `[M, ⌈K/128⌉]`.
        b: `[N, K]` in e4m3.
        b_scales: `[N, ⌈K/128⌉]` (groupwise) or `[⌈N/128⌉, ⌈K/128⌉]` (blockwise).
        out: `[M, N]` in bf16 or fp32, to write the result to and return.
        out_dtype: bf16 or fp32, for a result without `out`.
        accumulate: add to `out`, rounding once.
        backend: "hopper", "triton" or "torch". By default the fastest that can run.
    """
    checks.operands(a, a_scales, b, b_scales)
    checks.result(a, b, out, out_dtype, accumulate)
    return dispatch.multiply(a, a_scales, b, b_scales, out, out_dtype, accumulate, backends.named(backend, a))
