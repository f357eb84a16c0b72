"""Choosing and loading a model, with the Hub's client replaced."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.studies.checkpoints import saved
from workbench.studies import corpus, model_choice, models
from workbench.studies.model_choice import LARGEST


@pytest.fixture(autouse=True)
def downloads(monkeypatch, tmp_path):
    asked = []

    def refuse(name, *_, **__):
        asked.append(name)
        raise OSError("403 Forbidden")

    for function in "hf_hub_download", "snapshot_download":
        monkeypatch.setattr(model_choice.hub, function, refuse)
    monkeypatch.setattr(model_choice.hub.constants, "HF_HUB_CACHE", str(tmp_path / "not/yet"))
    return asked


def choose(given=None, random=False, device="cpu", gib=80):
    return model_choice.choose(given and str(given), random, "bfloat16", device, gib << 30, 32_768, 0)


def load(folder):
    return models.load(models.Reading(choose(folder), corpus.Text("words", "w5 w6 " * 50), 2, 30))


@pytest.mark.parametrize(
    ("name", "billions"), [("30B-A3B", 30.5), ("14B", 14.8), ("8B", 8.2), ("4B", 4.0), ("1.7B", 1.7), ("0.6B", 0.6)]
)
def test_the_built_in_architectures_have_the_published_sizes(name, billions):
    network = models.built(model_choice.qwen3_config(f"Qwen/Qwen3-{name}"), "meta", "bfloat16")
    assert round(sum(p.numel() for p in network.parameters()) / 1e9, 1) == billions


@pytest.mark.parametrize(("gib", "size"), [(139, "30B-A3B"), (78, "30B-A3B"), (47, "8B"), (23, "1.7B"), (15, "0.6B")])
def test_the_default_is_the_largest_that_fits(gib, size):
    assert choose(random=True, device="cuda", gib=gib).title == f"Qwen/Qwen3-{size}, random weights"


def test_memory_and_disk_are_checked_before_the_download(downloads, monkeypatch):
    with pytest.raises(ValueError, match=r"30B-A3B needs 7\d\.\d GiB with the oracle, and the device has 40\.0"):
        choose(LARGEST, gib=40)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50 << 30))
    with pytest.raises(ValueError, match=r"needs 56\.9 GiB of disk, and the Hub's cache has 50\.0"):
        choose(LARGEST)
    assert not downloads


@pytest.mark.parametrize("name", [None, "someone/something"])
def test_a_failed_download_is_an_error(name):
    with pytest.raises(ValueError, match=r"could not be downloaded \(403 Forbidden\)"):
        choose(name)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt2"])
def test_a_saved_folder_gives_its_own_weights(tmp_path, family):
    original = saved(tmp_path, family).bfloat16().state_dict()
    assert load(tmp_path)["tokens"] == 60
    assert all(torch.equal(x, original[name]) for name, x in models.loaded(choose(tmp_path)).state_dict().items())


def edit(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_a_models_own_code_never_runs(tmp_path):
    saved(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert load(tmp_path)["weights"] == "real"
    edit(tmp_path, model_type="unheard_of")
    with pytest.raises(ValueError, match="needs its own code"):
        choose(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda f: edit(f, tie_word_embeddings=False), "lack 1 of its tensors, such as lm_head.weight"),
        (lambda f: edit(f, quantization_config={"quant_method": "fp8"}), "is quantised"),
        (lambda f: next(f.glob("*.safetensors")).write_bytes(b"cut short"), "cannot be loaded"),
        (lambda f: [file.unlink() for file in f.glob("*.safetensors")], "no weights in safetensors"),
        (lambda f: [file.unlink() for file in f.glob("tokenizer*")], "has no tokenizer"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read the config.json"),
        (lambda f: transformers.T5Config().save_pretrained(f), "is a t5, and no causal language model"),
        (lambda f: saved(f, "gemma2"), "has a bias, a scale or a soft cap"),
        (lambda f: shutil.rmtree(f), "names model, which is no folder"),
    ],
)
def test_a_folder_that_cannot_be_used(tmp_path, spoil, cause):
    saved(tmp_path / "model")
    spoil(tmp_path / "model")
    with pytest.raises(ValueError, match=cause):
        load(tmp_path / "model")
