"""The PyTorch back end, for any device: fp32 logits, a chunk of the vocabulary at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.kernels.logp.problem import Gradients, Problem, Scores, Upstream, as_rows

LOWEST = torch.finfo(torch.float32).min
CHUNK_BYTES = 4 << 20  # a larger chunk falls out of the caches
NARROWEST = 512  # fewer columns starve the products


class _Rows(NamedTuple):
    """The rows that are scored."""

    place: Tensor  # among all rows
    target: Tensor
    temperature: Tensor  # [rows, 1]
    hidden: Tensor | None  # fp32


def _live(p: Problem) -> _Rows:
    target = p.target.flatten().long()
    given = torch.full_like(target, p.temperature, dtype=torch.float32) if p.temperatures is None else p.temperatures
    temperature = given.flatten().masked_fill(given.flatten() == 0, 1)
    valid = (target >= 0) & (target < p.vocab) & (temperature > 0) & temperature.isfinite()
    place = (valid & (target != p.ignore_index)).nonzero()[:, 0]
    hidden = None if p.weight is None else p.x.reshape(p.rows, -1)[place].float()
    return _Rows(place, target[place], temperature[place, None], hidden)


def _chunks(p: Problem, rows: _Rows) -> Iterator[tuple[slice, Tensor, Tensor | None, tuple[Tensor, Tensor]]]:
    """Yields the columns, their capped logits, their fp32 weights, and where the targets are among them."""
    depth = 0 if p.weight is None else p.weight.shape[1]
    width = max(CHUNK_BYTES // 4 // max(p.rows, depth), NARROWEST)
    for start in range(0, p.vocab, width):
        columns, weight = slice(start, start + width), None
        if p.weight is None or rows.hidden is None:
            z = as_rows(p.x)[..., columns].reshape(p.rows, -1).index_select(0, rows.place).float()
        else:
            weight = p.weight[columns].float()
            with torch.autocast(p.x.device.type, enabled=False):
                z = rows.hidden @ weight.T
            if p.bias is not None:
                z += p.bias[columns]
        if p.softcap is not None:
            z.div_(p.softcap).tanh_().mul_(p.softcap)
        here = ((rows.target >= start) & (rows.target < start + width)).nonzero()[:, 0]
        yield columns, z, weight, (here, rows.target[here] - start)


def forward(p: Problem, scores: Scores) -> None:
    rows = _live(p)
    # A column a chunk, and one for the target. It stays out of the sums, so that 1 - p keeps its digits near p = 1.
    picked = torch.empty_like(rows.temperature)
    tops, totals, moments = [picked], [torch.ones_like(picked)], [torch.zeros_like(picked)]
    for _, z, _, targets in _chunks(p, rows):
        picked[targets[0], 0] = z[targets]
        z[targets] = -torch.inf
        tops.append(z.amax(1, keepdim=True).clamp(min=LOWEST))
        x = z.sub_(tops[-1]).div_(rows.temperature)
        e = x.exp() if p.entropy else x.exp_()
        totals.append(e.sum(1, keepdim=True))
        moments.append(x.clamp_(min=LOWEST).mul_(e).sum(1, keepdim=True) if p.entropy else moments[0])

    each_top, total, moment = torch.cat(tops, 1), torch.cat(totals, 1), torch.cat(moments, 1)
    top = each_top.amax(1, keepdim=True)
    shift = (each_top - top) / rows.temperature
    mass = shift.exp() * total
    others = mass[:, 1:].sum(1, keepdim=True)
    log_sum = torch.where(picked == top, others.log1p(), (others + mass[:, :1]).log())
    entropy = log_sum - (shift.exp() * moment + mass * shift.clamp(min=LOWEST)).sum(1, keepdim=True) / log_sum.exp()
    scores.stats[rows.place, :4] = torch.cat([top, log_sum, others / log_sum.exp(), entropy], 1)
    for out, values in (scores.logp, shift[:, :1] - log_sum), (scores.entropy, entropy):
        if out is not None:
            out.fill_(torch.nan).masked_fill_(p.target == p.ignore_index, 0).view(-1)[rows.place] = values[:, 0]


def backward(
    p: Problem, stats: Tensor, kept: Tensor | None, upstream: Upstream, gradients: Gradients, live: int | None
) -> None:
    rows = _live(p)
    top, log_sum, miss, entropy = stats[rows.place, :4].split(1, 1)
    of_logp = upstream.logp.view(-1, 1)[rows.place] / rows.temperature
    of_x = None if gradients.x is None else gradients.x.zero_().view(p.rows, -1)
    of_hidden = None if rows.hidden is None or of_x is None else torch.zeros_like(rows.hidden)
    for columns, z, weight, targets in _chunks(p, rows):
        cap_slope = None if p.softcap is None else 1 - (z / p.softcap).square_()
        log_p = z.sub_(top).div_(rows.temperature).sub_(log_sum)
        of_z = (log_p.exp_() if upstream.entropy is None else log_p.exp()).mul_(-of_logp)
        of_z[targets] = (of_logp * miss)[targets[0], 0]
        if upstream.entropy is not None:
            of_entropy = upstream.entropy.view(-1, 1)[rows.place] / rows.temperature
            of_z -= log_p.exp().mul_(log_p.clamp_(min=LOWEST).add_(entropy)).mul_(of_entropy)
        if cap_slope is not None:
            of_z *= cap_slope
        if weight is None and of_x is not None:
            of_x[:, columns].index_copy_(0, rows.place, of_z.to(of_x.dtype))
        if weight is not None and of_hidden is not None:
            of_hidden.addmm_(of_z, weight)
        if rows.hidden is not None and gradients.weight is not None:
            with torch.autocast(p.x.device.type, enabled=False):
                gradients.weight[columns] = of_z.T @ rows.hidden
        if gradients.bias is not None:
            gradients.bias[columns] = of_z.sum(0)
    if of_x is not None and of_hidden is not None:
        of_x[rows.place] = of_hidden.to(of_x.dtype)
