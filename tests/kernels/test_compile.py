"""Every GPU kernel compiles, with no GPU at hand."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from workbench.kernels.sources import KERNELS
from workbench.studies.offline import TARGETS


def launched_kernels():
    return {
        name for file in KERNELS.rglob("*.py") for name in re.findall(r"@kernel(?s:.*?)\ndef (\w+)", file.read_text())
    }


@pytest.mark.parametrize(
    ("target", "dtype"),
    [*((target, "bfloat16") for target in TARGETS), ("sm_90", "float32"), ("gfx1151", "float32"), ("sm_80", "float16")],
)
def test_triton_kernels_compile_once_for_all_row_counts(target, dtype):
    more_counts = ["200"] * ((target, dtype) == ("sm_90", "bfloat16"))
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_only", target, dtype, *more_counts],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    unused = {"_estimate_origin"} if dtype == "float16" else set()  # fp16 keeps no exponentials
    assert {kernel["kernel"] for kernel in kernels} == launched_kernels() - unused
    assert [kernel for kernel in kernels if kernel["rows"] != kernels[0]["rows"]] == []
    assert max(kernel["shared_bytes"] for kernel in kernels) <= TARGETS[target][1]
