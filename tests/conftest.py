import os
import signal

import pytest
import torch
from hypothesis import settings

signal.signal(signal.SIGINT, signal.default_int_handler)  # tests send it, and a shell's background jobs ignore it
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for child processes, which fight over the cores and take 20 times as long

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu") and torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # workers share the card, and some tests take a sixth of it
