"""What users wrote stays text, and what identifies their machine stays out."""

import csv
import io
import socket
from pathlib import Path

import mistune
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st

from tests.report.records import record
from workbench.report import export, plots, tables
from workbench.report.privacy import scrub
from workbench.report.text import figure, interval, markdown, markdown_table

AWKWARD = "=1+1 | <script>x</script> *a* _b_ $\\nope{$ [c](d)"


@given(st.text("ab_*|`<>[]()\\&$#~!;", min_size=1, max_size=12))
def test_markdown_renders_as_it_was_written(name):
    page = BeautifulSoup(mistune.html(markdown_table(["a", "b"], [[markdown(name), "end"]])), "html.parser")
    assert [cell.text for cell in page.find_all("td")] == [name, "end"]


def test_a_name_stays_text_in_tables_plots_and_csv():
    run = record(name=AWKWARD)
    page = BeautifulSoup(tables.timings(run).html, "html.parser")
    assert AWKWARD in [cell.text for cell in page.find_all("td")] and page.script is None
    assert plots.latency(run).png.startswith(b"\x89PNG")
    exported = list(csv.DictReader(io.StringIO(export.csv(run))))[1]
    assert (exported["contender"], exported["case.tokens"]) == (f"'{AWKWARD}", "4096")


def test_a_contender_keeps_its_colour_as_the_record_grows():
    run = record()
    before = plots.Canvas(run, "").looks
    run["rows"].append(run["rows"][0] | {"contender": "mine"})
    after = plots.Canvas(run, "").looks
    assert before.items() <= after.items() and len({look["color"] for look in after.values()}) == 3


@pytest.mark.parametrize(("value", "shown"), [(12345.6, "12,346"), (99.96, "100"), (1.0, "1.00"), (2.5e-5, "2.5e-05")])
def test_figures(value, shown):
    assert figure(value) == shown


def test_a_tiny_speedup_keeps_two_digits():
    assert interval(0.000304, 0.00028, 0.00033) == "0.00030× [0.00028, 0.00033]"


def test_scrub(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghijkl")
    text = f"File '{Path.home()}/code/kernel.py' on {socket.gethostname()}: /tmp/x/lib.so, hf_abcdefghijkl, 3/4 GB/s"
    assert scrub(text) == "File 'kernel.py' on <hidden>: lib.so, <hidden>, 3/4 GB/s"
