"""Peak memory of a call, and keeping one contender's memory out of the next one's way."""

import contextlib
import gc
import itertools
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")


def defragment(device: torch.device) -> None:
    """A small tensor can pin a large cached block, and make a later contender run out of memory."""
    if device.type == "cuda":
        if torch.cuda.memory_reserved(device) > torch.cuda.get_device_properties(device).total_memory / 8:
            torch.cuda.empty_cache()


@contextlib.contextmanager
def released(device: torch.device) -> Iterator[None]:
    """Gives the card back what was taken inside, also where a reference cycle holds it."""
    before = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    yield
    if device.type == "cuda":
        if torch.cuda.memory_allocated(device) > before:
            gc.collect()
        torch.cuda.empty_cache()


def peak_mib(call: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """Counts what torch allocates above what it held before, the results included."""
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
