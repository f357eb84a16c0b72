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


def attention_pairs(queries: int, keys: int, causal: bool) -> int:
    """A causal mask is aligned to the last key, and a query sees its own."""
    if queries < 0 or keys < 0:
        raise ValueError(f"lengths must be 0 or more, got {queries} queries and {keys} keys")
    if causal and queries > keys:
        raise ValueError(f"causal attention needs at most as many queries as keys, got {queries} and {keys}")
    return queries * keys - (queries * (queries - 1) // 2 if causal else 0)


def attention_flops(pairs: int, heads: int, head_dim_qk: int, head_dim_vo: int) -> int:
    return 2 * pairs * heads * (head_dim_qk + head_dim_vo)
