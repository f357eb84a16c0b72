"""The public function."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from workbench.kernels import expect
from workbench.kernels.causal_lm import head, tokens
from workbench.kernels.causal_lm.logits import Transform
from workbench.kernels.logp import linear_logp

OPTIONS = [p.name for p in inspect.signature(linear_logp).parameters.values() if p.kind is p.KEYWORD_ONLY]
SET_HERE = {"use_cache": False, "return_dict": True}


def _with_transform(options: dict[str, Any], transform: Transform) -> dict[str, Any]:
    """The caller's soft cap and temperature come after the model's own steps."""
    if options.get("softcap") is not None:
        softcap = expect.number("softcap", options["softcap"], zero=False)
        if transform.softcap is not None:
            raise ValueError("the model's own soft cap is applied already: leave softcap unset")
        transform = transform.times(1 / softcap).tanh().times(softcap)
    temperature = options.get("temperature", 1.0)
    if isinstance(temperature, Tensor):
        temperature = temperature.float().masked_fill(temperature == 0, 1)
    else:
        temperature = expect.number("temperature", temperature, zero=True) or 1.0
    return options | {"softcap": transform.softcap, "temperature": temperature / transform.scale}


@torch.compiler.disable(recursive=False)
def token_logp(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    position_ids: Tensor | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """The fp32 log-probability of each next token, `[batch, length - 1]`, without the logits. It is differentiable.

    Args:
        model: a transformers causal language model, alone or wrapped by PEFT, DDP, FSDP2 or `torch.compile`.
        input_ids: `[batch, length]`.
        attention_mask: like `input_ids`, with 0 for padding. A pad, and the token after one, gives 0.
        labels: the tokens to score in place of `input_ids`, not shifted. -100 gives 0.
        position_ids: like `input_ids`. A packed sequence starts where they do not rise, and its first token gives 0.
        model_kwargs: more arguments for the model.
        options: those of `linear_logp`, for `[batch, length - 1]` targets.
    """
    if unknown := [name for name in options if name not in OPTIONS]:
        raise TypeError(
            f"{unknown[0]} is no option of linear_logp ({', '.join(OPTIONS)}): the model's go in model_kwargs"
        )
    ignored = expect.whole("ignore_index", options.get("ignore_index", -100))
    inputs, target = tokens.prepared(input_ids, attention_mask, labels, position_ids, ignored)
    if taken := {"input_ids", "attention_mask", "labels", *inputs} & set(model_kwargs or ()):
        raise ValueError(f"{min(taken)} must be passed to token_logp itself, not in model_kwargs")
    length = input_ids.shape[1]

    def score(hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: Transform) -> Any:
        virtual = hidden.shape[1] > length and any(hasattr(each, "prompt_encoder") for each in model.modules())
        hidden = hidden[:, -length:] if virtual else hidden  # PEFT puts a learned prompt in front
        if hidden.shape[:-1] != input_ids.shape:
            found = f"{tuple(hidden.shape)} for input_ids {tuple(input_ids.shape)}"
            raise ValueError(f"the head must get a hidden state for each token, with no logits_to_keep, got {found}")
        here = tree_map_only(Tensor, lambda each: each.to(hidden.device), _with_transform(options, transform))
        return linear_logp(hidden[:, :-1], weight, target.to(hidden.device), bias, **here)

    scores = head.run(model, {**SET_HERE, **inputs, **(model_kwargs or {})}, score)
    logp, *entropy = (each.to(input_ids.device) for each in scores)
    return (logp, *entropy) if entropy else logp
