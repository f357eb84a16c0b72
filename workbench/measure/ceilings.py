"""The device's matrix rate and memory bandwidth, measured as the contenders are."""

from statistics import median

import torch

from workbench.measure import counts, rounds, timers
from workbench.measure.study import Settings
from workbench.measure.timers import Step


def _ms(step: Step, settings: Settings) -> float:
    step.run(None)
    take = rounds.turn(step, timers.pace(step, torch.device(settings.device)), 0, settings)
    times = [(take(), counted) for _, counted in rounds.order({"": None}, settings)]
    return median(ms for ms, counted in times if counted)


def measure(device: torch.device, fp8: bool = False) -> dict[str, float | str]:
    """On random data, since zeros draw less power and so run faster. A copy counts its read and its write.

    The ceiling is the burst rate: under sustained load, a mix of kernels can draw less power than a GEMM, and beat it.
    With `fp8`, an NVIDIA card that has it multiplies e4m3, with one scale a matrix.
    """
    burst, sustained = (Settings(str(device), load=load, seconds=0.2) for load in ("burst", "sustained"))
    size, dtype, count = (8192, torch.bfloat16, 1 << 28) if device.type == "cuda" else (768, torch.float32, 1 << 24)
    a, b, c = torch.randn((3, size, size), dtype=dtype, device=device)
    source, copy = torch.randn((2, count), dtype=dtype, device=device)
    gemm, flops = Step(lambda _: torch.mm(a, b.T, out=c)), counts.gemm_flops(size, size, size)
    if fp8 and device.type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 9):
        dtype, one = torch.float8_e4m3fn, torch.ones((), device=device)
        x, y = a.to(dtype), b.to(dtype)
        gemm = Step(lambda _: torch._scaled_mm(x, y.T, one, one, out_dtype=c.dtype, use_fast_accum=True))
    return {
        "tflops": counts.tflops(flops, _ms(gemm, burst)),
        **({"sustained_tflops": counts.tflops(flops, _ms(gemm, sustained))} if device.type == "cuda" else {}),
        "dtype": str(dtype).removeprefix("torch."),
        "gb_per_s": counts.gb_per_s(2 * source.nbytes, _ms(Step(lambda _: copy.copy_(source)), sustained)),
    }
