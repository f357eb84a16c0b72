"""Allocates the result and has a back end fill it: at once in eager calls, in a custom op for tracing or autograd."""

from typing import Any

import torch
from torch import Tensor

from workbench.kernels import backends, ops
from workbench.kernels.attention import reference
from workbench.kernels.attention.problem import Problem

FEW_HEADS = 16
TENSORS = "Tensor q, Tensor kv, Tensor? sinks, Tensor? compressed, Tensor? indices, Tensor? mask"
SCHEMA = f"({TENSORS}, SymInt window, SymInt ratio, SymInt position, float scale, str? backend) -> Tensor"


def _unfit_for_hopper(q: Tensor) -> str | None:
    if q.dtype == torch.float32:
        return "needs bf16 or fp16, got torch.float32"
    return f"needs a D that 8 divides, got {q.shape[2]}" if q.shape[2] % 8 else None


def _shares_keys(p: Problem) -> bool:
    """Whether a tile should hold several queries. Never by the lengths, which would change a query's bits."""
    _, heads, dim = p.q.shape
    return p.indices is None and p.mask is None and (heads <= FEW_HEADS or dim <= (128 if p.q.itemsize == 4 else 64))


def _attend(p: Problem, backend: str | None) -> Tensor:
    together = _shares_keys(p)
    backend = backends.choose(backend or ("triton" if together else None), p.q.device, _unfit_for_hopper(p.q))
    kernel = "hopper" if backend == "hopper" else "neighbours" if together else "portable"
    out = p.q.new_empty(p.q.shape)
    if out.numel() and backend == "torch":
        reference.attend(p, out)
    elif out.numel():
        with backends.on_device_of(out):
            backends.module(f"attention.{kernel}").attend(p, out)
    return out


def _refuse(upstream: Tensor, shape: list[int]) -> Tensor:
    """An op, so that it raises when a backward pass runs, and not when `torch.compile` traces one."""
    raise NotImplementedError("prefill_attention has no backward pass: detach its result, or use torch.no_grad()")


def _remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.likes = [(x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(like and _refuse_op(upstream, like[0]).to(like[1]) for like in ctx.likes)


_attend_op = ops.define(
    "prefill_attention",
    SCHEMA,
    lambda *arguments: _attend(Problem(*arguments[:-1]), arguments[-1]),
    lambda q, *_: q.new_empty(q.shape),
    backward=_backward,
    setup=_remember_shapes,
)
_refuse_op = ops.define(
    "prefill_attention_backward", "(Tensor upstream, SymInt[] shape) -> Tensor", _refuse, Tensor.new_empty
)


def attend(p: Problem, backend: str | None) -> Tensor:
    tensors = p[:6]
    recorded = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)
    return _attend_op(*p, backend) if recorded or backends.needs_dispatcher(*tensors) else _attend(p, backend)
