import json
import math
from pathlib import Path

import nbformat
import pytest

from tests.report.records import record, saved
from workbench.report import export, tables
from workbench.report.compare import compare
from workbench.report.record import RunError, races, read, strict


def as_javascript_saves(data):
    return json.dumps(
        json.loads(data, parse_float=lambda s: int(float(s)) if float(s).is_integer() else float(s))
    ).encode()


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.decode().encode("utf-16"),
        as_javascript_saves,
    ],
    ids=["crlf", "bom", "utf-16", "jupyterlab"],
)
def test_a_resaved_and_renamed_run_reads_the_same(tmp_path, resave):
    original = saved(tmp_path / "run.ipynb", record())
    (copy := tmp_path / "run (1).txt").write_bytes(resave(original.read_bytes()))
    assert read(copy) == read(original) == record()
    assert races(read(copy)).keys() == races(record()).keys()
    assert export.csv(read(copy)) == export.csv(read(original))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "<<<<<<< HEAD\n" + text, "merge conflicts"),
        (lambda text: text.replace('"outputs"', '"outputs": [], "gone"'), "stripped"),
        (lambda text: text.replace("vnd.workbench", "vnd.other"), "no record"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "newer format 2"),
        (lambda text: text.replace('"rows"', '"lines"'), "damaged record"),
        (lambda text: text.replace('"ms": 1.0', '"ms": null'), "no time"),
        (lambda text: text.replace('"ms": 1.0', '"ms": Infinity'), "no time"),
        (lambda text: '{"cells": [1]}', "damaged notebook"),
        (lambda text: "[]", "neither"),
    ],
)
def test_a_run_that_cannot_be_read_names_the_cause(tmp_path, damage, cause):
    path = saved(tmp_path / "run.ipynb", record())
    path.write_text(damage(path.read_text()))
    with pytest.raises(RunError, match=f"run.ipynb.*{cause}"):
        read(path)


def test_a_notebook_that_stopped_after_its_last_race_is_incomplete(tmp_path):
    notebook = nbformat.read(path := saved(tmp_path / "run.ipynb", record()), 4)
    notebook.cells.append(nbformat.v4.new_code_cell("race()", metadata={"papermill": {"status": "pending"}}))
    nbformat.write(notebook, path)
    assert not read(path)["complete"]


def test_several_races_in_one_notebook_stay_apart(tmp_path):
    merged = read(saved(tmp_path / "run.ipynb", record(1.0), record(1.0), record(3.0)))
    assert [race["rows"]["workbench"]["ms"] for race in races(merged).values()] == [1.0, 3.0]


def test_strict_json_has_no_nan_and_keeps_a_cases_digits():
    entry = {"ms": [math.nan, math.inf, 1.23456789], "case": {"p": 0.123456789}}
    assert strict(entry) == {"ms": [None, None, 1.2346], "case": {"p": 0.123456789}}


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "runs").glob("*/*.ipynb")), ids=lambda p: p.name)
def test_the_committed_runs_open_whole(path):
    run = read(path)
    assert run["complete"] and path.stat().st_size < 500_000
    assert len(export.csv(run).splitlines()) == len(run["rows"]) + 1
    assert compare(run, run, 0.03).regressions == 0
    assert all(row["contender"] in tables.timings(run).text for row in run["rows"])
