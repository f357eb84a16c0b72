"""The attention layer's projections: FP16 × FP16 → FP32, with weights in FP16 or in GGUF's Q8_0."""

import torch
from torch import Tensor

from workbench.measure.counts import gemm_flops
from workbench.measure.study import Case, Inputs, Study, Work

NAME, FP16, Q8_0 = "projection", "FP16", "Q8_0"
# (n, k) in DeepSeek-V4-Flash. Each of o_a's eight groups has q_a's shape.
SHAPES = {"q_a": (1024, 4096), "q_b": (32768, 1024), "kv": (512, 4096), "o_b": (4096, 8192)}
BLOCK = 32  # values of Q8_0 after each fp16 scale


def to_q8_0(weight: Tensor) -> Tensor:
    """`[n, k / 32, 34]` bytes."""
    blocks = weight.float().unflatten(1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    values = (blocks / scales).nan_to_num_().round_().to(torch.int8)
    return torch.cat([scales.half().view(torch.uint8), values.view(torch.uint8)], -1)


def in_fp16(weight: Tensor) -> Tensor:
    if weight.dtype != torch.uint8:
        return weight
    return (weight[..., 2:].view(torch.int8) * weight[..., :2].view(torch.float16)).flatten(1)


def plain(x: Tensor, weight: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.to(wide) @ in_fp16(weight).to(wide).T


def project(x: Tensor, weight: Tensor) -> Tensor:
    """Q8_0 is expanded in every call. Only on a GPU can torch give such a product in fp32."""
    return torch.mm(x, in_fp16(weight).T, out_dtype=torch.float32) if x.is_cuda else plain(x, weight)


def _work(case: Case) -> Work:
    m, n, k = case["tokens"], case["n"], case["k"]
    return Work(gemm_flops(m, n, k), 2 * m * k + 4 * m * n + n * k * (2 if case["weights"] == FP16 else 34 / BLOCK))


def study(inputs: Inputs, tokens: int, baseline: str, shrink: int = 1) -> Study:
    """Matrix units truncate their sums, so results are held to a tolerance: one that rounding to fp16 would break."""
    cases = [
        {"matrix": name, "tokens": tokens, "n": n // shrink, "k": k // shrink, "weights": weights}
        for weights in (FP16, Q8_0)
        for name, (n, k) in SHAPES.items()
    ]
    return Study(NAME, cases, inputs, plain, baseline, _work, tolerance=(1e-4, 1e-4))
