"""The family in plain PyTorch: its definition, and the back end for the CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.kernels.fp8.problem import E4M3, E8M0, GROUP, LARGEST, SMALLEST_SCALE, Product, groups_in

SLAB = 1 << 24  # values of an operand


def _spread(scales: Tensor, shape: tuple[int, ...]) -> Tensor:
    """One scale a value."""
    rows = scales if len(scales) == shape[0] else scales.repeat_interleave(GROUP, 0)[: shape[0]]
    return rows.repeat_interleave(GROUP, 1)[:, : shape[1]]


def quantize_fp8(x: Tensor, block: tuple[int, int] = (1, GROUP), power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    padded = F.pad(x.detach().float(), (0, -x.shape[1] % GROUP, 0, -x.shape[0] % block[0]))
    amax = padded.reshape(len(padded) // block[0], block[0], groups_in(x.shape[1]), GROUP).abs().amax((1, 3))
    # By a tensor: on a GPU, torch would multiply by a number's rounded inverse.
    scales = torch.where(amax == 0, 1, (amax / amax.new_full((), LARGEST)).clamp(min=SMALLEST_SCALE))
    scales = scales.where(scales.isfinite(), torch.nan)
    if power_of_two:
        fraction, exponent = scales.frexp()
        scales = torch.where(fraction > 0.5, exponent.double().exp2().float(), scales)
    q = (x.detach().float() / _spread(scales, x.shape)).to(E4M3)
    return q, scales.to(E8M0) if power_of_two else scales


def dequantize(q: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return q.to(dtype) * _spread(scales.to(dtype), q.shape)


def fp8_gemm(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return dequantize(a, a_scales, dtype) @ dequantize(b, b_scales, dtype).T


@torch.no_grad()
def multiply(p: Product) -> None:
    """In fp64, which neither autocast nor TF32 touches, and by slabs of whole blocks, to bound the memory."""
    step = min(max(SLAB // p.a.shape[1] // GROUP, 1) * GROUP, 4096)
    per_scale = GROUP if p.blockwise else 1
    for left in range(0, len(p.b), step):
        b_scales = p.b_scales[left // per_scale : (left + step) // per_scale]
        b = dequantize(p.b[left : left + step], b_scales, torch.float64)
        for top in range(0, len(p.a), step):
            sums = dequantize(p.a[top : top + step], p.a_scales[top : top + step], torch.float64) @ b.T
            out = p.out[top : top + step, left : left + step]
            out.copy_(sums + out if p.accumulate else sums)
