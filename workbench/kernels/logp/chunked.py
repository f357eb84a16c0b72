"""The PyTorch back end, for any device: both passes over the chunks of chunks.py."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from workbench.kernels.logp.chunks import Chunk, Rows, chunks, live_rows
from workbench.kernels.logp.problem import LOWEST, SHIFT, Gradients, Problem, Scores, Upstream

Source = Callable[[Problem, Rows], Iterator[Chunk]]


def forward(p: Problem, scores: Scores, source: Source = chunks) -> None:
    rows = live_rows(p)
    # A column a chunk, and one for the target. It stays out of the sums, so that 1 - p keeps its digits near p = 1.
    picked = torch.full_like(rows.temperature, -torch.inf)
    tops, totals, moments = [picked], [torch.ones_like(picked)], [torch.zeros_like(picked)]
    for z, *_, targets in source(p, rows):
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
    if rows.support is not None:
        others.masked_fill_((others == 0) & picked.isneginf(), 1)  # an empty support gives -inf too
    log_sum = torch.where(picked == top, others.log1p(), (others + mass[:, :1]).log())
    entropy = log_sum - (shift.exp() * moment + mass * shift.clamp(min=LOWEST)).sum(1, keepdim=True) / log_sum.exp()
    scores.stats[rows.place, :SHIFT] = torch.cat([top, log_sum, picked, others / log_sum.exp(), entropy], 1)
    for out, values in (scores.logp, shift[:, :1] - log_sum), (scores.entropy, entropy):
        if out is not None:
            out.fill_(torch.nan).masked_fill_(p.target == p.ignore_index, 0).view(-1)[rows.place] = values[:, 0]


class _Sums:
    """The gradients, from those of each chunk's logits."""

    def __init__(self, p: Problem, rows: Rows, gradients: Gradients) -> None:
        self.rows, self.gradients = rows, gradients
        self.of_x = None if gradients.x is None else gradients.x.zero_().view(p.rows, -1)
        self.of_hidden = None if rows.hidden is None or self.of_x is None else torch.zeros_like(rows.hidden)
        # A token can be in several chunks of a support, so its gradients are summed in fp32 first.
        self.tokens = None if rows.support is None or rows.hidden is None else rows.support[rows.support >= 0].unique()
        self.of_weight, self.of_bias = (
            g
            if g is None or self.tokens is None
            else g.new_zeros((len(self.tokens), *g.shape[1:]), dtype=torch.float32)
            for g in gradients[1:]
        )

    def add_columns(self, chunk: Chunk, of_z: Tensor) -> None:
        if chunk.weight is None and self.of_x is not None:
            self.of_x[:, chunk.columns].index_copy_(0, self.rows.place, of_z.to(self.of_x.dtype))
        if chunk.weight is not None and self.of_hidden is not None:
            self.of_hidden.addmm_(of_z, chunk.weight)
        if self.rows.hidden is not None and self.of_weight is not None:
            self.of_weight[chunk.columns] = of_z.T @ self.rows.hidden
        if self.of_bias is not None:
            self.of_bias[chunk.columns] = of_z.sum(0)

    def add_ids(self, chunk: Chunk, ids: Tensor, of_z: Tensor) -> None:
        row, place = (ids >= 0).nonzero().T
        token, entry = ids[row, place], of_z[row, place]
        if chunk.weight is None and self.of_x is not None:
            self.of_x[self.rows.place[row], token] = entry.to(self.of_x.dtype)
        if chunk.weight is not None and self.of_hidden is not None:
            self.of_hidden += (of_z[:, None] @ chunk.weight)[:, 0]
        if self.tokens is not None and self.rows.hidden is not None:
            at = (torch.searchsorted(self.tokens, token),)
            if self.of_weight is not None:
                self.of_weight.index_put_(at, entry[:, None] * self.rows.hidden[row], accumulate=True)
            if self.of_bias is not None:
                self.of_bias.index_put_(at, entry, accumulate=True)

    def finish(self) -> None:
        if self.of_x is not None and self.of_hidden is not None:
            self.of_x[self.rows.place] = self.of_hidden.to(self.of_x.dtype)
        for out, sums in zip(self.gradients[1:], (self.of_weight, self.of_bias), strict=True):
            if self.tokens is not None and out is not None and sums is not None:
                out.zero_()[self.tokens] = sums.to(out.dtype)


def backward(
    p: Problem, stats: Tensor, kept: Tensor | None, upstream: Upstream, gradients: Gradients, live: int | None,
    source: Source = chunks,
) -> None:  # fmt: skip
    rows = live_rows(p)
    top, log_sum, picked, miss, entropy = stats[rows.place, :SHIFT].split(1, 1)
    of_logp = upstream.logp.view(-1, 1)[rows.place] / rows.temperature
    if rows.support is not None:
        of_logp.masked_fill_(picked.isneginf(), 0)
    sums = _Sums(p, rows, gradients)
    for chunk in source(p, rows):
        cap_slope = None if p.softcap is None else 1 - (chunk.z / p.softcap).clamp_(min=-1).square_()
        log_p = chunk.z.sub_(top).div_(rows.temperature).sub_(log_sum)
        of_z = (log_p.exp_() if upstream.entropy is None else log_p.exp()).mul_(-of_logp)
        of_z[chunk.targets] = (of_logp * miss)[chunk.targets[0], 0]
        if upstream.entropy is not None:
            of_entropy = upstream.entropy.view(-1, 1)[rows.place] / rows.temperature
            of_z -= log_p.exp().mul_(log_p.clamp_(min=LOWEST).add_(entropy)).mul_(of_entropy)
        if cap_slope is not None:
            of_z *= cap_slope
        with torch.autocast(p.x.device.type, enabled=False):
            sums.add_columns(chunk, of_z) if chunk.ids is None else sums.add_ids(chunk, chunk.ids, of_z)
    sums.finish()
