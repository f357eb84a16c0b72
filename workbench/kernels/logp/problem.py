"""One checked call of `linear_logp` or `logp`, and the tensors that pass between its two halves."""

from typing import NamedTuple

import torch
from torch import Tensor

LOWEST = torch.finfo(torch.float32).min
UNSORTED = 512  # ids of a support that a program compares itself
STATS = 8  # floats a row that the forward pass leaves for the backward pass
# The highest logit; the log of the sum of exponentials below it; the target's logit; 1 - p; the entropy; the origin of
# the kept exponentials less TOP, in bits; and with a split head, the target's logit on whichever rank has it.
TOP, LOG_SUM, PICKED, MISS, ENTROPY, SHIFT, WHOLE_PICKED = range(7)


class Problem(NamedTuple):
    x: Tensor  # hidden [..., H], or logits [..., V] where there is no weight
    weight: Tensor | None  # [V, H]
    bias: Tensor | None  # [V]
    target: Tensor  # [...], contiguous
    temperatures: Tensor | None  # [...], contiguous fp32; replaces `temperature`
    support: Tensor | None  # [..., K], contiguous. Each row is in ascending order if K is above UNSORTED
    spans: Tensor | None  # where the head is split: see spans.py. `weight` and `bias` are then this rank's rows
    temperature: float
    softcap: float | None
    ignore_index: int
    entropy: bool
    workspace: int  # bytes
    screened: bool
    differentiable: bool  # whether a backward pass can follow
    backend: str | None  # None picks among the GPU back ends
    group: str | None  # the name of the ranks' group, which a custom op can take

    @property
    def vocab(self) -> int:
        return self.x.shape[-1] if self.weight is None else self.weight.shape[0]

    @property
    def rows(self) -> int:
        return self.target.numel()


class Scores(NamedTuple):
    """What a back end's forward pass fills in."""

    logp: Tensor  # [...]
    entropy: Tensor | None  # [...]
    stats: Tensor  # [rows, STATS]
    kept: Tensor | None  # flat; see workspace.py


class Upstream(NamedTuple):
    logp: Tensor  # [...], contiguous
    entropy: Tensor | None


class Gradients(NamedTuple):
    """What a back end's backward pass fills in: contiguous, and None where no gradient is wanted."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def as_rows(x: Tensor) -> Tensor:
    """Views [..., D] as [outer, inner, D], which covers `x[:, :-1]`. Only rows that need three strides are copied."""
    *shape, depth = x.shape
    levels: list[tuple[int, int]] = []
    for size, stride in zip(shape, x.stride(), strict=False):
        if levels and levels[-1][1] == size * stride:
            levels[-1] = (levels[-1][0] * size, stride)
        elif size != 1:
            levels.append((size, stride))
    if len(levels) > 2:
        return x.reshape(1, -1, depth)
    inner, inner_stride = levels.pop() if levels else (1, x.stride(-2) if shape else depth)
    outer, outer_stride = levels.pop() if levels else (1, 0)
    return x.as_strided((outer, inner, depth), (outer_stride, inner_stride, x.stride(-1)))
