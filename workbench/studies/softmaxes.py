"""Heads and hidden states with a softmax of a chosen shape: as peaked as a model's, or hard to screen.

Each takes Gaussian hidden states and a Gaussian head whose logits have a standard deviation of 1, and reshapes them.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from workbench.measure.study import Case

Shape = Callable[[Tensor, Tensor], None]
PEAKED = "peaked"
LOGITS = 1 << 26  # that are drawn from at once


def _peaked(hidden: Tensor, weight: Tensor) -> None:
    """Each row's logits get a standard deviation of 4.5 to 7.5. One row in 50 gets 2, which is too flat to screen."""
    spread = torch.empty_like(hidden[:, :1]).uniform_(4.5, 7.5)
    spread[::50] = 2
    hidden *= spread


def _flat(hidden: Tensor, weight: Tensor) -> None:
    hidden *= torch.empty_like(hidden[:, :1]).uniform_(0, 1)


def _crowd(hidden: Tensor, weight: Tensor, tokens: int, leaders: int, lead: float) -> None:
    """So many tokens are near copies of one, with a logit near 20 in every row. The `leaders` lie `lead` above them."""
    direction = torch.nn.functional.normalize(torch.randn_like(weight[0]), dim=0)
    hidden.mul_(2).addr_(10 - hidden @ direction, direction)
    chosen = torch.randperm(len(weight), device=weight.device)
    crowd, ahead = chosen[: min(tokens, len(weight) // 2)], chosen[len(weight) - leaders :]
    weight[crowd] = weight[crowd] / 50 + 2 * direction
    weight[ahead] = weight[ahead] / 4 + (2 + lead / 10) * direction


def _outliers(hidden: Tensor, weight: Tensor, in_hidden: float, in_head: float) -> None:
    """Four channels are scaled."""
    _peaked(hidden, weight)
    channels = torch.randperm(hidden.shape[1], device=hidden.device)[:4]
    hidden[:, channels] *= in_hidden
    weight[:, channels] *= in_head


def _few_channels(hidden: Tensor, weight: Tensor) -> None:
    """The outliers then make up nearly all of each logit, whose errors do not average out over the channels."""
    _outliers(hidden, weight, 1000, 1)
    hidden *= 6 * hidden.shape[1] ** 0.5 / hidden.norm(dim=1, keepdim=True)


HARD: dict[str, Shape] = {
    "flat": _flat,
    "3,000 near-equal best tokens": functools.partial(_crowd, tokens=3000, leaders=0, lead=0),
    "3,000 near-equal tokens under 1": functools.partial(_crowd, tokens=3000, leaders=1, lead=9),
    "3,000 near-equal tokens under 30": functools.partial(_crowd, tokens=3000, leaders=30, lead=5),
    "100 near-equal tokens under 5": functools.partial(_crowd, tokens=100, leaders=5, lead=5),
    "600 candidates": functools.partial(_crowd, tokens=0, leaders=600, lead=0),
    "hidden channels × 1,000": functools.partial(_outliers, in_hidden=1000, in_head=1),
    "the same, scaled back to peaked rows": _few_channels,
    "hidden channels × 1,000, the head's ÷ 1,000": functools.partial(_outliers, in_hidden=1000, in_head=1e-3),
    "head channels × 1,000": functools.partial(_outliers, in_hidden=1, in_head=1000),
}


def drawn_targets(hidden: Tensor, weight: Tensor) -> Tensor:
    """From each row's own softmax, as a rollout's are."""
    slabs = hidden.split(max(LOGITS // len(weight), 1))
    return torch.cat([(slab @ weight.T).softmax(1, torch.float32).multinomial(1)[:, 0] for slab in slabs])


def inputs(case: Case, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """`case["softmax"]` is PEAKED or a key of HARD, for which every eighth target is uniform."""
    hidden = torch.randn(case["tokens"], case["hidden"], device=device)
    weight = torch.randn(case["vocab"], case["hidden"], device=device) / case["hidden"] ** 0.5
    (HARD | {PEAKED: _peaked})[case["softmax"]](hidden, weight)
    hidden, weight = (x.to(getattr(torch, case["dtype"])) for x in (hidden, weight))
    target = drawn_targets(hidden, weight)
    if case["softmax"] in HARD:
        target[::8].random_(len(weight))
    return hidden, weight, target
