import pytest

from tests.report.records import record, saved
from workbench.report.dashboard import BEGIN, END, STALE, folder, pages
from workbench.report.record import RunError


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ({"name": "NVIDIA H100 80GB HBM3"}, "h100"),
        ({"name": "NVIDIA H100 PCIe"}, "h100-pcie"),
        ({"name": "NVIDIA A100-SXM4-80GB"}, "a100"),
        ({"name": "NVIDIA GH200 480GB"}, "gh200-480gb"),
        ({"name": "AMD Instinct MI300X", "architecture": "gfx942"}, "mi300x"),
        ({"name": "Radeon 8060S Graphics", "architecture": "gfx1151"}, "gfx1151"),
        ({"name": "CPU (x86_64)", "type": "cpu"}, "cpu"),
    ],
)
def test_folders(device, expected):
    assert folder(device) == expected


def test_pages_follow_the_runs(tmp_path):
    runs, readme = tmp_path / "runs", tmp_path / "README.md"
    saved(runs / "h100/linear_logp.ipynb", record(1.25))
    saved(runs / "h200/linear_logp.ipynb", record(0.5, kernel_hash="older"))
    saved(runs / "h100/linear_logp.failed.ipynb", record(complete=False))
    readme.write_text(f"before\n{BEGIN}\n9.99 ms\n{END}\nafter\n")
    made = pages(runs, readme, lambda files: "then")
    lines = {line.split(" | ")[0][2:]: line for line in made[runs / "README.md"].splitlines()}
    assert "[1.25 ms, 100 MiB, 1.600× (1.592, 1.608)](h100/linear_logp.ipynb)" in lines["H100"]
    assert STALE in lines["H200"] and STALE not in lines["H100"]
    assert all("pending" in lines[name] for name in ("A100", "MI300X", "Strix Halo (gfx1151)"))
    assert made[readme].startswith("before\n") and made[readme].endswith("\nafter\n")
    assert "1.25 ms" in made[readme] and "9.99" not in made[readme]


def test_an_incomplete_run_is_never_published(tmp_path):
    saved(tmp_path / "h100/linear_logp.ipynb", record(complete=False))
    with pytest.raises(RunError, match="incomplete"):
        pages(tmp_path, tmp_path / "none", lambda files: "then")
