"""Peak memory of a call, above what was held before it."""

import itertools
import os
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def peak_mib(call: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """Counts what torch allocates, the results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        result = call()
        return result, (torch.cuda.max_memory_allocated(device) - before) / 2**20
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return result, max(itertools.accumulate((size for _, size in changes), initial=0)) / 2**20
