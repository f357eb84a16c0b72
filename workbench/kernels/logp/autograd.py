"""Autograd, twice over the same code: a light Function for eager calls, and custom ops for `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.kernels import backends, ops
from workbench.kernels.logp import dispatch
from workbench.kernels.logp.checks import HostCopy
from workbench.kernels.logp.problem import Problem, Upstream

TENSORS = 7  # a Problem's first fields


def _capturing(p: Problem) -> bool:
    return p.x.is_cuda and torch.cuda.is_current_stream_capturing()


def _has_products(p: Problem) -> bool:
    """Those of the exact backward pass skip the ignored rows, where the host can count them."""
    return p.weight is not None and p.support is None and not p.screened


def _save(ctx: Any, p: Sequence[Any], stats: Tensor, kept: Tensor | None) -> None:
    ctx.set_materialize_grads(False)  # an entropy that is only logged must cost the backward pass nothing
    ctx.save_for_backward(*p[:TENSORS], stats, kept)
    ctx.settings = p[TENSORS:]


def _restore(ctx: Any, logp: Tensor | None, entropy: Tensor | None) -> tuple[Problem, Tensor, Tensor | None, Upstream]:
    *tensors, stats, kept = ctx.saved_tensors
    p = Problem(*tensors, *ctx.settings)
    logp = torch.zeros_like(p.target, dtype=torch.float32) if logp is None else logp.contiguous()
    return p, stats, kept, Upstream(logp, entropy.contiguous() if p.entropy and entropy is not None else None)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, p: Problem, copy: HostCopy | None) -> Any:
        scores = dispatch.forward(p)
        _save(ctx, p, scores.stats, scores.kept)
        ctx.copy = copy
        return scores.logp, scores.entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, logp: Tensor | None, entropy: Tensor | None) -> Any:
        p, stats, kept, upstream = _restore(ctx, logp, entropy)
        live = None if ctx.copy is None or not _has_products(p) or _capturing(p) else ctx.copy.live_rows()
        return *dispatch.backward(p, stats, kept, upstream, ctx.needs_input_grad[:3], live), None, None


_PROBLEM = (
    "Tensor x, Tensor? weight, Tensor? bias, Tensor target, Tensor? temperatures, Tensor? support, Tensor? spans, "
    "float temperature, float? softcap, int ignore_index, bool entropy, SymInt workspace, bool screened, "
    "bool differentiable, str? backend, str? group"
)


def _flat(function: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    """An op takes a Problem field by field, and returns an empty tensor for None."""
    fields = len(Problem._fields)

    def call(*arguments: Any) -> tuple[Tensor, ...]:
        results = function(Problem(*arguments[:fields]), *arguments[fields:])
        return tuple(arguments[0].new_empty(0) if t is None else t for t in results)

    return call


def _setup_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, inputs, *output[2:])
    ctx.mark_non_differentiable(*output[2:])


@torch.autograd.function.once_differentiable
def _differentiate_op(ctx: Any, logp: Tensor | None, entropy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    p, stats, kept, upstream = _restore(ctx, logp, entropy)
    wanted = ctx.needs_input_grad[:3]
    gradients = _backward_op(*p, stats, kept, *upstream, list(wanted))
    return *(t if want else None for t, want in zip(gradients, wanted, strict=True)), *[None] * (len(p) - 3)


_forward_op = ops.define(
    "logp",
    f"({_PROBLEM}) -> (Tensor, Tensor, Tensor, Tensor)",
    _flat(dispatch.forward),
    _flat(dispatch.empty_scores),
    backward=_differentiate_op,
    setup=_setup_op,
)
_backward_op = ops.define(
    "logp_backward",
    f"({_PROBLEM}, Tensor stats, Tensor kept, Tensor logp, Tensor? of_entropy, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor)",
    _flat(lambda p, stats, kept, *rest: dispatch.backward(p, stats, kept, Upstream(*rest[:2]), rest[2], None)),
    _flat(lambda p, *rest: dispatch.empty_gradients(p, rest[-1])),
)


def score(p: Problem, check: bool) -> Tensor | tuple[Tensor, Tensor]:
    if backends.needs_dispatcher(*p[:TENSORS]):
        logp, entropy, _, _ = _forward_op(*p)
    else:
        counted = p.differentiable and _has_products(p)
        copy = HostCopy(p) if (check or counted) and not _capturing(p) else None
        if check and copy is not None and p.group is not None:
            copy.check()  # first, since ranks that disagree on the rows would hang in their next exchange
        logp, entropy = _Eager.apply(p.x, p.weight, p.bias, p, copy) if p.differentiable else dispatch.forward(p)[:2]
        if check and copy is not None and p.group is None:
            copy.check()
    return (logp, entropy) if p.entropy else logp
