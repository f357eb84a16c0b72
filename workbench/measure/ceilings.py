"""The device's matrix rate and memory bandwidth, measured as the contenders are."""

import dataclasses
from statistics import median

import torch

from workbench.measure import rounds, timers
from workbench.measure.study import Settings
from workbench.measure.timers import Step


def _ms(step: Step, settings: Settings) -> float:
    step.run(None)
    take = rounds.turn(step, timers.pace(step, torch.device(settings.device)), 0, settings)
    times = [(take(), counts) for _, counts in rounds.order({"": None}, settings)]
    return median(ms for ms, counts in times if counts)


def measure(settings: Settings) -> dict[str, float | str]:
    """On random data, since zeros draw less power and so run faster. A copy counts its read and its write."""
    device, settings = torch.device(settings.device), dataclasses.replace(settings, seconds=0.2)
    size, dtype, count = (8192, torch.bfloat16, 1 << 28) if device.type == "cuda" else (768, torch.float32, 1 << 24)
    a, b, c = torch.randn((3, size, size), dtype=dtype, device=device)
    source, copy = torch.randn((2, count), dtype=dtype, device=device)
    return {
        "tflops": 2 * size**3 / _ms(Step(lambda _: torch.mm(a, b.T, out=c)), settings) / 1e9,
        "dtype": str(dtype).removeprefix("torch."),
        "gb_per_s": 2 * source.nbytes / _ms(Step(lambda _: copy.copy_(source)), settings) / 1e6,
    }
