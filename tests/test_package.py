import ast
import subprocess
import sys
from pathlib import Path

import pytest

from workbench.kernels import sources
from workbench.studies import fp8_gemm, linear_logp, prefill_attention, qwen3, sampling

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {"kernels": {"kernels"}, "measure": {"measure"}, "report": {"report"}}


def test_a_trainer_imports_nothing_heavy():
    script = "import sys, torch; before = set(sys.modules); import workbench; print(*set(sys.modules) - before)"
    loaded = {name.split(".")[0] for name in subprocess.check_output([sys.executable, "-c", script], text=True).split()}
    assert "workbench" in loaded and not loaded & {"pandas", "matplotlib", "IPython", "scipy", "triton", "transformers"}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_go_one_way(layer):
    nodes = [
        node for file in (ROOT / "workbench" / layer).rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))
    ]
    names = [f"{n.module}.{a.name}" for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names]
    names += [f"{a.name}." for n in nodes if isinstance(n, ast.Import) for a in n.names]
    assert {name.split(".")[1] for name in names if name.startswith("workbench.")} == MAY_IMPORT[layer]


def test_a_runs_hash_covers_every_file_that_can_change_a_kernel():
    everything = {*sources.KERNELS.rglob("*.py"), *sources.CSRC.iterdir()}
    patterns = [
        each for study in (fp8_gemm, linear_logp, prefill_attention, qwen3, sampling) for each in study.KERNEL_FILES
    ]
    assert {file.name for file in everything - set(sources.files(patterns))} == {"__init__.py", "sources.py"}
