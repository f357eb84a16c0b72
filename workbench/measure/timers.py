"""The timers. Each takes a step and gives a function that returns n samples in ms."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Sampler = Callable[[int], list[float]]
Cold = bool | int  # whether to flush L2 before each call; a number asks for a flush of at least that many MiB
FLUSH_MS = 0.06  # roughly


class Step(NamedTuple):
    """`run` is timed. `prepare` comes first, untimed, and its result is passed on. `read` lists what `run` gave."""

    run: Callable[[Any], Any]
    prepare: Callable[[], Any] = lambda: None
    read: Callable[[Any], Any] = lambda results: results


@functools.cache  # for good, since graphs read it
def _larger_than_l2(device: int, least_mib: int) -> torch.Tensor:
    size = max(3 * torch.cuda.get_device_properties(device).L2_cache_size, 128 << 20, least_mib << 20)
    size *= 4 if torch.version.hip else 1  # AMD's last level, up to 256 MB, lies beyond the L2 that is reported
    return torch.zeros((size // 4096, 1024), dtype=torch.int32, device=device)


def flush_l2(least_mib: int = 0) -> None:
    """By reading: writing would leave dirty lines for the timed kernel to write back."""
    _larger_than_l2(torch.cuda.current_device(), least_mib).amax(1)


def ticks_per_ms(architecture: str) -> int:
    """Of the clock that torch's spin reads: a fixed 100 MHz on gfx11, and elsewhere the core's, at about its most."""
    return 100_000 if architecture.startswith("gfx11") else 2_000_000


def spin(ms: float) -> None:
    """Keeps the current stream busy, for about as long as asked or longer."""
    architecture = torch.cuda.get_device_properties().gcnArchName if torch.version.hip else ""
    torch.cuda._sleep(int(ms * ticks_per_ms(architecture)))


def _lead_in(step: Step, cold: Cold, head_start_ms: float) -> Any:
    """The spin keeps the device busy while the host queues the call, as a trainer's earlier kernels do."""
    prepared = step.prepare()
    if cold:
        flush_l2(int(cold))
    if head_start_ms > 0:
        spin(head_start_ms)
    return prepared


def _between_events(lead_in: Callable[[], Any], run: Callable[[Any], Any]) -> Callable[[], float]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    prepared = lead_in()
    start.record()
    run(prepared)
    end.record()
    return lambda: start.elapsed_time(end)


def _read(pending: list[Callable[[], float]]) -> list[float]:
    torch.cuda.synchronize()
    return [elapsed() for elapsed in pending]


