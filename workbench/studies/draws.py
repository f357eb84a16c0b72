"""Judges a sampler by its draws, against the exact distribution in fp64.

Each draw is turned into the share of the mass that comes before it, which is uniform if the sampler is right: once in
the order of the logits, and once in the order of the ids. Samplers break ties and round their cuts differently, so
those tests are over the tokens clear above the cut, and a third bounds the share of the draws that these get.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor
from torch.utils._pytree import tree_leaves

from workbench.kernels.sampling import reference
from workbench.measure import accuracy
from workbench.measure.study import Case, Contender

CELLS = 16
REJECT_BELOW = 1e-6  # a p-value; a run makes hundreds of tests
SCORE_LIMIT = 1e-4
SHOWN = 60  # ranks whose frequencies go into the record


def _uniformity(shares: Tensor) -> float:
    if len(shares) < 5 * CELLS:
        return 1.0
    counts = torch.bincount((shares * CELLS).long().clamp(0, CELLS - 1), minlength=CELLS)
    return float(stats.chisquare(counts.cpu()).pvalue)


class Draws:
    """For inputs (logits, top_k, top_p, seed) or (hidden, weight, top_k, top_p, seed), with a bias or none.

    The case may add a temperature, a min_p and a soft cap. Filters by row must be the same for all.
    A contender returns its tokens. After them may come both log-probabilities and the kept count, as in a `Sample`.
    """

    def __init__(self, case: Case, inputs: tuple[Any, ...]) -> None:
        *source, top_k, top_p, self.seed = inputs
        self.inputs, self.identical = inputs, case.get("rows") == "identical"
        if isinstance(top_k, Tensor):
            top_k, top_p = int(top_k[0]), float(top_p[0])
        z = source[0].double() if len(source) == 1 else F.linear(*(each.double() for each in source))
        min_p, softcap = case.get("min_p", 0), case.get("softcap")
        self.z = z = (z if softcap is None else softcap * torch.tanh(z / softcap)) / case.get("temperature", 1)
        draws = (4096 if z.is_cuda else 256) * (16 if self.identical else 1)
        self.calls = min(math.ceil(draws / len(z)), 512)
        # A plain GEMM rounds its logits to the inputs' type.
        rounding = 0 if len(source) == 1 else torch.finfo(source[0].dtype).eps
        self.ranked = z.sort(descending=True).values
        mass = reference.log_probabilities(z, top_k=top_k, top_p=top_p, min_p=min_p)[0].exp_()
        self.shown = mass[0].sort(descending=True, stable=True)
        last = self.ranked.gather(1, (mass > 0).sum(1, keepdim=True) - 1)
        self.clear = z > last + 2 * rounding * last.abs()
        mass.mul_(self.clear)
        self.by_rank, self.by_id = (F.pad(each.cumsum(1), (1, 0)) for each in (mass.sort(descending=True).values, mass))

        def kept_by(k: Any, change: float) -> Tensor:
            p = 1 if top_p == 1 else min(max(top_p + change, 0), 1)
            least = min_p * math.exp(-change * float(self.ranked[:, 0].abs().max().clamp(min=1)))
            kept = reference.log_probabilities(self.ranked, top_k=k, top_p=p, min_p=min(least, 1))[0]
            return kept.isfinite().sum(1, keepdim=True)

        self.fewest, self.most = kept_by(top_k, -1e-4)[:, 0], kept_by(top_k, 1e-4)[:, 0]
        with_ties = (z >= self.ranked[:, min(top_k, z.shape[1]) - 1, None]).sum(1) if top_k else 0
        lowest = self.ranked.gather(1, kept_by(with_ties, 1e-3 + 4 * rounding) - 1)
        self.lowest = lowest - 2 * rounding * lowest.abs()
        sums = (self.ranked - self.ranked[:, :1]).exp_().cumsum_(1)
        clear_mass = F.pad(sums, (1, 0)).gather(1, self.clear.sum(1, keepdim=True))
        counts = (z >= self.lowest).sum(1, keepdim=True), kept_by(top_k, -1e-3 - 4 * rounding)
        self.clear_shares = [float((clear_mass / sums.gather(1, count - 1)).clamp(max=1).mean()) for count in counts]

    def _tokens(self, contender: Contender) -> Tensor:
        """[rows, calls], each call with seeds of its own."""
        seeds = (self.seed + (call + 1) * 0x9E3779B9 for call in range(self.calls))
        return torch.stack([tree_leaves(contender(*self.inputs[:-1], seed))[0].long() for seed in seeds], 1)

    def _fit(self, tokens: Tensor) -> float:
        """The lowest of the tests' p-values."""
        negated, within = -self.z.gather(1, tokens), torch.rand(tokens.shape, dtype=torch.float64, device=tokens.device)
        ranks = [torch.searchsorted(-self.ranked, negated, right=right) for right in (False, True)]
        clear = self.clear.gather(1, tokens)
        shares = [
            (sums.gather(1, before).lerp(sums.gather(1, after), within) / sums[:, -1:])[clear]
            for sums, (before, after) in ((self.by_rank, ranks), (self.by_id, (tokens, tokens + 1)))
        ]
        count, (least, most) = int(clear.sum()), self.clear_shares
        tails = stats.binom.cdf(count, clear.numel(), least), stats.binom.sf(count - 1, clear.numel(), most)
        return min(*map(_uniformity, shares), *map(float, tails))

    def _scores(self, token: Tensor, logp: Tensor, full_logp: Tensor, kept: Tensor) -> dict[str, Any]:
        """Rounding can move the cut by a token, so `logp` is held to the count that came with it."""
        if not ((self.fewest <= kept) & (kept <= self.most)).all():
            return {"reason": "its count of kept tokens is not that of the filters"}
        sums, picked = self.ranked.logcumsumexp(1), self.z.gather(1, token.long()[:, None])[:, 0]
        exact = {"logp": picked - sums.gather(1, kept.long()[:, None] - 1)[:, 0], "full_logp": picked - sums[:, -1]}
        given = zip(exact.items(), (logp, full_logp), strict=True)
        errors = {name: accuracy.error(actual, expected)._asdict() for (name, expected), actual in given}
        worst = max(each["largest"] for each in errors.values())
        found: dict[str, Any] = {"errors": errors}
        return found | ({"reason": f"a log-probability is off by {worst:.3g}"} if worst > SCORE_LIMIT else {})

    def _frequencies(self, tokens: Tensor) -> dict[str, list[float]]:
        exact, order = (each[:SHOWN] for each in self.shown)
        drawn = torch.bincount(tokens.flatten(), minlength=self.z.shape[1])[order] / tokens.numel()
        return {"drawn": drawn.tolist(), "exact": exact.tolist()}

    def judge_tokens(self, contender: Contender, results: list[list[Tensor]]) -> dict[str, Any]:
        if any(not each or each[0].shape != self.seed.shape or each[0].is_floating_point() for each in results):
            return {"reason": f"its first result must be integer tokens of shape {tuple(self.seed.shape)}"}
        tokens = self._tokens(contender)
        every = torch.cat([tokens, *(each[0].long()[:, None] for each in results)], 1)
        inside = every.clamp(0, self.z.shape[1] - 1)
        if outside := int(((every != inside) | (self.z.gather(1, inside) < self.lowest)).sum()):
            return {"reason": f"{outside} of {every.numel()} draws are tokens that the filters leave out"}
        found: dict[str, Any] = {"draws": tokens.numel(), "p_value": self._fit(tokens)}
        if found["p_value"] < REJECT_BELOW:
            found["reason"] = f"its {tokens.numel()} draws fail the distribution test (p = {found['p_value']:.1e})"
        return found | (self._frequencies(tokens) if self.identical else {})

    def __call__(self, contender: Contender, results: list[list[Tensor]]) -> dict[str, Any]:
        found = self.judge_tokens(contender, results)
        return found | (self._scores(*results[1][:4]) if "reason" not in found and len(results[1]) >= 4 else {})


class Gap(Draws):
    """For contenders that return the tokens, the sampler's log-probabilities and the trainer's."""

    def __call__(self, contender: Contender, results: list[list[Tensor]]) -> dict[str, Any]:
        _, sampler, trainer = results[1]
        gap = (sampler.double() - trainer).abs().nan_to_num(math.inf)
        found = {"largest": gap.max().item(), "mean": gap.mean().item(), "same_bits": (gap == 0).double().mean().item()}
        return self.judge_tokens(contender, results) | {"gap": found}
