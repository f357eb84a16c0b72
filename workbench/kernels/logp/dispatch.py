"""Allocates a pass's results, and has a back end fill them."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from workbench.kernels.logp.problem import STATS, Gradients, Problem, Scores, Upstream
from workbench.kernels.logp.workspace import kept_elements


@functools.cache
def _module(name: str) -> ModuleType:
    """Triton and the CUDA bindings load on first use: they are slow to import, and the CPU needs neither."""
    return importlib.import_module(f".{name}", __package__)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)


def _not_hopper(p: Problem) -> str | None:
    if not is_hopper(p.x.device):
        return f"needs a Hopper GPU, got {torch.cuda.get_device_name(p.x.device) if p.x.is_cuda else p.x.device}"
    if p.weight is None:
        return None
    if p.weight.dtype == torch.float32:
        return "needs bf16 or fp16, got torch.float32"
    pitch, step = p.weight.stride()
    if step != 1 or pitch % 8 or pitch < p.weight.shape[1] or p.weight.data_ptr() % 16:
        return f"needs each row of weight contiguous and on a 16-byte boundary, got strides {(pitch, step)}"
    return None


def choose(p: Problem) -> str:
    """The back end that runs this call. Raises if the one asked for cannot."""
    if p.backend is None:
        return "triton" if _not_hopper(p) else "hopper"
    if p.backend == "hopper" and (reason := _not_hopper(p)):
        raise ValueError(f"backend 'hopper' {reason}")
    if (
        p.backend == "triton"
        and not p.x.is_cuda
        and not importlib.import_module("workbench.kernels.launch").INTERPRETED
    ):
        raise ValueError(f"backend 'triton' needs a GPU or TRITON_INTERPRET=1, got {p.x.device}")
    return p.backend


def _run(half: str, p: Problem, *arguments: object) -> None:
    backend = choose(p)
    if p.rows == 0:
        return
    with torch.cuda._DeviceGuard(p.x.device.index if p.x.is_cuda else -1):
        if backend == "torch":
            getattr(_module("chunked"), half)(p, *arguments)
        elif p.weight is None:  # memory bounds it, so Triton is the tuned path on Hopper too
            getattr(_module("from_logits"), half)(p, *arguments)
        else:
            tiles = _module("hopper" if backend == "hopper" else "portable")
            getattr(_module(f"linear_{half}"), half)(tiles, p, *arguments)


def empty_scores(p: Problem) -> Scores:
    logp, kept = torch.empty_like(p.target, dtype=torch.float32), kept_elements(p)
    return Scores(
        logp,
        torch.empty_like(logp) if p.entropy else None,
        logp.new_empty((p.rows, STATS)),
        None if kept is None else p.x.new_empty(kept),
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
