"""The judge of samplers passes right ones, and fails each kind of fault."""

import pytest
import torch

import workbench as wb
from workbench.measure.race import race
from workbench.measure.study import Settings, Study
from workbench.studies.draws import Draws, Gap


def right(logits, top_k, top_p, seed):
    return wb.sample(logits, top_k=top_k, top_p=top_p, seed=seed)


def keeps_all_ties(logits, top_k, top_p, seed):
    kept = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    return wb.sample(kept.flip(1), top_p=top_p, seed=seed).token.neg() + logits.shape[1] - 1


def row_of(contender, top_k=20, top_p=0.8, judge=Draws, **case):
    def inputs(case, device):
        return (torch.randn(4096, 300) * 2).bfloat16(), top_k, top_p, torch.arange(4096)

    study = Study("draws", [case], inputs, None, "it", judge=judge)
    return race(study, case, {"it": contender}, Settings("cpu", seconds=0.001, max_rounds=8), {}).rows[0]


@pytest.mark.parametrize("contender", [right, keeps_all_ties])
@pytest.mark.parametrize("top_k", [1, 20])
def test_a_right_sampler_passes(contender, top_k):
    row = row_of(contender, top_k)
    assert row["status"] == "ok" and row["draws"] == 4096 and row["p_value"] > 1e-4


def altered(**changes):
    return lambda *inputs: (drawn := right(*inputs))._replace(**{k: f(getattr(drawn, k)) for k, f in changes.items()})


FAULTS = {
    "no top-p": (lambda z, k, p, seed: right(z, k, 1, seed).token, "leave out"),
    "a lower top-p": (lambda z, k, p, seed: right(z, k, p - 0.1, seed).token, "distribution test"),
    "one token short": (
        lambda z, k, p, seed: right(z, right(z, k, p, seed).kept.sub(1).clamp(min=1), 1, seed).token,
        "distribution test",
    ),
    "greedy": (lambda z, k, p, seed: z.argmax(1), "distribution test"),
    "one seed for all": (lambda z, k, p, seed: right(z, k, p, seed * 0).token, "distribution test"),
    "a token past the end": (altered(token=lambda token: token + 300), "leave out"),
    "probabilities": (lambda z, k, p, seed: z.softmax(1), "integer tokens"),
    "logp": (altered(logp=lambda logp: logp + 1e-3), "log-probability is off"),
    "full_logp": (altered(full_logp=lambda logp: logp * torch.nan), "log-probability is off"),
    "kept": (altered(kept=lambda kept: kept + 1), "count of kept"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_wrong_and_named(fault):
    contender, cause = FAULTS[fault]
    row = row_of(contender)
    assert row["status"] == "wrong" and cause in row["reason"] and "speedup" not in row


def test_a_sampler_that_skips_part_of_the_vocabulary_is_wrong():
    row = row_of(lambda z, k, p, seed: right(z[:, :270], k, p, seed).token, top_k=0, top_p=1)
    assert row["status"] == "wrong" and "distribution test" in row["reason"]


def test_the_gap_is_recorded():
    def contender(*inputs):
        token, logp = right(*inputs)[:2]
        return token, logp, logp + (torch.arange(len(logp)) < 1024) * 0.5

    assert row_of(contender, judge=Gap)["gap"] == pytest.approx({"largest": 0.5, "mean": 0.125, "same_bits": 0.75})
