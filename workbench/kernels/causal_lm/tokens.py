"""Which tokens of a batch are scored, and what the model is told of padding and packing."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.kernels import expect

MASKS = torch.bool, torch.uint8, *expect.REALS


def _beside(name: str, value: Tensor, dtypes: Any, input_ids: Tensor) -> Tensor:
    expect.tensor(name, value, dtypes)
    expect.shape(name, value, input_ids.shape, "like input_ids")
    return value.to(input_ids.device)


def prepared(
    input_ids: Tensor, attention_mask: Tensor | None, labels: Tensor | None, position_ids: Tensor | None, ignored: int
) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the model's inputs, and the target of each position but the last."""
    expect.tensor("input_ids", input_ids, expect.INTEGERS)
    if input_ids.ndim != 2 or input_ids.numel() == 0:
        raise ValueError(f"input_ids must have shape (batch, length), neither 0, got {tuple(input_ids.shape)}")
    target = (input_ids if labels is None else _beside("labels", labels, expect.INTEGERS, input_ids))[:, 1:]
    inputs, real = {"input_ids": input_ids}, input_ids.new_ones(input_ids.shape, dtype=torch.bool)
    if attention_mask is not None:
        real, inputs["attention_mask"] = (
            _beside("attention_mask", attention_mask, MASKS, input_ids) != 0,
            attention_mask,
        )
    follows = real[:, :-1] & real[:, 1:]
    if position_ids is not None:
        if isinstance(position_ids, Tensor) and position_ids.shape == (1, input_ids.shape[1]):
            position_ids = position_ids.expand_as(input_ids)
        inputs["position_ids"] = positions = _beside("position_ids", position_ids, expect.INTEGERS, input_ids)
        restarts = follows & (positions.diff() <= 0)
        follows &= ~restarts
        # transformers keeps packed sequences apart only without a mask. Each pad then becomes a sequence of its own.
        if attention_mask is not None and restarts.any():
            if (real & ~pad(real, (1, -1), value=True) & (positions != 0)).any():
                raise ValueError("position_ids must start at 0 after padding, in a batch with packed sequences")
            inputs = {"input_ids": input_ids, "position_ids": positions.masked_fill(~real, 0)}
    return inputs, target.masked_fill(~follows, ignored)
