import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from tests.races import notebook
from tests.report.records import record, saved
from workbench.cli import main
from workbench.report.dashboard import BEGIN, END
from workbench.report.record import read

RACE = """
import os, sys, torch, workbench as wb
print("warned by", os.path.abspath("some/file.py"), file=sys.stderr)
if fail == "kernel":
    os._exit(1)
assert not fail, "asked to fail"
wb.race({"torch": torch.neg}, (torch.ones(size),), seconds=0.01, isolate=False)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def workbench(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_run_files_a_report_and_a_failure_never_replaces_it(tmp_path):
    notebook(Path("my {own}.ipynb"), RACE, parameters="size = 3\nfail = False")
    assert workbench("run", tmp_path / "my {own}.ipynb", "-p", "size", "7", "--html").exit_code == 0
    report = Path("runs/cpu/my {own}.ipynb")
    good = report.read_text()
    assert read(report)["rows"][0]["case"]["name"] == "float32[7]"
    assert "/tmp/" not in good and str(tmp_path) not in good and "input_path" not in good
    assert "<table>" in report.with_suffix(".html").read_text()
    for how, cause in ("True", "asked to fail"), ("kernel", "Kernel died"):
        result = workbench("run", "my {own}", "-p", "fail", how)
        assert result.exit_code == 2 and cause in result.stderr
        assert report.read_text() == good and Path("runs/my {own}.failed.ipynb").exists()
    assert workbench("compare", report, report).exit_code == 0


def test_a_notebook_that_fails_does_not_cost_the_next_its_report():
    notebook(Path("first.ipynb"), "raise OSError('no network')")
    notebook(Path("second.ipynb"), RACE, parameters="size = 3\nfail = False")
    result = workbench("run", "first", "second")
    assert result.exit_code == 2 and "no network" in result.stderr and read("runs/cpu/second.ipynb")["complete"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "absent"], "one of fp8_gemm, linear_logp"),
        (["run", "-p", "vocabb", "5"], "Did you mean vocab?"),
        (["run", "mine.ipynb", "--out", "."], "would replace"),
        (["run", "broken.ipynb"], "no notebook that papermill can read"),
        (["export", "absent.ipynb"], "cannot be read"),
        (["compare", "mine.ipynb", "mine.ipynb"], "never run"),
        (["compare", "a", "b", "--threshold", "much"], "percentage"),
        (["dashboard"], "no folder runs"),
    ],
)
def test_what_cannot_be_done_exits_with_2_and_the_cause(arguments, cause):
    notebook(Path("mine.ipynb"), "1")
    Path("broken.ipynb").write_text('{"cells": [')
    result = workbench(*arguments)
    assert result.exit_code == 2 and cause in result.stderr


def test_init_never_overwrites():
    workbench("init")
    copy = Path("notebooks/linear_logp.ipynb")
    assert json.loads(copy.read_text())["cells"]
    copy.write_text("edited")
    assert "left as it is" in workbench("init").stdout and copy.read_text() == "edited"


@pytest.mark.parametrize(("threshold", "code"), [("3%", 1), ("3", 1), ("0.03", 1), ("10", 0), ("0.1", 0), ("0.1%", 1)])
def test_compare_exits_with_1_on_a_regression(threshold, code):
    runs = saved(Path("old.ipynb"), record()), saved(Path("new.ipynb"), record(1.06))
    assert workbench("compare", *runs, "--threshold", threshold).exit_code == code


def test_export():
    path = saved(Path("run.ipynb"), record())
    assert json.loads(workbench("export", path, "--json").stdout) == record()["rows"]
    rows = csv.DictReader(io.StringIO(workbench("export", path, "--csv").stdout))
    assert [(row["contender"], float(row["ms"])) for row in rows] == [("torch", 2), ("workbench", 1)]


def test_dashboard_check_fails_until_the_pages_match_the_runs():
    readme = Path("README.md")
    readme.write_text(f"{BEGIN}\n{END}\n")
    saved(Path("runs/h100/linear_logp.ipynb"), record(1.25))
    assert [workbench("dashboard", *flag).exit_code for flag in (["--check"], [], ["--check"])] == [1, 0, 0]
    readme.write_bytes(readme.read_bytes().replace(b"\n", b"\r\n"))
    assert workbench("dashboard", "--check").exit_code == 0
    readme.write_text(readme.read_text().replace("1.25 ms", "1.05 ms"))
    assert workbench("dashboard", "--check").exit_code == 1


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_doctor(gpu, monkeypatch):
    if not gpu:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = subprocess.run([sys.executable, "-m", "workbench", "doctor"], capture_output=True, text=True, check=True)
    works = {line.split("  ")[0] for line in result.stdout.splitlines() if line.endswith(" works")}
    hopper = gpu and torch.cuda.get_device_capability() == (9, 0)
    for family in "", ", sampling", ", FP8", ", attention":
        assert [f"back end {name}{family}" in works for name in ("torch", "triton", "hopper")] == [True, gpu, hopper]
    assert "flashinfer-python" in result.stdout
