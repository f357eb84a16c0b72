"""Both passes over a head that is split among ranks. Any back end runs a rank's part as an ordinary problem.

Where another rank has the target, this one scores its own first token in its place. The ranks then add up their
softmax sums, and write the whole row's back into `stats`. A target's gradient is 1 - p and any other token's is -p,
so with -p stored as its MISS, the stand-in gets the right one.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from workbench.kernels.logp.chunks import row_settings
from workbench.kernels.logp.problem import (
    ENTROPY,
    LOG_SUM,
    LOWEST,
    MISS,
    PICKED,
    SHIFT,
    TOP,
    WHOLE_PICKED,
    Gradients,
    Problem,
    Scores,
    Upstream,
)

SKIPPED = -1  # the `ignore_index` of a rank's part, since the caller's may be a token id


class _Part(NamedTuple):
    group: Any
    problem: Problem  # in this rank's own ids
    live: Tensor  # [rows]: whether the row is scored at all
    owned: Tensor  # and whether its target is here
    temperature: Tensor


def _part(p: Problem) -> _Part:
    assert p.spans is not None and p.group is not None
    group = dist.distributed_c10d._resolve_process_group(p.group)  # type: ignore[arg-type]
    start, size, _, _, vocab = p.spans[group.rank()]
    live, target, temperature = row_settings(p, vocab)

    def local(ids: Tensor) -> Tensor:
        return (ids := ids - start).where((ids >= 0) & (ids < size), -1)

    own = local(target)
    stand_in = own.clamp(min=0).where(live & (size > 0), SKIPPED).view(p.target.shape)
    support = None if p.support is None else local(p.support).sort(-1).values  # the padding has moved
    problem = p._replace(target=stand_in, ignore_index=SKIPPED, support=support)
    return _Part(group, problem, live, live & (own >= 0), temperature)


def forward(run: Callable[..., None], p: Problem, scores: Scores) -> None:
    """Four numbers a row are exchanged. The sums are in fp64, where the order of the ranks hardly shows."""
    group, problem, live, owned, temperature = _part(p)
    run(problem, scores)
    mine, stats = scores.stats.double().unbind(1), scores.stats.T
    empty = (mine[TOP] == LOWEST) & ~mine[LOG_SUM].isnan()  # every logit here is -inf
    counts = (problem.target.view(-1) != SKIPPED) & ~empty
    peaks = torch.stack([stats[TOP].where(counts, LOWEST), stats[PICKED].where(owned, -math.inf)])
    dist.all_reduce(peaks, dist.ReduceOp.MAX, group)
    top, picked = peaks.double()

    shift = (mine[TOP] - top) / temperature
    mass = (log_mass := shift + mine[LOG_SUM]).exp()
    mean_logit = log_mass - mine[ENTROPY] if p.entropy else 0
    sums = torch.stack([mass * mine[MISS].where(owned, 1), mass * mean_logit]).where(counts, 0)
    dist.all_reduce(sums, group=group)
    others, moment = sums  # as in softmax.py, the target stays out of the first
    if p.support is not None:
        others = others.masked_fill((others == 0) & picked.isneginf(), 1)  # an empty support gives -inf too
    chosen = (picked - top) / temperature
    total = others + chosen.exp()
    log_sum = others.log1p().where(chosen == 0, total.log())
    entropy = log_sum - moment / total

    stats[TOP], stats[LOG_SUM], stats[ENTROPY], stats[WHOLE_PICKED] = top, log_sum, entropy, picked
    stats[MISS] = others.where(owned, -((mine[PICKED] - top) / temperature).exp()) / total
    stats[SHIFT] += shift * math.log2(math.e)
    stats[PICKED].clamp_(min=LOWEST)  # a stand-in outside the support must not cancel the row's gradient
    blank = torch.where(p.target.view(-1) == p.ignore_index, 0, math.nan)
    for out, values in (scores.logp, chosen - log_sum), (scores.entropy, entropy):
        if out is not None:
            out.view(-1).copy_(values.where(live, blank))


def backward(
    run: Callable[..., None], p: Problem, stats: Tensor, kept: Tensor | None, upstream: Upstream, gradients: Gradients,
    live: int | None,
) -> None:  # fmt: skip
    """The ranks' shares of the hidden gradient largely cancel, so they are added in fp32."""
    part = _part(p)
    if p.support is not None:
        outside = stats[:, WHOLE_PICKED].isneginf().view(p.target.shape)
        upstream = upstream._replace(logp=upstream.logp.masked_fill(outside, 0))
    share = None if gradients.x is None else torch.empty_like(gradients.x, dtype=torch.float32)
    run(part.problem, stats, kept, upstream, gradients._replace(x=share), live)
    if gradients.x is not None and share is not None:
        dist.all_reduce(share, group=part.group)
        gradients.x.copy_(share)
