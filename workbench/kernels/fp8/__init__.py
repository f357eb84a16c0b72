"""Matrix products in FP8, with a scale for every 128 of K on both sides."""

from workbench.kernels.fp8.api import fp8_gemm, quantize_fp8

__all__ = ["fp8_gemm", "quantize_fp8"]
