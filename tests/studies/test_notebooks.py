"""The shipped notebooks under plain papermill, on the CPU."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
import papermill
import pytest

from tests.studies.checkpoints import saved
from workbench.report.record import MIME, read
from workbench.studies import fp8_gemm, linear_logp, parameters, prefill_attention, qwen3, sampling
from workbench.studies.render import SHIPPED

NOTEBOOKS = sorted(SHIPPED.glob("*.ipynb"))
MODULE = """
import os, signal, time, torch, workbench

def good(hidden, weight, target):
    return -torch.nn.functional.cross_entropy(hidden @ weight.T, target, reduction="none")

def flattering(hidden, weight, target):
    return good(hidden, weight, target) * 0.999

def leaky(hidden, weight, target):
    raise OSError(f"cannot open {__file__}")

def from_logits(logits, target):
    return logits.float().log_softmax(-1).gather(-1, target[..., None])[..., 0]

def sampler(logits, top_k, top_p, seed):
    return workbench.sample(logits, top_k=top_k, top_p=top_p, seed=seed).token

def greedy(logits, top_k, top_p, seed):
    return logits.argmax(-1)

def fused(hidden, weight, top_k, top_p, seed):
    return sampler(hidden @ weight.T, top_k, top_p, seed)

def gemm(a, a_scales, b, b_scales):
    return workbench.fp8_gemm(a, a_scales, b, b_scales, out_dtype=torch.float32)

def one_scale_a_block(a, a_scales, b, b_scales):
    return workbench.fp8_gemm(a, a_scales, b, b_scales[::128])

def attention(q, kv, sinks, **options):
    return workbench.prefill_attention(q, kv, sinks, **options)

def no_sinks(q, kv, sinks, **options):
    return attention(q, kv, None, **options)

def ends(number):
    def contender(hidden, weight, target):
        if hidden.requires_grad:
            os.kill(os.getppid(), number)
            time.sleep(1000)
        return good(hidden, weight, target)
    return contender

