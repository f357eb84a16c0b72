"""Operands for the FP8 tests, and the fp64 product with a bound for each element."""

import pytest
import torch

from tests.kernels.paths import assert_within, bf16, fp32, param
from workbench.kernels.fp8.problem import E4M3

# A path's type is that of the result.
CPU_PATHS = [param("torch", "cpu", fp32), param("torch", "cpu", bf16), param("triton", "cpu", fp32)]
GPU_PATHS = [param(backend, "cuda", dtype) for backend in ("hopper", "triton") for dtype in (bf16, fp32)]
each_path = pytest.mark.parametrize("path", CPU_PATHS + GPU_PATHS)
each_gpu_path = pytest.mark.parametrize("path", GPU_PATHS)
each_kind = pytest.mark.parametrize("blockwise", [False, True], ids=["groupwise", "blockwise"])
on_hopper = pytest.mark.parametrize("path", [param("hopper", "cuda", fp32)])


def operand(rows, depth, device, blockwise=False, binades=2, dtype=fp32):
    """Small multiples of 16, whose sums over a group are exact in the 13 bits that tensor cores keep."""
    q = torch.randint(-7, 8, (rows, depth), device=device, dtype=torch.int8).mul_(16).to(E4M3)
    exponents = torch.rand(-(-rows // 128) if blockwise else rows, -(-depth // 128), device=device) * binades
    return q, (exponents - binades / 2 - 8).exp2().to(dtype)


def operands(m, n, k, device, blockwise=False, **scales):
    return *operand(m, k, device, **scales), *operand(n, k, device, blockwise, **scales)


def values(q, scales):
    rows = torch.arange(len(q), device=q.device) // (1 if len(scales) == len(q) else 128)
    return q.double() * scales.double()[rows][:, torch.arange(q.shape[1], device=q.device) // 128]


def assert_right(actual, a, a_scales, b, b_scales, before=0, truncated=False):
    """Within a few roundings of fp32, unless the operands are ones whose sums tensor cores truncate."""
    x, y = values(a, a_scales), values(b, b_scales)
    exact, size = x @ y.T + before, x.abs() @ y.abs().T
    rounding = torch.finfo(actual.dtype).eps / 2 * 1.01
    assert_within(actual, exact, size * (2**-8 if truncated and actual.is_cuda else 2**-21) + exact.abs() * rounding)


def same_bytes(x, y):
    return x.dtype == y.dtype and torch.equal(
        *(t.clone(memory_format=torch.contiguous_format).view(torch.uint8) for t in (x, y))
    )
