"""Allocates the result and has a back end fill it: at once in eager calls, and in a custom op for `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.kernels import backends, ops
from workbench.kernels.logp.dispatch import aligned, by_rows, tile_backend, unfit_for_hopper
from workbench.kernels.sampling.problem import Problem, Sample, Settings

HOPPER_VOCAB = (1 << 19) - 1  # a tally has 19 bits for its count


def _empty(p: Problem) -> Sample:
    shape = p.x.shape[:-1]
    token, logp = p.x.new_empty(shape, dtype=torch.int64), p.x.new_empty(shape, dtype=torch.float32)
    support = token.new_empty((*shape, p.support)) if p.support else None
    return Sample(token, logp, torch.empty_like(logp), torch.empty_like(token), support)


def _unfit(p: Problem) -> str | None:
    if p.vocab > HOPPER_VOCAB:
        return f"needs at most {HOPPER_VOCAB} tokens, got {p.vocab}"
    return None if p.weight is None else unfit_for_hopper(p.weight)


def _run(p: Problem) -> Sample:
    backend, out = backends.choose(p.backend, p.x.device, _unfit(p)), _empty(p)
    if not p.x.numel():
        return out
    with backends.on_device_of(p.x):
        if backend == "torch":
            backends.module("sampling.chunked").sample(p, out)
            return out
        sampler = backends.module("sampling.hopper" if backend == "hopper" else "sampling.portable")
        if p.weight is None:
            sampler.from_logits(by_rows(p), out)
        else:
            for slab in backends.module("sampling.head").slabs(tile_backend(backend), p, aligned(backend, p.weight)):
                sampler.from_summaries(p, slab, out)
    return out


def _from_op(x: Tensor, weight: Any, bias: Any, softcap: Any, tensors: Sequence[Any], *rest: Any) -> Problem:
    *numbers, support, backend = rest
    settings = Settings(*(number if t is None else t for t, number in zip(tensors, numbers, strict=True)))
    return Problem(x, weight, bias, softcap, settings, support, backend)


def _for_op(out: Sample) -> tuple[Tensor, ...]:
    return *out[:4], out.token.new_empty(0) if out.support is None else out.support


_op = ops.define(
    "sample",
    "(Tensor x, Tensor? weight, Tensor? bias, float? softcap, Tensor?[] tensors, float temperature, SymInt top_k, "
    "float top_p, float min_p, SymInt seed, SymInt offset, SymInt support, str? backend) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: _for_op(_run(_from_op(*arguments))),
    lambda *arguments: _for_op(_empty(_from_op(*arguments))),
)


def draw(p: Problem) -> Sample:
    s = p.settings
    if s.seed is None:  # drawn on the device, so that each replay of a graph draws afresh
        greedy = not isinstance(s.temperature, Tensor) and s.temperature == 0
        s = Settings(*s[:4], 0 if greedy else torch.randint(1 << 62, (), device=p.x.device), s.offset)
        p = Problem(*p[:4], s, p.support, p.backend)
    if not backends.needs_dispatcher(*p[:3]):
        return _run(p)
    tensors, numbers = [t if isinstance(t, Tensor) else None for t in s], [0 if isinstance(n, Tensor) else n for n in s]
    with torch.no_grad():
        token, logp, full_logp, kept, support = _op(*p[:4], tensors, *numbers, p.support, p.backend)
    return Sample(token, logp, full_logp, kept, support if p.support else None)