kills, interrupts = ends(signal.SIGKILL), ends(signal.SIGINT)
"""


def run(folder, *arguments, source=SHIPPED / "linear_logp.ipynb"):
    (folder / "my_module.py").write_text(MODULE)
    (folder / "in.ipynb").write_bytes(source.read_bytes())
    command = [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb", *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )


@pytest.mark.parametrize("source", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_fit_for_github(source, tmp_path):
    assert not any(cell.get("outputs") for cell in nbformat.read(source, 4).cells)
    result = run(
        tmp_path, *["-p", "model", "HuggingFaceTB/SmolLM2-135M-Instruct"] * (source.stem == "qwen3"), source=source
    )
    assert result.returncode == 0, result.stderr
    record, text = read(tmp_path / "out.ipynb"), (tmp_path / "out.ipynb").read_text()
    assert record["complete"] and record["notebook"] == source.stem and record["commit"] is None
    assert {row["status"] for row in record["rows"]} - {"unavailable"} == {"ok"}
    if source.stem == "qwen3":
        assert "random weights</" not in text and 2 < float(record["agreement"]["perplexity"]["workbench"]) < 60
    assert "No GPU was found" in text and len(text) < 500_000
    notebook = json.loads(text, parse_constant=pytest.fail)
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    assert {kind for output in outputs for kind in output["data"]} == {"text/plain", "text/html", "image/png", MIME}
    assert sum(MIME in output["data"] for output in outputs) == 1
    for unwanted in "<script", "<style", "%|", '"widgets"', str(tmp_path), sys.prefix, f"{Path.home()}/":
        assert unwanted not in text
    assert socket.gethostname() not in json.dumps(record).replace('"', " ").split()


@pytest.mark.parametrize(
    "study", [fp8_gemm, linear_logp, prefill_attention, qwen3, sampling], ids=lambda study: study.__name__
)
def test_papermill_sees_every_parameter_and_none_is_derived(study):
    declared = papermill.inspect_notebook(str(SHIPPED / f"{study.__name__.rpartition('.')[2]}.ipynb"))
    assert declared.keys() == (study.PARAMETERS | parameters.SHARED).keys()
    assert all(eval(each["default"], {}) in (None, "sustained", 300, True, 0) for each in declared.values())


def test_parameters_and_ones_own_kernels(tmp_path):
    extra = ",".join(f"my_module:{name}" for name in ("good", "flattering", "leaky", "from_logits"))
    result = run(
        tmp_path, "-p", "vocab", "1e3", "-p", "tokens", "[8,24]", "-p", "isolate", "false", "-p", "extra", extra
    )
    assert result.returncode == 0, result.stderr
    record = read(tmp_path / "out.ipynb")
    assert record["parameters"]["isolate"] is False and {row["case"]["vocab"] for row in record["rows"]} == {1000}
    assert {row["case"]["tokens"] for row in record["rows"] if row["study"] == "forward"} == {8, 24}
    mine = {(row["contender"][10:], row["status"]) for row in record["rows"] if row["contender"].startswith("my_")}
    assert mine == {("good", "ok"), ("flattering", "wrong"), ("leaky", "crashed"), ("from_logits", "ok")}
    assert str(tmp_path) not in (tmp_path / "out.ipynb").read_text()


def test_the_sampling_notebooks_parameters_and_ones_own_samplers(tmp_path):
    given = {"batch": "16", "vocab": "1e3", "top_k": "20", "top_p": ".8", "dtype": "fp32"}
    given["extra"] = "my_module:sampler,my_module:greedy,my_module:fused"
    result = run(
        tmp_path, *(word for pair in given.items() for word in ("-p", *pair)), source=SHIPPED / "sampling.ipynb"
    )
    assert result.returncode == 0, result.stderr
    rows = [row for row in read(tmp_path / "out.ipynb")["rows"] if row["study"] in (sampling.FILTERED, sampling.FUSED)]
    assert {tuple(row["case"][key] for key in given if key != "extra") for row in rows} == {
        (16, 1000, 20, 0.8, "float32")
    }
    mine = {(row["contender"][10:], row["status"]) for row in rows if row["contender"].startswith("my_")}
    assert mine == {("sampler", "ok"), ("greedy", "wrong"), ("fused", "ok")}


def test_the_fp8_notebooks_shapes_and_ones_own_products(tmp_path):
    given = {"m": "7", "n": "[200,136]", "k": "3e2", "extra": "my_module:gemm,my_module:one_scale_a_block"}
    result = run(
        tmp_path, *(word for pair in given.items() for word in ("-p", *pair)), source=SHIPPED / "fp8_gemm.ipynb"
    )
    assert result.returncode == 0, result.stderr
    rows = [row for row in read(tmp_path / "out.ipynb")["rows"] if row["study"] in (fp8_gemm.PRODUCT, fp8_gemm.CHAIN)]
    assert {tuple(row["case"][size] for size in "mnk") for row in rows} == {(7, 200, 300), (7, 136, 300)}
    mine = {(row["contender"][10:], row["status"]) for row in rows if row["contender"].startswith("my_")}
    assert mine == {("gemm", "ok"), ("one_scale_a_block", "wrong")}


def test_the_attention_notebooks_shape_and_ones_own_kernels(tmp_path):
    given = {"tokens": "1e2", "heads": "3", "head_dim": "64", "window": "0", "dtype": "fp16"}
    given["extra"] = "my_module:attention,my_module:no_sinks"
    source = SHIPPED / "prefill_attention.ipynb"
    result = run(tmp_path, *(word for pair in given.items() for word in ("-p", *pair)), source=source)
    assert result.returncode == 0, result.stderr
    rows = read(tmp_path / "out.ipynb")["rows"]
    swept = [row for row in rows if row["study"] == prefill_attention.SWEEP]
    assert {tuple(row["case"][key] for key in given if key != "extra") for row in swept} == {(100, 3, 64, 0, "float16")}
    mine = {(row["contender"][10:], row["status"]) for row in rows if row["contender"].startswith("my_")}
    assert mine == {("attention", "ok"), ("no_sinks", "wrong")}
    assert {row["status"] for row in rows if row["contender"] in ("SDPA", "4: pipeline, BLAS", "BLAS")} == {"ok"}


def test_the_qwen3_notebook_on_a_saved_folder_with_ones_own_text_and_kernels(tmp_path):
    saved(tmp_path / "my model", "qwen3_moe")
    (tmp_path / "my_module.py").write_text(MODULE)
    (tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "w3 w4 w5 w9"}]}\n' * 20)
    given = {"model": tmp_path / "my model", "text": tmp_path / "chat.jsonl", "tokens": "50,1e2"}
    given["extra"] = "my_module:good,my_module:flattering"
    command = [sys.executable, "-m", "workbench", "run", "qwen3", "--out", "out"]
    command += [str(word) for pair in given.items() for word in ("-p", *pair)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    record, text = read(tmp_path / "out/qwen3.ipynb"), (tmp_path / "out/qwen3.ipynb").read_text()
    assert (record["title"], record["model"]["weights"], record["model"]["tokens"]) == ("my model", "real", 79)
    assert str(tmp_path) not in text and "w3 w4" not in text and record["agreement"]["reason"] is None
    mine = {(row["contender"][10:], row["status"]) for row in record["rows"] if row["contender"].startswith("my_")}
    assert mine == {("good", "ok"), ("flattering", "wrong")}


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("vocabb", "5", "no parameter vocabb. Did you mean vocab?"), ("extra", "my_module:absent", "cannot be imported")],
)
def test_a_bad_parameter_fails_the_run(tmp_path, name, value, cause):
    result = run(tmp_path, "-p", name, value)
    assert result.returncode != 0 and cause in result.stderr


@pytest.mark.parametrize("end", ["kills", "interrupts"])
def test_a_run_that_was_cut_short_says_so_and_keeps_its_rows(tmp_path, end):
    run(tmp_path, "-p", "extra", f"my_module:{end}")
    record = read(tmp_path / "out.ipynb")
    assert not record["complete"] and {row["study"] for row in record["rows"]} == {"forward"}
    assert "This run has not finished" in (tmp_path / "out.ipynb").read_text()
