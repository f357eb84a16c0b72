"""Measures the measuring: how well the timers agree on this card, and how often a race errs."""

from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench import testing
from workbench.measure import counts
from workbench.measure.study import Case, Settings, Study
from workbench.report.text import figure, markdown, markdown_table
from workbench.studies.run import Run

SIZE, DEPTH = 8192, 6400
PADDED = DEPTH * 102 // 100  # zeros beyond DEPTH: the same result for 2% more steps


class Finding(NamedTuple):
    title: str
    measured: str
    target: str
    met: bool


def _three_timers(call: Callable[[], object]) -> list[float]:
    ways: list[dict[str, Any]] = [{}, {"use_cuda_graph": True}, {"enable_cupti": True}]
    return [median(testing.bench_gpu_time(call, **way)) for way in ways]


def _timers() -> Iterator[Finding]:
    """On kernels that memory bounds: their time does not follow the clock, so the timers need not take turns."""
    large, small, cached = (torch.randn(2, size, device="cuda") for size in (360 << 20, 1 << 20, 2 << 20))
    long = _three_timers(lambda: torch.neg(large[1], out=large[0]))
    shown = ", ".join(f"{ms:.3f}" for ms in long)
    yield Finding("a long kernel by events, graph and CUPTI, ms", shown, "within 3%", max(long) <= 1.03 * min(long))
    # The second is the hard case: of the two timers, only the graph's pays for writing the results back to memory.
    short = {
        "a 5 µs kernel": lambda: torch.cuda._sleep(8000),
        "one that writes 4 MiB": lambda: torch.neg(small[1], out=small[0]),
    }
    for name, call in short.items():
        _, graph, cupti = (ms * 1e3 for ms in _three_timers(call))
        yield Finding(
            f"{name} by graph and CUPTI, µs", f"{graph:.2f}, {cupti:.2f}", "within 1 µs", abs(graph - cupti) <= 1
        )
    times = (testing.bench_gpu_time_with_cudagraph(cached.neg_, cold_l2_cache=cold) for cold in (True, False))
    cold, warm = (counts.gb_per_s(2 * cached.nbytes, median(ms)) for ms in times)
    ceiling = counts.gb_per_s(large.nbytes, min(long))
    title, target = "16 MiB in a graph, cold and warm, GB/s", f"cold below warm and {figure(ceiling)}"
    yield Finding(title, f"{figure(cold)}, {figure(warm)}", target, cold < min(warm, ceiling))


def _inputs(case: Case, device: torch.device) -> tuple[Tensor, ...]:
    a, b = (torch.randn(SIZE, PADDED, device=device, dtype=torch.bfloat16) for _ in range(2))
    a[:, DEPTH:] = 0
    return a, b


def _gemm(depth: int) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: a[:, :depth] @ b[:, :depth].T


def _verdicts(tries: int, seconds: float) -> Iterator[Finding]:
    """Each try is a whole race under sustained load, where the power limit moves the clock most."""
    run = Run("calibration", Settings("cuda", seconds=seconds), True, {}, ())
    study = Study("calibration", [{"try": i} for i in range(tries)], _inputs, _gemm(DEPTH), "baseline")
    run.race(study, {"baseline": _gemm(DEPTH), "itself": _gemm(DEPTH), "planted": _gemm(PADDED)})
    same, planted = ([row for row in run.record["rows"] if row["contender"] == name] for name in ("itself", "planted"))
    claims = sum(row["verdict"] != "no difference shown" for row in same)
    ms, rounds = median(row["ms"] for row in same), median(len(row["samples_ms"]) for row in same)
    title = f"a GEMM of {figure(ms)} ms against itself, {rounds:g} rounds: a difference claimed"
    yield Finding(title, f"{claims} of {tries}", "≤ 5%", claims <= 0.05 * tries)
    finds, size = sum(row["verdict"] == "slower" for row in planted), median(1 / row["speedup"] - 1 for row in planted)
    yield Finding(f"2% more depth ({size:+.1%} in time): found", f"{finds} of {tries}", "≥ 95%", finds >= 0.95 * tries)


def calibrate(tries: int, seconds: float) -> Iterator[str]:
    """Yields the lines of a Markdown table, each as soon as it is measured."""
    if not torch.cuda.is_available():
        raise ValueError("calibration needs a GPU, and torch finds none")
    yield markdown_table([markdown(torch.cuda.get_device_name()), "measured", "target", ""], [])
    for findings in _timers(), _verdicts(tries, seconds):
        for title, measured, target, met in findings:
            yield f"| {title} | {measured} | {target} | {'met' if met else 'MISSED'} |"