def events(step: Step, cold: Cold, head_start_ms: float = 0) -> Sampler:
    """Eager calls, each between two CUDA events."""
    return lambda n: _read([_between_events(lambda: _lead_in(step, cold, head_start_ms), step.run) for _ in range(n)])


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all. cuBLAS keeps a workspace for each stream, which pins the cached block that it was cut from."""
    return torch.cuda.Stream(device)


def _abandon(pool: tuple[int, int], stream: torch.cuda.Stream) -> None:
    """After a failed capture, torch 2.11 never frees cached memory again, and refuses to draw random numbers."""
    with contextlib.suppress(RuntimeError):  # where torch has cleaned up itself
        torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        torch._C._cuda_releasePool(stream.device_index, pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):  # its end resets the generator
        torch.zeros(1, device=stream.device)


def capture(work: Callable[[], Any]) -> torch.cuda.CUDAGraph:
    stream, captured = _capture_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # libraries set up for a stream on first use, which a capture forbids
        work()
        pool = torch.cuda.graph_pool_handle()
        try:
            with torch.cuda.graph(captured, pool, stream):
                work()
        except Exception:
            _abandon(pool, stream)
            raise
    return captured


def graph(step: Step, cold: Cold, head_start_ms: float = 0, calls: int = 10) -> Sampler:
    """A CUDA graph of `calls` calls, less one that holds all but the calls: an event node would add microseconds."""
    anchor = torch.zeros(1, device="cuda")

    def repeat(run: Callable[[Any], Any]) -> None:
        anchor.zero_()  # so that neither graph is empty
        for _ in range(calls):
            run(_lead_in(step, cold, 0))

    whole, rest = capture(lambda: repeat(step.run)), capture(lambda: repeat(lambda prepared: None))

    def ready(captured: torch.cuda.CUDAGraph) -> torch.cuda.CUDAGraph:
        anchor.zero_()  # which also keeps it alive for the graphs
        spin(0.1)  # hides the graph's launch
        return captured

    def sample(n: int) -> list[float]:
        times = _read(
            [
                _between_events(functools.partial(ready, g), torch.cuda.CUDAGraph.replay)
                for _ in range(n)
                for g in (whole, rest)
            ]
        )
        return [(both - without) / calls for both, without in zip(times[::2], times[1::2], strict=True)]

    return sample


def cupti(step: Step, cold: Cold, head_start_ms: float = 0) -> Sampler:
    """From the start of a call's first kernel to the end of its last, by CUPTI's timestamps."""
    marker = torch.zeros(1, dtype=torch.int16, device="cuda")

    def sample(n: int) -> list[float]:
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            marker.bitwise_not_()  # the first activity, which tells the marker's name
            for _ in range(n):
                prepared = _lead_in(step, cold, head_start_ms)
                marker.bitwise_not_()
                step.run(prepared)
                marker.bitwise_not_()
            torch.cuda.synchronize()
        recorded = profile.profiler.kineto_results.events() if profile.profiler else []
        on_device = [e for e in recorded if e.device_type() == torch.autograd.DeviceType.CUDA]
        return spans_between_markers([(e.start_ns(), e.end_ns(), e.name()) for e in on_device], n)

    return sample


def spans_between_markers(activities: list[tuple[int, int, str]], n: int) -> list[float]:
    if not activities:
        raise RuntimeError("CUPTI recorded nothing: it is missing, or another profiler holds it. Use another timer.")
    (_, _, name), *activities = sorted(activities)
    marks = [i for i, activity in enumerate(activities) if activity[2] == name]
    if len(marks) != 2 * n:
        raise RuntimeError(f"CUPTI recorded {len(marks)} of the {2 * n} marks around the calls")
    calls = [activities[begin + 1 : end] for begin, end in zip(marks[::2], marks[1::2], strict=True)]
    if not all(calls):
        raise RuntimeError("CUPTI saw a call that ran nothing on the GPU")
    return [(max(end for _, end, _ in call) - call[0][0]) / 1e6 for call in calls]


def wall_clock(step: Step) -> Sampler:
    """For the CPU, whose caches are left warm."""

    def once() -> float:
        prepared, start = step.prepare(), time.perf_counter()
        step.run(prepared)
        return (time.perf_counter() - start) * 1e3

    return lambda n: [once() for _ in range(n)]


TIMERS: dict[str, Callable[[Step, Cold, float], Sampler]] = {"events": events, "graph": graph, "cupti": cupti}


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Pace(NamedTuple):
    """Rough times of one call on an idle device."""

    host_ms: float  # until the call returns
    total_ms: float  # until its work is done

    def head_start_ms(self, idle: bool = False) -> float:
        """The host needs one on an idle device, and where it would not run ahead of a busy one by itself."""
        needed = idle or (self.total_ms < 3 * self.host_ms + 0.1 and self.host_ms < 5)
        margin = 1 if idle else 0.02  # a host that has slept takes a few hundred µs longer over its first call
        return min(1.5 * self.host_ms + margin, 10) if needed else 0


def pace(step: Step, device: torch.device, calls: int | None = None) -> Pace:
    """The best of `calls` calls: by default up to 10, as many as fit in 20 ms."""
    paces: list[Pace] = []
    while len(paces) < (calls or 10) and (calls or sum(p.total_ms for p in paces) < 20):
        prepared = step.prepare()
        synchronize(device)
        start = time.perf_counter()
        step.run(prepared)
        returned = time.perf_counter()
        synchronize(device)
        paces.append(Pace((returned - start) * 1e3, (time.perf_counter() - start) * 1e3))
    return Pace(*map(min, zip(*paces, strict=True)))
