"""Judges a sampler by its draws, against the exact distribution in fp64.

Each draw is turned into the share of the mass that comes before it, which is uniform if the sampler is right: once in
the order of the logits, and once in the order of the ids. Samplers break ties and round their cuts differently, so
the tokens at the cut are allowed, and left out of the second test.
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
    """For inputs (logits, top_k, top_p, seed) or (hidden, weight, top_k, top_p, seed).

    A contender returns its tokens. After them may come both log-probabilities and the kept count, as in a `Sample`.
    """

    def __init__(self, case: Case, inputs: tuple[Any, ...]) -> None:
        *source, top_k, top_p, self.seed = inputs
        self.inputs, self.identical = inputs, case.get("rows") == "identical"
        self.z = z = source[0].double() if len(source) == 1 else F.linear(source[0].double(), source[1].double())
        draws = (4096 if z.is_cuda else 256) * (16 if self.identical else 1)
        self.calls = min(math.ceil(draws / len(z)), 512)
        # A plain GEMM rounds its logits to the inputs' type.
        rounding = 0 if len(source) == 1 else torch.finfo(source[0].dtype).eps
        self.ranked = z.sort(descending=True).values
        mass = reference.log_probabilities(z, top_k=top_k, top_p=top_p)[0].exp_()
        by_rank = mass.sort(descending=True).values
        self.by_rank = F.pad(by_rank.cumsum(1), (1, 0))
        last = self.ranked.gather(1, (mass > 0).sum(1, keepdim=True) - 1)
        self.clear = z > last + 2 * rounding * last.abs()
        self.by_id = F.pad(mass.mul_(self.clear).cumsum(1), (1, 0))

        def kept_by(k: Any, p: float) -> Tensor:
            return reference.log_probabilities(self.ranked, top_k=k, top_p=min(p, 1))[0].isfinite().sum(1)

        with_ties = (z >= self.ranked[:, min(top_k, z.shape[1]) - 1, None]).sum(1) if top_k else 0
        self.fewest, self.most = kept_by(top_k, top_p - 1e-4 * (top_p < 1)), kept_by(top_k, top_p + 1e-4)
        lowest = self.ranked.gather(1, kept_by(with_ties, top_p + 1e-3 + 4 * rounding)[:, None] - 1)
        self.lowest = lowest - 2 * rounding * lowest.abs()

    def _tokens(self, contender: Contender) -> Tensor:
        """[rows, calls], each call with seeds of its own."""
        seeds = (self.seed + (call + 1) * 0x9E3779B9 for call in range(self.calls))
        return torch.stack([tree_leaves(contender(*self.inputs[:-1], seed))[0].long() for seed in seeds], 1)

    def _fit(self, tokens: Tensor) -> float:
        """The lower of the two tests' p-values."""
        negated, within = -self.z.gather(1, tokens), torch.rand(tokens.shape, dtype=torch.float64, device=tokens.device)
        places = (torch.searchsorted(-self.ranked, negated, right=right) for right in (False, True))
        before, after = (self.by_rank.gather(1, place) for place in places)
        by_id = self.by_id.gather(1, tokens).lerp(self.by_id.gather(1, tokens + 1), within) / self.by_id[:, -1:]
        return min(_uniformity(before.lerp(after, within).flatten()), _uniformity(by_id[self.clear.gather(1, tokens)]))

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
        order = self.z[0].sort(descending=True, stable=True).indices[:SHOWN]
        drawn = torch.bincount(tokens.flatten(), minlength=self.z.shape[1])[order] / tokens.numel()
        return {"drawn": drawn.tolist(), "exact": self.by_rank[0].diff()[:SHOWN].tolist()}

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
            found["reason"] = f"its {tokens.numel()} draws fail the chi-square test (p = {found['p_value']:.1e})"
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
