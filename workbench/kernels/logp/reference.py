"""What `linear_logp` and `logp` compute, in plain PyTorch and in the inputs' own type. Pass fp64 for an oracle."""

import torch
import torch.nn.functional as F
from torch import Tensor


def logp(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    support: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    ignored = target == ignore_index
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    divisor = torch.as_tensor(temperature, dtype=z.dtype, device=z.device)
    z = z / divisor.masked_fill(divisor == 0, 1)[..., None]
    if support is None:
        log_p = z.log_softmax(-1)
    else:
        ids = support.long().masked_fill(ignored[..., None], -1) + 1
        outside = z.new_ones((*target.shape, z.shape[-1] + 1), dtype=torch.bool).scatter(-1, ids, False)[..., 1:]
        log_p = z.masked_fill(outside, -torch.inf).log_softmax(-1).masked_fill(outside, -torch.inf)
    chosen = log_p.gather(-1, target.long().masked_fill(ignored, 0)[..., None])[..., 0].masked_fill(ignored, 0)
    if not entropy:
        return chosen
    return chosen, -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)).sum(-1).masked_fill(ignored, 0)


def linear_logp(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: object
) -> Tensor | tuple[Tensor, Tensor]:
    return logp(F.linear(hidden, weight, bias), target, **options)  # type: ignore[arg-type]
