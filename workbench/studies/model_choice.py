"""Picks a model, and checks its architecture and size before any weights are downloaded."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
import transformers
from torch import Tensor, nn

from workbench.kernels.causal_lm import head
from workbench.kernels.causal_lm.logits import Transform
from workbench.studies import live
from workbench.studies.linear_logp import REFERENCE_LOGITS
from workbench.studies.models import Model, built

SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
TIED = {"tie_word_embeddings": True}
LARGEST, SMALLEST, TINY = "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-0.6B", "a tiny Qwen3-MoE"
# From the published config.json files, so that a default needs no network until it is chosen.
QWEN3: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    LARGEST: ((48, 2048, 6144, 32, 4), EXPERTS),
    "Qwen/Qwen3-14B": ((40, 5120, 17_408, 40, 8), {}),
    "Qwen/Qwen3-8B": ((36, 4096, 12_288, 32, 8), {}),
    "Qwen/Qwen3-4B": ((36, 2560, 9728, 32, 8), TIED),
    "Qwen/Qwen3-1.7B": ((28, 2048, 6144, 16, 8), TIED),
    SMALLEST: ((28, 1024, 3072, 16, 8), TIED),
    TINY: ((2, 64, 128, 2, 1), EXPERTS | {"num_experts": 8, "moe_intermediate_size": 32, "vocab_size": 4096}),
}
FILES = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"]  # no code, and nothing that is unpickled


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def qwen3_config(name: str) -> Any:
    sizes, more = QWEN3[name]
    values = {"vocab_size": 151_936, "head_dim": 128, "max_position_embeddings": 40_960, "rope_theta": 1e6}
    values |= dict(zip(SIZES, sizes, strict=True)) | more
    return transformers.AutoConfig.for_model("qwen3_moe" if "num_experts" in more else "qwen3", **values)


def _failed(name: str, error: BaseException) -> ValueError:
    cause = " ".join(str(error.__cause__ or error).split())[:300]
    remedy = "Check the name, the network and your login, or pass a folder"
    return ValueError(f"{name} is no folder here, and could not be downloaded ({cause}). {remedy}")


def _config(name: str, folder: Path | None) -> Any:
    if folder is None:
        try:
            folder = Path(hub.hf_hub_download(name, "config.json")).parent
        except Exception as error:  # the Hub's client has no one base class for them
            raise _failed(name, error) from None
    if not (folder / "config.json").is_file():
        raise ValueError(f"{name} has no config.json: pass the folder that save_pretrained wrote")
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise ValueError(f"{name} needs its own code, which this notebook never runs") from None
        raise ValueError(f"transformers cannot read the config.json of {name}: {str(error).splitlines()[0]}") from None


def _check_architecture(name: str, config: Any) -> None:
    """Runs two tokens through the model without its layers, to see what its head does."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise ValueError(f"{name} is a {config.model_type}, and no causal language model")
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantised: pass a checkpoint in 16 or 32 bits")
    hollow = built(config, "meta", "float32")
    for layers in [module for module in hollow.modules() if isinstance(module, nn.ModuleList)]:
        del layers[:]
    more = list[bool]()

    def score(hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: Transform) -> Tensor:
        more.append(bias is not None or transform != Transform())
        return torch.zeros(1)

    inputs = {"input_ids": torch.zeros(1, 2, dtype=torch.int64), "use_cache": False}
    try:
        head.run(hollow.to_empty(device="cpu"), inputs, score)
    except Exception as error:
        raise ValueError(f"this notebook cannot use {name}, a {config.model_type}: {error}") from None
    if any(more):
        raise ValueError(f"the head of {name} has a bias, a scale or a soft cap, and the contenders here take none")


def _bytes(config: Any, dtype: str) -> int:
    return sum(parameter.nbytes for parameter in built(config, "meta", dtype).parameters())


def needed_bytes(config: Any, dtype: str, tokens: int) -> int:
    """The weights, and room for the fp64 oracle: four copies of the head, and five of a chunk of logits."""
    vocab, depth = built(config, "meta", dtype).get_output_embeddings().weight.shape
    return _bytes(config, dtype) + 8 * int(4 * vocab * depth + 5 * min(tokens * vocab, REFERENCE_LOGITS))


def _download(name: str, config: Any) -> Path:
    cache = Path(hub.constants.HF_HUB_CACHE)
    cached = sum(file.stat().st_size for file in (cache / f"models--{name.replace('/', '--')}").glob("blobs/*"))
    missing = _bytes(config, str(config.dtype or "bfloat16").removeprefix("torch.")) - cached
    if missing > (free := shutil.disk_usage(next(each for each in (cache, *cache.parents) if each.exists())).free):
        raise ValueError(f"{name} needs {gib(missing)} of disk, and the Hub's cache has {gib(free)}: move HF_HOME")
    if missing > 1 << 30:
        live.Display().show({"text/plain": f"A download of {gib(missing)} for {name}"})
    try:
        return Path(str(hub.snapshot_download(name, allow_patterns=FILES)))
    except Exception as error:
        raise _failed(name, error) from None


def _defaults(device: str, random: bool) -> Iterator[str]:
    yield from [name for name in QWEN3 if name != TINY] if device == "cuda" else [TINY if random else SMALLEST]


def choose(given: str | None, random: bool, dtype: str, device: str, free_bytes: int, tokens: int, seed: int) -> Model:
    """`given` is a folder or a Hub name. `tokens` is the most that the oracle will see."""
    hub.utils.disable_progress_bars()
    folder = None if given is None or not Path(given).expanduser().is_dir() else Path(given).expanduser().resolve()
    if given is not None and folder is None and (given.startswith((".", "~", os.sep)) or Path(given).exists()):
        raise ValueError(f"parameter model names {Path(given).name}, which is no folder")
    for name in _defaults(device, random) if given is None else [given if folder is None else folder.name]:
        config = qwen3_config(name) if name in QWEN3 and folder is None else _config(name, folder)
        _check_architecture(name, config)
        if (needed := needed_bytes(config, dtype, tokens)) <= free_bytes:
            break
    else:
        raise ValueError(f"{name} needs {gib(needed)} with the oracle, and the device has {gib(free_bytes)} free")
    if not random:
        folder = folder or _download(name, config)
        if not any(folder.glob("model*.safetensors")):
            raise ValueError(f"{name} has no weights in safetensors files, which are all that this notebook loads")
    return Model(name, None if random else folder, config.to_json_string(), dtype, device, seed, config)
