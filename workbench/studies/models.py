"""A model in the worker, which loads it once and again after a crash, and what it makes of a text."""

import functools
import gc
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import transformers
from torch import Tensor, nn

from workbench.measure.trial import set_seed
from workbench.studies.corpus import Text

FEWEST_TOKENS = 32


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path | None  # of its weights; without one they are random
    architecture: str  # `config` in a form that can be compared
    dtype: str
    device: str
    seed: int
    config: Any = field(compare=False, repr=False)

    @property
    def title(self) -> str:
        return f"{self.name}, random weights" if self.folder is None else self.name


@dataclass(frozen=True)
class Reading:
    """A model on up to `sequences` pieces of a text, each with `length` tokens to score."""

    model: Model
    text: Text
    sequences: int
    length: int


class States(NamedTuple):
    input_ids: Tensor  # [sequences, length + 1]
    hidden: Tensor  # [tokens, H]
    weight: Tensor
    target: Tensor


def built(config: Any, device: str, dtype: str) -> Any:
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, dtype), trust_remote_code=False
        )


def _pretrained(model: Model) -> Any:
    options = {"dtype": getattr(torch, model.dtype), "trust_remote_code": False, "use_safetensors": True}
    try:
        both: Any = transformers.AutoModelForCausalLM.from_pretrained(
            str(model.folder), device_map=model.device, output_loading_info=True, **options
        )
    except Exception as error:  # safetensors raises its own kind
        raise ValueError(f"the weights of {model.name} cannot be loaded: {error}") from None
    network, found = both
    if missing := sorted(found["missing_keys"]):  # which transformers has filled with random numbers
        raise ValueError(f"the weights of {model.name} lack {len(missing)} of its tensors, such as {missing[0]}")
    return network


@functools.cache
def loaded(model: Model) -> Any:
    """Only the head and the last layer have gradients, since a whole model's may not fit beside it."""
    transformers.logging.disable_progress_bar()
    set_seed(model.seed)
    network = built(model.config, model.device, model.dtype) if model.folder is None else _pretrained(model)
    network.eval().requires_grad_(False)
    layers = max((module for module in network.modules() if isinstance(module, nn.ModuleList)), key=_size)
    for part in layers[-1], network.get_output_embeddings():
        part.requires_grad_()
    return network


def _size(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def trained(network: nn.Module) -> list[Tensor]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def _tokens(model: Model, text: Text) -> list[int]:
    """Random weights have learnt no tokenizer's ids, so they read bytes."""
    if model.folder is None:
        return [byte % model.config.get_text_config().vocab_size for byte in text.content.encode(errors="replace")]
    if not any(model.folder.glob("tokenizer*")) and not any(model.folder.glob("vocab*")):
        raise ValueError(f"{model.name} has no tokenizer: save it into the model's folder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
    return list(tokenizer(text.content, add_special_tokens=False, verbose=False)["input_ids"])


@functools.cache
def states(reading: Reading) -> States:
    model, tokens = reading.model, _tokens(reading.model, reading.text)
    if len(tokens) < FEWEST_TOKENS:
        raise ValueError(f"{reading.text.name} has {len(tokens)} tokens, and {FEWEST_TOKENS} or more are needed")
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", len(tokens))
    length = min(reading.length + 1, len(tokens), positions)
    count = min(reading.sequences, len(tokens) // length)
    network, input_ids = loaded(model), torch.tensor(tokens[: count * length], device=model.device).view(count, length)
    with torch.no_grad():
        hidden = network.base_model(input_ids=input_ids, use_cache=False).last_hidden_state[:, :-1].flatten(0, 1)
    return States(input_ids, hidden, network.get_output_embeddings().weight.detach(), input_ids[:, 1:].flatten())


def free_bytes(device: str) -> int:
    gc.collect()
    if device != "cuda":
        return int(psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def unload(device: str) -> int:
    """Of an earlier run in the same worker. Returns the bytes that are then free."""
    states.cache_clear()
    loaded.cache_clear()
    return free_bytes(device)


def load(reading: Reading) -> dict[str, Any]:
    """Returns the facts for the record."""
    model, text = reading.model, states(reading)
    network = loaded(model)
    return {
        "name": model.name,
        "weights": "random" if model.folder is None else "real",
        "dtype": model.dtype,
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "vocab": len(text.weight),
        "hidden": text.weight.shape[1],
        "weights_mib": _size(network) >> 20,
        "headroom_mib": free_bytes(model.device) >> 20,
        "text": reading.text.name,
        "tokens": len(text.target),
    }
