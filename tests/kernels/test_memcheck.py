"""compute-sanitizer finds no bad access in any kernel."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.kernels.paths import HOPPER
from tests.kernels.test_compile import launched_kernels
from tests.kernels.under_memcheck import CASES
from workbench.kernels.sources import CSRC

SANITIZER = "compute-sanitizer", "--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "1"


def launched(arguments):
    result = subprocess.run(
        [*SANITIZER, sys.executable, "-m", "tests.kernels.under_memcheck", *arguments],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor has bounds of its own
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout + result.stderr
    return result.stdout.splitlines()


@pytest.mark.gpu
@pytest.mark.skipif(not (HOPPER and shutil.which(SANITIZER[0])), reason="needs Hopper and the CUDA toolkit")
def test_every_kernel_is_clean():
    calls = [["yardsticks"], *([name, *backend] for name in CASES for backend in ([], ["triton"]))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        seen = {line for lines in pool.map(launched, calls) for line in lines}
    assert (launched_kernels() | {file.stem for file in CSRC.glob("*.cu")}) - seen == set()
