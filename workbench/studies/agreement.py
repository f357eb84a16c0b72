"""`wb.token_logp` on a whole model, beside the model's own logits and beside fp64 on the same hidden states."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import workbench as wb
from workbench.kernels.logp import reference
from workbench.measure import accuracy, memory
from workbench.studies import models

OWN, OURS, EXACT = "the model's own logits", "workbench", "fp64"
OUTPUTS = "logp", "entropy"


def _own(network: Any, input_ids: Tensor) -> Any:
    return reference.logp(network(input_ids=input_ids, use_cache=False).logits[:, :-1], input_ids[:, 1:], entropy=True)


def _through(way: Callable[[Any, Tensor], Any], network: Any, input_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its logp and entropy, the same from the oracle, and the gradient of the mean logp over the first sequence."""
    head, seen, found, exact = network.get_output_embeddings(), list[Tensor](), [], []
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach())), torch.no_grad():
        for row in input_ids.split(1):
            found.append(torch.stack(way(network, row)))
            wide = seen.pop()[:, :-1].double(), head.weight.double()
            exact.append(torch.stack(tuple(reference.linear_logp(*wide, row[:, 1:], entropy=True))))
    gradients = torch.autograd.grad(
        way(network, input_ids[:1])[0].mean(), models.trained(network), materialize_grads=True
    )
    return torch.cat(found, 1), torch.cat(exact, 1), torch.cat([each.flatten() for each in gradients])


def _errors(actual: Tensor, expected: Tensor) -> dict[str, Any]:
    return {name: accuracy.error(*pair)._asdict() for name, *pair in zip(OUTPUTS, actual, expected, strict=True)}


def _measure(network: Any, input_ids: Tensor) -> dict[str, Any]:
    own, own_exact, own_gradient = _through(_own, network, input_ids)
    ours, exact, gradient = _through(lambda *inputs: wb.token_logp(*inputs, entropy=True), network, input_ids)
    # Each is judged on its own hidden states, since a model's layers need not give the same bits twice.
    limits = map(accuracy.expect, OUTPUTS, own_exact, own)
    expected = [limit._replace(values=values) for limit, values in zip(limits, exact, strict=True)]
    perplexity = {name: math.exp(-x[0].double().mean()) for name, x in ((OWN, own), (OURS, ours), (EXACT, exact))}
    return {
        "perplexity": {name: f"{value:.8g}" for name, value in perplexity.items()},  # a record's floats keep 5 digits
        "against_fp64": {OWN: _errors(own, own_exact), OURS: _errors(ours, exact)},
        "against_own": _errors(ours, own) | {"gradient": accuracy.error(gradient, own_gradient)._asdict()},
        "reason": accuracy.judge(list(ours), expected, None).reason,
    }


def measure(reading: models.Reading) -> dict[str, Any]:
    input_ids = models.states(reading).input_ids
    with memory.released(input_ids.device):
        return _measure(models.loaded(reading.model), input_ids)
