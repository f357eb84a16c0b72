"""A short GRPO step on a whole model, with the sampler and the scorer of its head left open."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.measure import accuracy
from workbench.measure.study import Case, Contender, Judge, Study
from workbench.studies import models
from workbench.studies.linear_logp import head_reference

NAME = "GRPO step"
CLIP, LEARNING_RATE = 0.2, 1e-6


@dataclass(frozen=True)
class Step:
    """A contender. `draw(hidden, weight)` gives tokens and their logp, and `score(hidden, weight, tokens)` the logp."""

    model: models.Model
    draw: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    score: Contender

    @torch.no_grad()
    def _roll_out(self, prompts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """`[sequences, count]` tokens, their logp, and the hidden states that they were drawn from."""
        network, latest, cache, steps = models.loaded(self.model), prompts, None, []
        for _ in range(count):
            output = network.base_model(input_ids=latest, past_key_values=cache, use_cache=True)
            hidden, cache = output.last_hidden_state[:, -1].contiguous(), output.past_key_values
            token, logp = self.draw(hidden, network.get_output_embeddings().weight)
            steps.append((token.long(), logp, hidden))
            latest = token.long()[:, None]
        tokens, logps, states = (torch.stack(each, 1) for each in zip(*steps, strict=True))
        return tokens, logps, states

    @torch.enable_grad()
    def __call__(self, prompts: Tensor, group: int, count: int, details: bool = False) -> Any:
        network, prompts = models.loaded(self.model), prompts.repeat_interleave(group, 0)
        weight, parameters = network.get_output_embeddings().weight, models.trained(network)
        tokens, drawn, drawn_from = self._roll_out(prompts, count)
        rewards = (tokens % 2).float().mean(1).view(-1, group)  # any reward costs the step the same
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)

        output = network.base_model(input_ids=torch.cat([prompts, tokens[:, :-1]], 1), use_cache=False)
        hidden, target = output.last_hidden_state[:, -count:].flatten(0, 1), tokens.flatten()
        logp = self.score(hidden, weight, target)
        ratio = (logp.view_as(drawn) - drawn).exp()
        loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        with torch.no_grad():  # the update goes into the gradients' memory, so that every step starts from one model
            updated = [g.mul_(-LEARNING_RATE).add_(p) for g, p in zip(gradients, parameters, strict=True)]
            if not details:
                return loss.detach()
            again = self.score(drawn_from.flatten(0, 1), weight, target)
            return (hidden.detach(), weight.detach(), target), drawn.flatten(), logp.detach(), again, updated


def _judge(case: Case, inputs: tuple[Any, ...]) -> Judge:
    def gap(first: Tensor, second: Tensor) -> dict[str, float]:
        return {"largest": (first - second).abs().max().item(), "mean": (first - second).abs().mean().item()}

    def judge(contender: Contender, results: list[list[Any]]) -> dict[str, Any]:
        (hidden, weight, target), drawn, scored, again, updated = contender(*inputs, True)
        exact = head_reference(hidden.double(), weight.double(), target)
        expected = accuracy.expect("logp", exact, head_reference(hidden, weight, target))
        row = accuracy.judge([scored], [expected], None).fields()
        row |= {"gap": gap(drawn, scored), "head_gap": gap(drawn, again)}
        if not row["head_gap"]["largest"] <= 2 * expected.limit.largest:
            row["reason"] = f"its sampler's logp is up to {row['head_gap']['largest']:.3g} off its own scorer's"
        if not all(each.isfinite().all() for each in updated):
            row["reason"] = "its update is not finite"
        return row

    return judge


def study(reading: models.Reading, sizes: Case, baseline: str) -> Study:
    def inputs(case: Case, device: torch.device) -> tuple[Any, ...]:
        tokens = models.states(reading).input_ids.flatten()
        places = torch.arange(case["prompts"] * case["prompt_tokens"], device=device) % len(tokens)
        return tokens[places].view(case["prompts"], -1), case["group"], case["new_tokens"]

    return Study(NAME, [sizes], inputs, None, baseline, judge=_judge)
