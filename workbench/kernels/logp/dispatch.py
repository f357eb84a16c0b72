"""Allocates a pass's results, and has a back end fill them."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from workbench.kernels import backends
from workbench.kernels.logp import ranks
from workbench.kernels.logp.problem import STATS, Gradients, Problem, Scores, Upstream
from workbench.kernels.logp.screened.kept import elements as screened_elements
from workbench.kernels.logp.workspace import kept_elements

AnyProblem = TypeVar("AnyProblem", bound=Any)  # this family's, or the sampler's
LARGEST_COPY = 256 << 20  # bytes of a head


def unfit_for_hopper(weight: Tensor) -> str | None:
    if weight.dtype == torch.float32:
        return "needs bf16 or fp16, got torch.float32"
    if weight.nbytes > LARGEST_COPY and not backends.in_whole_rows(weight):
        return (
            f"needs each row of so large a weight contiguous and on a 16-byte boundary, got strides {weight.stride()}"
        )
    return None


def aligned(backend: str, weight: Tensor) -> Tensor:
    """The head itself, or a copy if the Hopper kernel cannot read it."""
    if backend != "hopper" or backends.in_whole_rows(weight):
        return weight
    return backends.module("logp.rows").padded_copy(weight)


def by_rows(p: AnyProblem) -> AnyProblem:
    """With a copy of transposed logits. A kernel that walks a row would use one value of each line that it reads."""
    if p.x.ndim == 2 and p.x.stride(0) == 1 and p.x.stride(1) != 1:
        return p._replace(x=backends.module("logp.rows").padded_copy(p.x))
    return p


def tile_backend(backend: str) -> ModuleType:
    """The module that does the job of tiles.py."""
    return backends.module("logp.hopper" if backend == "hopper" else "logp.portable")


def _run(half: str, p: Problem, *arguments: object) -> None:
    if p.group is not None and p.rows:
        getattr(ranks, half)(functools.partial(run_here, half), p, *arguments)
    else:
        run_here(half, p, *arguments)


def run_here(half: str, p: Problem, *arguments: object) -> None:
    """A pass over this rank's rows of the head alone."""
    backend = backends.choose(p.backend, p.x.device, None if p.weight is None else unfit_for_hopper(p.weight))
    if p.rows == 0:
        return
    with backends.on_device_of(p.x):
        if p.weight is not None and p.support is None and (weight := aligned(backend, p.weight)) is not p.weight:
            p = p._replace(weight=weight)
        if backend == "torch":
            getattr(backends.module("logp.screened.chunked" if p.screened else "logp.chunked"), half)(p, *arguments)
        elif p.screened:
            getattr(backends.module(f"logp.screened.{half}"), half)(backend, p, *arguments)
        elif p.support is not None:
            getattr(backends.module(f"logp.support_{half}"), half)(p, *arguments)
        elif p.weight is None:  # memory bounds it, so Triton is the tuned path on Hopper too
            getattr(backends.module("logp.from_logits"), half)(by_rows(p), *arguments)
        else:
            getattr(backends.module(f"logp.linear_{half}"), half)(tile_backend(backend), p, *arguments)


def empty_scores(p: Problem) -> Scores:
    logp = torch.empty_like(p.target, dtype=torch.float32)
    kept = screened_elements(p) if p.screened else kept_elements(p)
    return Scores(
        logp,
        torch.empty_like(logp) if p.entropy else None,
        logp.new_empty((p.rows, STATS)),
        None if kept is None else (p.x if p.support is None and not p.screened else logp).new_empty(kept),
    )


def empty_gradients(p: Problem, wanted: Sequence[bool]) -> Gradients:
    inputs = zip((p.x, p.weight, p.bias), wanted, strict=True)
    return Gradients(*(t.new_empty(t.shape) if t is not None and want else None for t, want in inputs))


def forward(p: Problem) -> Scores:
    scores = empty_scores(p)
    _run("forward", p, scores)
    return scores


def backward(
    p: Problem, stats: Tensor, kept: Tensor | None, upstream: Upstream, wanted: Sequence[bool], live: int | None
) -> Gradients:
    """`live` counts the rows that have a gradient. In a graph it is unknown."""
    gradients = empty_gradients(p, wanted)
    if p.rows == 0 or live == 0:
        return Gradients(*(None if gradient is None else gradient.zero_() for gradient in gradients))
    _run("backward", p, stats, kept, upstream, gradients, live)
    return gradients
