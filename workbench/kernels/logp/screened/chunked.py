"""Screening in PyTorch, for any device. It shows the method's error, and is slower than the exact pass.

It gives the exact back end logits in which the tail's are those of FP8. The rounding and the thresholds are those
of head.py, hidden.py and rescore.py, but it has no tiles to lose a candidate in. Its gradients are summed in
fp32, without the correction for a token's lean.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from workbench.kernels.fp8.problem import E4M3
from workbench.kernels.logp import chunked
from workbench.kernels.logp.chunks import CHUNK_BYTES, Chunk, Rows, capped, chunks, live_rows
from workbench.kernels.logp.problem import Gradients, Problem, Scores, Upstream
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened.rules import PARTS

SLAB_LOGITS = 1 << 23  # that are judged at once
TILES = 1024  # a GPU has about as many, each with a gain of its own


def _power_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def _relative_error(variance: Tensor) -> Tensor:
    return (variance + rules.FLOOR**2).sqrt() * (2 * variance).exp()


class _Operands:
    """The head and the hidden states in FP8, and what is multiplied in fp32."""

    def __init__(self, p: Problem, hidden: Tensor) -> None:
        assert p.weight is not None
        self.p, (vocab, depth), evenly = p, p.weight.shape, torch.arange(rules.SAMPLE, device=hidden.device)
        sample, common = (p.weight[evenly * n // rules.SAMPLE].float() for n in (vocab, vocab // rules.COMMON))
        mean, spread = sample.mean(0), sample.std(0, correction=0).clamp(min=1e-18)
        direction = torch.nn.functional.normalize((common.mean(0) - mean) / spread, dim=0, eps=1e-30)

        self.gains = (torch.arange(vocab, device=hidden.device) % TILES * rules.GOLDEN % 1).exp2()
        self.head = hidden.new_empty((vocab, depth), dtype=torch.bfloat16)  # which a CPU widens far faster than FP8
        self.terms = hidden.new_empty(vocab)
        peak, step = hidden.new_zeros(depth), max(CHUNK_BYTES // 4 // depth, 1)
        for tokens in (slice(start, start + step) for start in range(0, vocab, step)):
            x = (p.weight[tokens].float() - mean) / spread
            self.terms[tokens] = x @ direction
            x.addr_(self.terms[tokens], direction, alpha=-1)
            self.head[tokens], peak = (x / self.gains[tokens, None]).to(E4M3), peak.maximum(x.abs().amax(0))

        # Row by row: the dither follows the last bits, which in a matrix product would depend on the batch.
        self.offset, self.along = hidden @ mean, (hidden * spread * direction).sum(1)
        x = hidden * spread - self.along[:, None] * direction
        self.usual = rules.NOISE * x.norm(dim=1)
        self.worst = rules.NOISE * (x * peak.where(peak <= rules.LARGEST, torch.inf)).norm(dim=1)
        self.gain = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / rules.HIDDEN_TOP
        x /= self.gain
        phase = x.view(torch.int32) + (torch.arange(depth, device=x.device) * 40503 >> 13)
        dithers = (((phase % PARTS ^ part) + 0.5) / PARTS - 0.5 for part in range(PARTS))
        self.copies = [(x + dither * _power_below(x) / 8).to(E4M3) for dither in dithers]

    def logits(self, rows: slice, columns: slice) -> Tensor:
        tokens = range(self.p.vocab)[columns]
        z = self.gain.new_empty((len(self.gain[rows]), len(tokens)))
        for first, token in enumerate(tokens[:PARTS]):
            z[:, first::PARTS] = self.copies[token % PARTS][rows].float() @ self.head[columns][first::PARTS].float().T
        z.mul_(self.gain[rows]).mul_(self.gains[columns]).add_(self.offset[rows, None])
        z.addr_(self.along[rows], self.terms[columns])
        return capped(z if self.p.bias is None else z.add_(self.p.bias[columns]), self.p.softcap)


def _total(x: Tensor) -> Tensor:
    return x.sum(1, keepdim=True)


class _Slab:
    """Some rows' candidates, and what bf16's error is in them."""

    def __init__(self, o: _Operands, rows: Rows, slab: slice) -> None:
        rows = Rows(*(None if field is None else field[slab] for field in rows))  # type: ignore[arg-type]
        z, target, temperature = o.logits(slab, slice(None)), rows.target[:, None], rows.temperature
        exact, picked = torch.cat([chunk.z for chunk in chunks(o.p, rows)], 1), z.gather(1, target)
        z.scatter_(1, target, rules.MASKED).clamp_(min=rules.MASKED)
        self.z, tokens = z.topk(min(rules.CAPACITY, z.shape[1]))
        top, self.temperature = self.z[:, :1], temperature
        x, picked_x = ((z - top) / temperature).clamp_(min=-200), (picked - top) / temperature
        others = _total(mass := x.exp().masked_fill_(z == rules.MASKED, 0))
        chance = (picked_x - others.log()).sigmoid()
        error, picked_error = (
            _power_below(logit) * share * rules.BF16_ERROR / temperature
            for logit, share in ((z, mass), (picked, chance))
        )
        unit, moment = (1 - chance) / others, _total(mass * x)
        x -= moment * unit + chance * picked_x
        self.in_bf16 = (
            _total((error * (1 - mass * unit)).square()) + (picked_error * others).square(),
            _total((error * x).square()) + (picked_error * (picked_x * others - moment)).square(),
        )
        # On the scores and the entropy: the candidates' effects, and the sums of the others' and of their squares.
        self.effects = [effect.gather(1, tokens) for effect in (mass, x.mul_(mass))]
        self.beyond = [(_total(effect.scatter_(1, tokens, 0)), _total(effect.square_())) for effect in (mass, x)]
        self.residual = (exact.gather(1, tokens) - self.z) / temperature
        self.lead = (top - exact.gather(1, target)) / temperature

        self.variance, self.worst = ((error[slab, None] / temperature).square() for error in (o.usual, o.worst))
        least = (rules.AIM * self.in_bf16[0].sqrt() / _relative_error(self.variance)).minimum(rules.HEAVIEST * others)
        self.aim, self.reach = top + least.log() * temperature, top - rules.REACH * o.worst[slab, None]

    def _passes(self, threshold: Tensor, limit: float, entropy: bool) -> Tensor:
        kept, mass = self.z >= threshold, self.effects[0]
        count, residual = _total(kept).clamp_(min=1), self.residual.where(kept, 0)
        close = mass * ((self.z - threshold).abs() < self.temperature)
        tail = (_total(mass * ~kept) + self.beyond[0][0]).clamp_(min=1e-30)
        near, under = _total(close * kept) / tail, _total(close * ~kept) / tail
        drift = (_total(residual).abs() / count - 3 * (self.variance / count).sqrt()).relu()
        variance = self.variance.maximum(_total(residual.square()) / count)
        noise, gap = _relative_error(variance), (1 - rules.GAP * near).relu()
        beneath = variance + gap**4 * (self.worst - variance).relu()
        shared = rules.SHARED * noise + gap * (rules.CROWDED * _relative_error(beneath) + beneath / 2)
        shared += (near - 1).relu() * variance + (under - rules.CUT).relu() * rules.SELECTED * noise + drift
        passes = (count < rules.CAPACITY) & self.worst.isfinite()
        for which in range(1 + entropy):
            effect, (total, squares) = self.effects[which] * ~kept, self.beyond[which]
            error = noise.square() * (_total(effect.square()) + squares) + (shared * (_total(effect) + total)).square()
            passes &= error <= limit**2 * self.in_bf16[which]
        return passes

    def descend(self, threshold: Tensor, limit: float, entropy: bool) -> Tensor:
        """The first threshold from this one down that passes, or -inf."""
        found = torch.full_like(threshold, -torch.inf)
        for nats in reversed(range(rules.TRIES)):
            lower = (threshold - nats * self.temperature).clamp_(min=rules.MASKED / 2)
            found = lower.where(self._passes(lower, limit, entropy) & (threshold > -torch.inf), found)
        return found

    def logp(self, threshold: Tensor) -> Tensor:
        masses = self.effects[0] * self.residual.where(self.z >= threshold, 0).exp()
        return torch.nn.functional.logsigmoid(-self.lead - (_total(masses) + self.beyond[0][0]).log())


def _screened_chunks(o: _Operands, thresholds: Tensor, p: Problem, rows: Rows) -> Iterator[Chunk]:
    for chunk in chunks(p, rows):
        rough = o.logits(slice(None), chunk.columns)
        rough[chunk.targets] = torch.inf
        yield chunk._replace(z=rough.where(rough < thresholds[rows.place, None], chunk.z))


def forward(p: Problem, scores: Scores) -> None:
    rows, step = live_rows(p), max(SLAB_LOGITS // p.vocab, 1)
    assert rows.hidden is not None and scores.kept is not None
    with torch.autocast(p.x.device.type, enabled=False):
        o, (finer, limit), passed = _Operands(p, rows.hidden), rules.finer(p), []
        for some in (slice(start, start + step) for start in range(0, len(rows.place), step)):
            slab = _Slab(o, rows, some)
            first = slab.descend(slab.aim.minimum(slab.reach), rules.LIMIT, entropy=False)
            last = (
                slab.descend(first.minimum(slab.aim - finer * slab.temperature), limit, p.entropy) if finer else first
            )
            scores.kept[rows.place[some]], screened = last[:, 0], first[:, 0].isfinite()
            passed.append((rows.place[some][screened], slab.logp(first)[screened, 0]))
        chunked.forward(p, scores, functools.partial(_screened_chunks, o, scores.kept))
    for place, logp in passed:
        scores.logp.view(-1)[place] = logp


def backward(
    p: Problem, stats: Tensor, kept: Tensor | None, upstream: Upstream, gradients: Gradients, live: int | None
) -> None:
    hidden = live_rows(p).hidden
    assert hidden is not None and kept is not None
    with torch.autocast(p.x.device.type, enabled=False):
        source = functools.partial(_screened_chunks, _Operands(p, hidden), kept)
        chunked.backward(p, stats, kept, upstream, gradients, live, source)
