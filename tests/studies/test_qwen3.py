"""The Qwen3 notebook's own measurements can fail, on a tiny random model."""

import os

import pytest
import torch

import workbench as wb
from workbench.measure.study import Settings
from workbench.report import dashboard
from workbench.studies import agreement, extended, grpo, parameters, qwen3, qwen3_findings
from workbench.studies.linear_logp import head_reference
from workbench.studies.run import Run


def planned(isolate=False):
    given = parameters.read({"weights": "random"}, qwen3.PARAMETERS)
    return qwen3.Plan(given, Run("qwen3", Settings("cpu", seconds=0.01), isolate, given, qwen3.KERNEL_FILES))


@pytest.mark.parametrize("count", [1, 5, 12, 15])
def test_rows_are_repeated_to_any_count(count):
    rows = torch.randn(5, 3)
    assert torch.equal(extended.repeated(rows, count), rows.repeat(3, 1)[:count])


def test_a_trial_checks_every_repeat_and_both_gradients():
    def one_row_off(hidden, weight, target):
        return wb.linear_logp(hidden, weight, target) + 0.01 * (torch.arange(len(target)) == 1500)

    def forgets_a_row(hidden, weight, target):
        parts = (hidden[:-1], weight, target[:-1]), (hidden[-1:], weight.detach(), target[-1:])
        return torch.cat([wb.linear_logp(*part) for part in parts])

    reading = planned().reading
    assert [extended.trial(reading, wb.linear_logp, count)["status"] for count in (100, 2500)] == ["ok", "ok"]
    assert "error of logp" in extended.trial(reading, one_row_off, 2500)["reason"]
    assert "gradient of weight" in extended.trial(reading, forgets_a_row, 2500)["reason"]


def test_the_search_its_findings_and_a_contender_that_ends_its_process():
    def within(limit):
        def contender(hidden, weight, target):
            if len(hidden) > limit:
                raise torch.OutOfMemoryError
            return head_reference(hidden, weight, target)

        return contender

    plan = planned(isolate=True)
    plan.searches, record = True, plan.run.record
    plan.search_capacity({"dies": lambda *_: os._exit(3), "torch.compile": within(300), "workbench": within(1500)})
    assert record["capacity"]["dies"][0]["status"] == "crashed"
    record["headline"] = qwen3_findings.headline(record)
    (figure,) = dashboard._figures(record)
    assert "random weights" in figure.title and figure[1:3] == ("1,472 tokens", "torch.compile: 256 tokens")
    assert "oom: out of memory" in qwen3_findings.trials(record).text


def test_a_wrong_token_logp_is_reported(monkeypatch):
    reading, token_logp = planned().reading, wb.token_logp
    assert agreement.measure(reading)["reason"] is None
    monkeypatch.setattr(wb, "token_logp", lambda *inputs, **options: token_logp(*inputs, temperature=1.01, **options))
    assert "error of logp" in agreement.measure(reading)["reason"]


def test_a_step_leaves_the_model_alone_and_a_wrong_sampler_or_scorer_shows():
    def draw(temperature):
        return lambda hidden, weight: wb.linear_sample(hidden, weight, temperature=temperature)[:2]

    plan = planned()
    before = [p.clone() for p in qwen3.models.loaded(plan.model).parameters()]
    steps = {"right": (draw(1), wb.linear_logp), "sampler": (draw(0.9), wb.linear_logp)}
    steps["scorer"] = draw(0.9), lambda *inputs: wb.linear_logp(*inputs, temperature=0.9)
    plan.run.race(plan.step("right"), {name: grpo.Step(plan.model, *pair) for name, pair in steps.items()})
    right, sampler, scorer = plan.run.record["rows"]
    assert right["status"] == "ok" and "off its own scorer's" in sampler["reason"] and "logp" in scorer["reason"]
    assert all(map(torch.equal, before, qwen3.models.loaded(plan.model).parameters()))
