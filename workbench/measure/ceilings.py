"""The device's matrix rate and memory bandwidth, measured as the contenders are."""

import dataclasses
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


def _gemms(device: torch.device, dtype: torch.dtype, fp8: bool) -> tuple[torch.dtype, list[tuple[Step, int]]]:
    """Their type, and each with its FLOPs."""
    size = 8192 if device.type == "cuda" else 768
    a, b, c = torch.randn((3, size, size), dtype=dtype, device=device)
    if not (
        fp8 and device.type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 9)
    ):
        return dtype, [(Step(lambda _: torch.mm(a, b.T, out=c)), counts.gemm_flops(size, size, size))]
    a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device=device)

    def scaled(rows: int, fast: bool) -> tuple[Step, int]:
        step = Step(lambda _: torch._scaled_mm(a[:rows], b.T, one, one, out_dtype=dtype, use_fast_accum=fast))
        return step, counts.gemm_flops(rows, size, size)

    return a.dtype, [scaled(rows, fast) for rows in (2048, 4096) for fast in (False, True)]


def measure(device: torch.device, fp8: bool = False, bf16: bool = False) -> dict[str, float | str]:
    """On random data, since zeros draw less power and so run faster. A copy counts its read and its write.

    The ceiling is the burst rate: under sustained load, a mix of kernels can draw less power than a GEMM, and beat it.
    With `fp8`, on an NVIDIA card that has it, it is the best of a few products in e4m3 with one scale a matrix. With
    `bf16`, a CPU's is the better of fp32 and bf16, for which only some have instructions.
    """
    burst, sustained = (Settings(str(device), load=load, seconds=0.2) for load in ("burst", "sustained"))
    dtypes = [torch.bfloat16] if device.type == "cuda" else [torch.float32, *[torch.bfloat16] * bf16]
    shape, element = ((2, 1 << 28), torch.bfloat16) if device.type == "cuda" else ((2, 1 << 24), torch.float32)
    source, copy = torch.randn(shape, dtype=element, device=device)

    def best(settings: Settings, dtype: torch.dtype) -> tuple[float, str]:
        dtype, gemms = _gemms(device, dtype, fp8)
        if dtype.itemsize == 1:  # these are short, and after a rest the host is slow to launch them
            settings = dataclasses.replace(settings, timer="graph")
        return max(counts.tflops(flops, _ms(gemm, settings)) for gemm, flops in gemms), str(dtype)

    tflops, name = max(best(burst, dtype) for dtype in dtypes)
    return {
        "tflops": tflops,
        **({"sustained_tflops": best(sustained, dtypes[0])[0]} if device.type == "cuda" else {}),
        "dtype": name.removeprefix("torch."),
        "gb_per_s": counts.gb_per_s(2 * source.nbytes, _ms(Step(lambda _: copy.copy_(source)), sustained)),
    }
