"""FLOP and byte counts, and the rates that follow from them."""

import math


def _rate(amount: float, ms: float) -> float:
    if not 0 < ms < math.inf:
        raise ValueError(f"time must be a positive, finite number of ms, got {ms}")
    return amount / ms * 1e3


def tflops(flops: float, ms: float) -> float:
    return _rate(flops, ms) / 1e12


def gb_per_s(size: float, ms: float) -> float:
    return _rate(size, ms) / 1e9


def gemm_flops(m: int, n: int, k: int) -> int:
    return 2 * m * n * k
