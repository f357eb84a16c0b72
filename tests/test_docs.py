"""The README and the docs, against the code."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import workbench as wb
from tests.kernels.causal_lm.models import ids, tiny
from tests.studies.checkpoints import saved
from workbench.studies import render

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SIGNATURE = re.compile(r"wb\.(\w+)\(([^()]*(?:\(1, 128\))?[^()]*\*, [^()]*)\)")


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(language):
    found = [(page, block) for page in PAGES for block in re.findall(f"```{language}\n(.*?)```", text(page), re.DOTALL)]
    return [pytest.param(block, id=f"{page}-{place}") for place, (page, block) in enumerate(found)]


@pytest.fixture(scope="module")
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def readers_variables(group):
    """What the examples take the reader to have."""
    lm_head, linear, input_ids, randn = torch.nn.Linear(64, 200), torch.nn.Linear(256, 128), ids(), torch.randn
    head = {"hidden": randn(3, 64), "lm_head": lm_head, "weight": lm_head.weight, "target": torch.arange(3)}
    head |= {"advantage": randn(3), "seeds": torch.arange(3), "request_seeds": torch.arange(3), "step": 7}
    head |= {"my_rows": lm_head.weight, "tensor_parallel_group": group}
    head |= {"dtensor_weight": distribute_tensor(lm_head.weight, DeviceMesh.from_group(group, "cpu"), [Shard(0)])}
    model = {"model": tiny(), "input_ids": input_ids, "attention_mask": input_ids > 0, "labels": input_ids}
    fp8 = {"linear": linear, "x": randn(5, 256), "dy": randn(5, 128), "main_grad": torch.zeros(128, 256)}
    attention = {"q": randn(300, 2, 16), "kv": randn(300, 16), "sinks": randn(2), "compressed": randn(75, 16)}
    attention |= {"top_512": torch.randint(75, (300, 512)), "start": 130, "stop": 260}
    return {"wb": wb, "contenders": {}, "my_kernel": wb.linear_logp} | head | model | fp8 | attention


@pytest.mark.parametrize("block", [each for each in blocks("python") if not SIGNATURE.match(each.values[0])])
def test_an_example_runs(block, group, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(block, variables := readers_variables(group))
    for name in {"logp", "y", "out"} & variables.keys():
        assert variables[name].isfinite().all()
    for name in {"run", "result"} & variables.keys():
        assert variables[name].record["complete"] and {row["status"] for row in variables[name].record["rows"]} == {
            "ok"
        }


def test_each_signature_is_the_functions():
    shown = dict(found for page in PAGES for found in SIGNATURE.findall(text(page)))
    assert shown.keys() >= {"linear_logp", "logp", "sample", "linear_sample", "quantize_fp8", "fp8_gemm", "token_logp"}
    for name, arguments in shown.items():
        written = inspect.signature(eval(f"(lambda {arguments.removesuffix(', ...')}: None)")).parameters.values()
        actual = inspect.signature(getattr(wb, name)).parameters.values()
        pairs = zip(written, actual, strict=not arguments.endswith("..."))
        assert all(a == b.replace(annotation=b.empty) for a, b in pairs), name


def readers_files(folder):
    shutil.copytree(ROOT / "notebooks", folder / "notebooks")
    (folder / "my_module.py").write_text("from workbench import linear_logp as my_kernel")
    saved(folder / "my/folder")
    (folder / "prompts.jsonl").write_text('{"text": "w3 w4 w5 w9"}\n' * 20)
    (folder / "runs/h100").mkdir(parents=True)
    # On the CPU, no case is that of the H100's report.
    (folder / "runs/h100/linear_logp.ipynb").symlink_to(folder / "mine/linear_logp.ipynb")


@pytest.mark.parametrize("block", blocks("sh"))
def test_a_command_runs(block, tmp_path):
    """What installs, serves or downloads is checked against what it names, and a synopsis is left out."""
    readers_files(tmp_path)
    for line in block.splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "apt-get":
            assert " ".join(words[2:]) in (ROOT / ".ci/run").read_text()
        elif program == "jupyter" or "# downloads up to" in line:
            assert render.find(words[-1:])
        elif "[" not in line:
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            command = [sys.executable, "-m", program, *words]
            result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(page)):
        file = PAGES[page].parent / path if path else PAGES[page]
        assert file.exists()
        if anchor:
            titles = re.findall("^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
