"""The public functions."""

from typing import Any

import torch
from torch import Tensor

from workbench.kernels.logp.autograd import score
from workbench.kernels.logp.checks import FLOATS, checked


def _autocast(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in FLOATS and not value.is_meta:
        device = value.device.type
        if torch.is_autocast_enabled(device):
            return value.to(torch.get_autocast_dtype(device))
    return value


def linear_logp(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    workspace: int | None = None,
    check: bool = True,
    backend: str | None = None,
) -> Any:
    """The fp32 log-probability of each target under `softmax(hidden @ weight.T + bias)`, without the logits.

    Args:
        hidden: `[..., H]` in bf16, fp16 or fp32.
        weight: `[V, H]`, of the same type. Autocast casts as it does for `F.linear`.
        target: `[...]`, int32 or int64.
        bias: `[V]`. -inf masks a token.
        temperature: divides the logits, after the soft cap. A number or one value a row; 0 scores as 1.
        softcap: turns each logit `z` into `softcap * tanh(z / softcap)`.
        ignore_index: a row with this target returns 0 and has no gradient.
        entropy: return `(logp, entropy)`. Both are differentiable.
        workspace: scratch bytes, 384 MiB by default. With 2 bytes a bf16 logit, nothing is recomputed.
        check: raise `ValueError` for a bad target or temperature. Otherwise, and in graphs, that row is NaN.
        backend: "hopper", "triton" or "torch". By default the fastest that can run.
    """
    head = _autocast(weight), _autocast(bias)
    problem = checked(_autocast(hidden), head, target, temperature, softcap, ignore_index, entropy, workspace, backend)
    return score(problem, check)


def logp(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    check: bool = True,
    backend: str | None = None,
) -> Any:
    """The fp32 log-probability of each target under `softmax(logits)`, in one read of `logits [..., V]`.

    The other arguments are those of `linear_logp`.
    """
    return score(checked(logits, None, target, temperature, softcap, ignore_index, entropy, None, backend), check)
