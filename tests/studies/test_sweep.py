import pytest
from click.testing import CliRunner

from workbench.cli import main
from workbench.report.record import read
from workbench.studies.sweep import findings, races
from workbench.studies.sweep.races import COMPILED, OPS, OURS, PORTABLE


def invoke(*arguments):
    return CliRunner().invoke(main, ["sweep", *map(str, arguments)])


@pytest.mark.parametrize("name", OPS)
def test_the_cases_follow_the_seed_and_span_the_rows(name):
    cases = races.chosen([name], 30, 0, on_gpu=True)
    assert cases == races.chosen([name], 30, 0, on_gpu=True) != races.chosen([name], 30, 1, on_gpu=True)
    assert [cases[f"{name}:{index}"]["rows"] for index in (0, 29)] == [1, 131_072] and len(cases) == 32
    assert races.chosen([f"{name}:7"], 30, 0, on_gpu=True) == {f"{name}:7": cases[f"{name}:7"]}


@pytest.mark.parametrize("name", OPS)
def test_each_op_and_its_peers_are_right(name, tmp_path):
    result = invoke(name, "--cases", 5, "--out", tmp_path / "new/sweep.json")
    assert result.exit_code == 0 and "eager, over all peers" in result.stdout, result.output
    record = read(tmp_path / "new/sweep.json")
    assert record["complete"] and {row["status"] for row in record["rows"]} - {"unavailable"} == {"ok"}
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["sweep.json"]


def test_a_wrong_op_is_a_finding(monkeypatch):
    monkeypatch.setitem(OPS, "logp", OPS["logp"]._replace(ours=lambda case, backend, logits, *_: logits[:, 0]))
    result = invoke("logp:1", "--cases", 2)
    assert result.exit_code == 1 and "logp:1, workbench: wrong" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"), [(["logp:30"], "no op or case logp:30"), (["--out", "a.ipynb"], "must not be a notebook")]
)
def test_what_cannot_be_done_is_refused(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = invoke(*arguments)
    assert result.exit_code == 2 and message in result.stderr and not list(tmp_path.iterdir())


def test_the_target_counts_only_peers_of_our_memory_or_accuracy():
    def row(contender, ms, mib, rms):
        figures = {"ms": ms, "graph_ms": ms, "host_ms": 0.06, "mib": mib, "errors": {"logp": {"rms": rms}}}
        return {"study": "logp:0", "case": {"rows": 1}, "contender": contender, "status": "ok"} | figures

    rows = [row(OURS, 1, 10, 1e-6), row(COMPILED, 2, 10, 1e-6), row(PORTABLE, 1.6, 10, 1e-6)]
    rows += [row("large and rough", 0.25, 99, 1e-3), row("large", 0.8, 99, 1e-6), row("rough", 0.95, 10, 1e-3)]
    text = findings.summary({"device": {"type": "cuda"}, "rows": rows}).text
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[2:8] == [
        "in a graph, over peers of our memory or accuracy 1 0.800 0.800 ≥ 0.9 MISSED",
        "in a graph, over all peers 1 0.250 0.250",
        "eager, over all peers 1 0.250 0.250",
        "in torch.compile, over all peers 1 0.125 0.125",
        "host µs, without gradients 1 60.0 60.0 ≤ 50 MISSED",
        "the portable path's time over ours 1 1.60 1.60 ≤ 1.5 MISSED",
    ]
    assert lines[-1] == "logp:0 0.250 large and rough rows 1"
    assert "no peer has either" in findings.summary({"device": {"type": "cuda"}, "rows": rows[:4]}).text
