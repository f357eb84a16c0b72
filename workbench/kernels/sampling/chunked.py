"""The PyTorch back end, for any device: a few rows at a time, with masses in fp64."""

import torch
from torch import Tensor

from workbench.kernels.logp.chunks import NARROWEST, capped, head_logits
from workbench.kernels.sampling import philox
from workbench.kernels.sampling.problem import TOP_P_SLACK, Problem, Sample, Settings, by_row

CHUNK, HEAD_CHUNK = 1 << 20, 1 << 25  # logits at once; more where each chunk reads all the weights
SPARE = 32  # candidates past the k-th, for its ties


def _filtered(z: Tensor, x: Tensor, s: Settings) -> Tensor:
    """The mask of the kept tokens, where x is the log of their mass. Only what top-k or top-p can need is sorted."""
    vocab, kept = z.shape[1], (z > -torch.inf) & (x >= s.min_p.double().log())
    k = torch.where(s.temperature == 0, 1, torch.where(s.top_k > 0, s.top_k.clamp(max=vocab), vocab))
    cutting = (k < vocab) | (s.top_p < 1)
    if not cutting.any():
        return kept
    ranked, order = z.topk(int(k[cutting].max()))
    k = k.clamp(max=ranked.shape[1])
    sums = x.gather(1, order).exp_().cumsum_(1)
    by_top_p = 1 + (sums < s.top_p.double() * TOP_P_SLACK * sums.gather(1, k - 1)).sum(1, keepdim=True)
    count = torch.where(s.top_p < 1, by_top_p.minimum(k), k)
    cut = ranked.gather(1, count - 1)
    above, ties = z > cut, z == cut
    return kept & (~cutting | above | (ties & (ties.cumsum(1) <= count - above.sum(1, keepdim=True))))


def _candidates(z: Tensor, s: Settings) -> Tensor | None:
    """The ids, ascending, of a few tokens among which each row has all that its top-k keeps. None if there are many."""
    k = torch.where(s.temperature == 0, 1, s.top_k).long()
    if (k < 1).any() or (count := int(k.max()) + SPARE) > z.shape[1] // 4:
        return None
    ranked, ids = z.topk(count)
    return None if (ranked[:, -1:] == ranked.gather(1, k - 1)).any() else ids.sort().values


def _draw(z: Tensor, s: Settings, chance: Tensor, out: Sample) -> None:
    """The settings and the results are [rows, 1]."""
    top = z.amax(1, keepdim=True)
    good = top.isfinite() & (s.temperature >= 0) & s.temperature.isfinite() & (s.top_k >= 0)
    good &= (s.top_p >= 0) & (s.top_p <= 1) & (s.min_p >= 0) & (s.min_p <= 1)
    temperature = torch.where(good & (s.temperature > 0), s.temperature, 1)
    whole = (z - top).div_(temperature).exp_().sum(1, keepdim=True)
    if (ids := _candidates(z, s)) is not None:
        z = z.gather(1, ids)
    x = (z.double() - top) / temperature
    kept = _filtered(z, x, s) & good
    sums = x.exp().where(kept, 0).cumsum_(1)
    total = sums[:, -1:]

    def ids_at(places: Tensor, found: Tensor) -> Tensor:
        return (places if ids is None else ids.gather(1, places.clamp(max=z.shape[1] - 1))).where(found, -1)

    place = torch.searchsorted(sums, chance * total, right=True).clamp_(max=z.shape[1] - 1)
    picked = x.gather(1, place).where(good, torch.nan)
    out.token.copy_(ids_at(place, good))
    out.logp.copy_(picked - total.log())
    out.full_logp.copy_(picked - whole.log())
    out.kept.copy_(kept.sum(1, keepdim=True))
    if out.support is not None:
        nth = torch.arange(out.support.shape[1], device=z.device).repeat(len(z), 1)
        out.support.copy_(ids_at(torch.searchsorted(kept.cumsum(1), nth, right=True), nth < out.kept))
    unfiltered = (s.temperature > 0) & (s.top_k == 0) & (s.top_p == 1) & (s.min_p == 0)
    out.full_logp.copy_(out.logp.where(unfiltered, out.full_logp))


def _logits(p: Problem, x: Tensor) -> Tensor:
    if p.weight is None:
        return x
    parts = [slice(start, start + NARROWEST) for start in range(0, p.vocab, NARROWEST)]  # never all weights in fp32
    return capped(torch.cat([head_logits(x, p.weight[part].float(), p.bias, part) for part in parts], 1), p.softcap)


@torch.no_grad()
def sample(p: Problem, out: Sample) -> None:
    given = (torch.as_tensor(each, dtype=torch.float32 if isinstance(each, float) else None) for each in p.settings)
    s = Settings(*(each.to(p.x.device).reshape(-1, 1).expand(p.rows, 1) for each in given))
    stream = torch.arange(1, p.rows + 1)[:, None] * (not by_row(p.settings.seed))
    chance = torch.from_numpy(philox.uniform(*(each.long().numpy(force=True) for each in (s.seed, s.offset, stream))))
    x, height = p.x.reshape(p.rows, -1), max((CHUNK if p.weight is None else HEAD_CHUNK) // p.vocab, 1)
    for first in range(0, p.rows, height):
        rows = slice(first, first + height)
        z = _logits(p, x[rows].float())
        part = Sample(*(None if t is None else t.view(p.rows, -1)[rows] for t in out))  # type: ignore[arg-type]
        _draw(z.contiguous(), Settings(*(each[rows] for each in s)), chance[rows].to(z.device), part)
