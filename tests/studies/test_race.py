import pytest
import torch

import workbench as wb
from tests.races import softmax
from workbench.report.record import read


def test_a_race_of_named_cases(tmp_path, capsys):
    cases = {"small": (torch.randn(4, 64),), "large": (torch.randn(64, 512),)}
    contenders = {"mine": lambda x: softmax(x.double()).float(), "torch": softmax}
    counts = {"flops": {"small": 1e3, "large": 1e5}, "bytes": lambda x: 2 * x.nbytes}
    result = wb.race(contenders, cases, reference=softmax, seconds=0.01, **counts)
    frame = result.frame
    assert frame[["name", "contender", "status"]].values.tolist() == [[c, n, "ok"] for c in cases for n in contenders]
    assert frame.speedup.notna().tolist() == [True, False] * 2
    assert frame.gb_per_s[3] == pytest.approx(2 * 64 * 512 * 4 / frame.ms[3] / 1e6, rel=1e-3)
    assert frame.tflops[0] == pytest.approx(1e3 / frame.ms[0] / 1e9, rel=1e-3)
    assert "speed-up" in repr(result) and "0/2" in capsys.readouterr().err
    assert result.plot().png.startswith(b"\x89PNG")
    result.save(tmp_path / "run.json")
    assert read(tmp_path / "run.json") == result.record and result.record["complete"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"contenders": [softmax]}, "contenders"),
        ({"contenders": {"a": softmax, "b": 3}}, "contenders"),
        ({"inputs": 3}, "inputs"),
        ({"inputs": {}}, "cases"),
        ({"baseline": "absent"}, "baseline"),
        ({"writes": [4]}, "writes"),
        ({"flops": {"other": 1}}, "flops"),
        ({"atol": -1}, "atol"),
        ({"timer": "graph"}, "needs a GPU"),
        ({"load": "heavy"}, "load"),
        ({"seconds": 0}, "seconds"),
    ],
)
def test_bad_arguments_are_named(change, named):
    with pytest.raises((TypeError, ValueError), match=named):
        wb.race(**{"contenders": {"a": softmax}, "inputs": (torch.ones(3),), "isolate": False} | change)
