"""The public functions."""

from typing import Any

from torch import Tensor

from workbench.kernels.expect import autocast
from workbench.kernels.logp import spans
from workbench.kernels.logp.autograd import score
from workbench.kernels.logp.checks import checked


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
    support: Tensor | None = None,
    group: Any = None,
    vocab_start: int | None = None,
    workspace: int | None = None,
    precision: str = "exact",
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
        support: `[..., K]` token ids, padded with -1, such as a sampler kept. The softmax is over these alone, and
            only their rows of `weight` are read. A target outside them gives -inf and no gradient.
        group: a `torch.distributed` group over which `weight` and `bias` are split by rows. Its ranks pass the same
            `hidden` and `target`, in global ids, and get the same results. A DTensor `weight` brings its own group.
        vocab_start: this rank's first token. By default the ranks' rows follow one another.
        workspace: scratch bytes, 384 MiB by default. With 2 bytes a bf16 logit, nothing is recomputed.
        precision: "screened" computes every logit in FP8, and the target and the tokens that carry weight again in
            full. Its rms error stays below that of logits that are rounded to bf16. See docs/screened.md.
        check: raise `ValueError` for a bad id or temperature. Otherwise, and in graphs, that row is NaN.
        backend: "hopper", "triton" or "torch". By default the fastest that can run.
    """
    if spans.is_dtensor(weight):
        weight, bias, group = spans.local_head(weight, bias, group, vocab_start)
        hidden, target = (x.full_tensor() if spans.is_dtensor(x) else x for x in (hidden, target))  # type: ignore[attr-defined]
    head, settings = (autocast(weight), autocast(bias)), (temperature, softcap, ignore_index, entropy, support)
    problem = checked(autocast(hidden), head, target, *settings, workspace, backend, group, vocab_start, precision)
    return score(problem, check)


def logp(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    support: Tensor | None = None,
    check: bool = True,
    backend: str | None = None,
) -> Any:
    """The fp32 log-probability of each target under `softmax(logits)`, in one read of `logits [..., V]`.

    The other arguments are those of `linear_logp`.
    """
    settings = temperature, softcap, ignore_index, entropy, support
    return score(checked(logits, None, target, *settings, None, backend), check)
