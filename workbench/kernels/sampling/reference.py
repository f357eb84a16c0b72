"""Which tokens `sample` keeps, in plain PyTorch and by sorting. Pass fp64 for an oracle."""

import torch
from torch import Tensor


def log_probabilities(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> tuple[Tensor, Tensor]:
    """Every token's, under the distribution that is sampled and under the full one."""
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))
    t, k, p, least = (
        torch.as_tensor(value, dtype=z.dtype, device=z.device)[..., None]
        for value in (temperature, top_k, top_p, min_p)
    )
    ranked, order = z.sort(descending=True, stable=True)
    ranked = (ranked - ranked[..., :1]) / t.masked_fill(t == 0, 1)
    rank = torch.arange(z.shape[-1], device=z.device)
    kept = (rank < torch.where(t == 0, 1, k)) | ((k == 0) & (t > 0))
    mass = ranked.masked_fill(~kept, -torch.inf).softmax(-1)
    kept = kept & ((mass.cumsum(-1) - mass < p) | (p == 1) | (rank == 0)) & (ranked >= least.log())
    sampled, full = ranked.masked_fill(~kept, -torch.inf).log_softmax(-1), ranked.log_softmax(-1)
    return torch.empty_like(z).scatter_(-1, order, sampled), torch.empty_like(z).scatter_(-1, order, full)
