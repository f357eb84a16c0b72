"""Measures the measuring: how often a race errs on this card, and how well the timers agree."""

from collections.abc import Callable, Iterator
from statistics import median

import torch
from torch import Tensor

from workbench import testing
from workbench.measure import counts
from workbench.measure.study import Case, Settings, Study
from workbench.report.text import figure, markdown, markdown_table
from workbench.studies.run import Run

SIZE, DEPTH = 8192, 6400
PADDED = DEPTH * 102 // 100  # zeros beyond DEPTH: the same result for 2% more steps


def _inputs(case: Case, device: torch.device) -> tuple[Tensor, ...]:
    operands = torch.randn(2, SIZE, PADDED, device=device, dtype=torch.bfloat16)
    operands[0, :, DEPTH:] = 0
    return tuple(operands)


def _gemm(depth: int) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: a[:, :depth] @ b[:, :depth].T


def _verdicts(tries: int) -> Iterator[list[str]]:
    run = Run("calibration", Settings("cuda"), True, {}, ())
    study = Study("calibration", [{"try": i} for i in range(tries)], _inputs, _gemm(DEPTH), "baseline")
    run.race(study, {"baseline": _gemm(DEPTH), "itself": _gemm(DEPTH), "planted": _gemm(PADDED)})
    itself, planted = (
        [row for row in run.record["rows"] if row["contender"] == name] for name in ("itself", "planted")
    )
    claims, finds = (
        sum(r["verdict"] != "no difference shown" for r in itself),
        sum(r["verdict"] == "slower" for r in planted),
    )
    size = median(1 / row["speedup"] - 1 for row in planted)
    gemm = f"a GEMM of {figure(median(row['ms'] for row in itself))} ms"
    yield [f"{gemm} against itself: a difference claimed", f"{claims} of {tries}", "≤ 5%", _met(claims <= 0.05 * tries)]
    yield [
        f"the same, 2% deeper ({size:+.1%} measured): found",
        f"{finds} of {tries}",
        "≥ 95%",
        _met(finds >= 0.95 * tries),
    ]


def _met(met: bool) -> str:
    return "met" if met else "MISSED"


def _three_timers(call: Callable[[], object], cold: bool = True) -> list[float]:
    timers = (
        testing.bench_gpu_time_with_cuda_event,
        testing.bench_gpu_time_with_cudagraph,
        testing.bench_gpu_time_with_cupti,
    )
    return [median(timer(call, cold_l2_cache=cold)) for timer in timers]


def _timers() -> Iterator[list[str]]:
    """On copies, whose time does not follow the clock, so that the timers need not take turns."""
    large, small, cached = (torch.randn(2, size, device="cuda") for size in (360 << 20, 1 << 20, 3 << 20))
    times = _three_timers(lambda: large[0].copy_(large[1]))
    yield [
        "a long copy, ms: events, graph, CUPTI",
        ", ".join(f"{ms:.4f}" for ms in times),
        "within 3%",
        _met(max(times) <= 1.03 * min(times)),
    ]
    times = [ms * 1e3 for ms in _three_timers(lambda: torch.neg(small[1], out=small[0]))]
    yield [
        "a short kernel, µs: events, graph, CUPTI",
        ", ".join(map(figure, times)),
        "the last two within 1 µs",
        _met(abs(times[1] - times[2]) <= 1),
    ]
    cold, warm = (
        median(testing.bench_gpu_time_with_cudagraph(lambda: cached.amax(0), cold_l2_cache=c)) for c in (True, False)
    )
    rates = [counts.gb_per_s(cached.nbytes, ms) for ms in (cold, warm)]
    ceiling = counts.gb_per_s(large.nbytes, _three_timers(lambda: large[0].copy_(large[1]))[0])
    yield [
        f"reading {cached.nbytes >> 20} MiB in a graph, GB/s: cold, warm",
        ", ".join(map(figure, rates)),
        f"cold below warm, and below {figure(ceiling)}",
        _met(rates[0] < min(rates[1], ceiling)),
    ]


def calibrate(tries: int) -> str:
    if not torch.cuda.is_available():
        raise ValueError("calibration needs a GPU, and torch finds none")
    rows = [*_verdicts(tries), *_timers()]
    return markdown_table([markdown(torch.cuda.get_device_name()), "measured", "target", ""], rows)
