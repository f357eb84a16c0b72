"""Races the contenders on one case: check, weigh, then time interleaved. A failure is a row like any other."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from statistics import median
from typing import Any, NamedTuple

import torch

from workbench.measure import accuracy, counts, machine, memory, rounds, timers
from workbench.measure.statistics import speedup
from workbench.measure.study import NOTES, Case, Contender, Settings, Study, Unavailable
from workbench.measure.trial import Overwritten, Trial

Row = dict[str, Any]
AGAIN = "\0again"  # the baseline's second entry, which measures the noise
SECOND_CALL = ". Its first call was right: it keeps state, or uses a stream that it does not join"


class Outcome(NamedTuple):
    rows: list[Row]
    conditions: dict[str, Any]


class DeviceLost(RuntimeError):
    """The CUDA context is poisoned, and nothing more can run in this process."""


def describe(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # CUDA's errors give the cause first, and compilers give it last.
    shown = lines[:1] if "CUDA error" in str(error) else lines if len(lines) <= 3 else [lines[0], "…", *lines[-2:]]
    return f"{type(error).__name__}: {' '.join(line[:200] for line in shown)}"


def failure(error: BaseException) -> Row:
    if isinstance(error, Unavailable):
        return {"status": "unavailable", "reason": str(error)}
    if isinstance(error, Overwritten):
        return {"status": "wrong", "reason": f"wrote into its input, {error}"}
    if isinstance(error, ModuleNotFoundError):
        return {"status": "unavailable", "reason": f"{error}: install the package that provides it"}
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return {"status": "oom", "reason": "out of memory"}
    return {"status": "crashed", "reason": describe(error)}


class _Race:
    def __init__(self, study: Study, case: Case, settings: Settings, announce: Callable[[str | None], None]) -> None:
        self.study, self.case, self.settings, self.announce = study, case, settings, announce
        self.device = torch.device(settings.device)
        self.rows: dict[str, Row] = {}
        self.ready: dict[str, tuple[timers.Step, timers.Pace]] = {}
        self.turns: dict[str, Callable[[], float]] = {}

    def drop(self, name: str, row: Row) -> None:
        self.rows[name] = row
        for entry in (name, AGAIN) if name == self.study.baseline else (name,):
            self.ready.pop(entry, None)
            self.turns.pop(entry, None)

    @contextlib.contextmanager
    def blame(self, entry: str) -> Iterator[None]:
        """What goes wrong inside is this contender's row."""
        name = self.study.baseline if entry == AGAIN else entry
        self.announce(name)
        try:
            yield
            timers.synchronize(self.device)
            self.trial.guard()
        except (Exception, SystemExit) as error:
            try:
                timers.synchronize(self.device)
            except RuntimeError as lost:
                raise DeviceLost(describe(lost)) from error
            self.drop(name, failure(error))
            self.trial.restore()

    def spoil_free_memory(self) -> None:
        """Freed blocks may hold right answers, which a kernel that writes nothing would pass off as its own."""
        blocks = [torch.empty_like(e.values, dtype=e.dtype) for e in self.expected for _ in range(2)]
        for block in blocks:
            block.fill_(math.nan if block.is_floating_point() else 1)

    def call(self, step: timers.Step, again: bool) -> tuple[list[Any], float | None]:
        """The second call is weighed. On a GPU its results are read as the next kernel on the stream would."""
        self.spoil_free_memory()
        if not again:
            return step.read(step.run(step.prepare())), None
        if self.device.type == "cuda":
            self.trial.deliver_late()
        results, mib = memory.peak_mib(functools.partial(step.run, step.prepare()), self.device)
        return [None if result is None else result.detach().clone() for result in step.read(results)], mib

    def compare(self, results: list[Any], again: bool) -> Row:
        found = accuracy.judge(results, self.expected, self.study.tolerance)
        return found._replace(reason=found.reason and found.reason + SECOND_CALL * again).fields()

    def check(self, name: str, contender: Contender) -> None:
        """Calls twice: the first call compiles, and a fault in state that is kept shows on the second."""
        step, yardstick, both = self.trial.step(contender), name in self.study.yardsticks, []
        row: Row = {"yardstick": True} if yardstick else {}
        NOTES.clear()
        for again in False, True:
            results, row["mib"] = self.call(step, again)
            timers.synchronize(self.device)
            if not yardstick and self.judge is not None:
                both.append([result.clone() for result in results])
            elif not yardstick and "reason" not in row:
                row |= self.compare(results, again)
            del results
            self.trial.guard()
        if both and self.judge is not None:
            with torch.no_grad():
                row |= self.judge(contender, both)
        row |= {"note": "; ".join(sorted(NOTES))} if NOTES else {}
        self.rows[name] = {"status": "wrong" if "reason" in row else "ok"} | row
        self.ready[name] = step, timers.pace(step, self.device)

    def far_behind(self) -> list[str]:
        """None, if only the baseline would be left to race on."""
        if AGAIN not in self.ready:
            return []
        slow_ms = rounds.FAR_BEHIND * self.ready[AGAIN][1].total_ms
        behind = [name for name, (_, pace) in self.ready.items() if pace.total_ms > slow_ms]
        return behind if len(behind) < len(self.ready) - 2 else []

    def time(self) -> dict[str, list[float]]:
        if self.study.baseline in self.ready:
            self.ready[AGAIN] = self.ready[self.study.baseline]
        slowest_ms = max((pace.total_ms for _, pace in self.ready.values()), default=0)
        for entry in list(self.ready):
            if entry in self.ready:
                with self.blame(entry):
                    self.turns[entry] = rounds.turn(*self.ready[entry], slowest_ms, self.settings)
        samples: dict[str, list[float]] = {entry: [] for entry in self.turns}
        for entry, counted in rounds.order(self.turns, self.settings, self.far_behind()):
            with self.blame(entry):
                samples[entry] += [self.turns[entry]()] * counted
        return {entry: samples[entry] for entry in self.turns}

    def replay(self) -> None:
        """A contender that cannot be captured keeps its row, with the reason."""
        rows, self.settings = dict(self.rows), dataclasses.replace(self.settings, timer="graph")
        names, self.turns = self.ready.keys() - {AGAIN}, {}
        samples = self.time()
        for name in names:
            found = (
                {"graph_ms": median(samples[name])} if name in samples else {"graph_reason": self.rows[name]["reason"]}
            )
            self.rows[name] = rows[name] | found

    def summarise(self, samples: dict[str, list[float]]) -> dict[str, Any]:
        work, base = self.study.work(self.case), self.study.baseline
        baseline = samples.get(base) if self.rows.get(base, {}).get("status") == "ok" else None
        for name in samples.keys() - {AGAIN}:
            row, ms = self.rows[name], median(samples[name])
            row |= {"ms": ms, "host_ms": self.ready[name][1].host_ms, "samples_ms": samples[name]}
            if row["status"] != "ok" or row.get("yardstick"):
                continue
            row |= {} if work.flops is None else {"tflops": counts.tflops(work.flops, ms)}
            row |= {} if work.bytes is None else {"gb_per_s": counts.gb_per_s(work.bytes, ms)}
            if baseline is not None and name != base:
                found = speedup(baseline, samples[name])
                row |= dict(zip(("speedup", "speedup_low", "speedup_high"), found, strict=True), verdict=found.verdict)
        if baseline is None:
            return {}
        itself = speedup(baseline, samples[AGAIN])
        return {"noise": max(itself.high - 1, 1 - itself.low), "baseline_again_ms": samples[AGAIN]}

    def measure(self, own_processes: int) -> dict[str, Any]:
        with machine.watch(self.device, own_processes) as seen:
            samples = self.time()
        summary = self.summarise(samples)
        if self.study.replayed and self.device.type == "cuda":
            self.replay()
        return seen | summary

    def estimate(self) -> dict[str, Any]:
        for name, (_, pace) in self.ready.items():
            self.rows[name]["ms"] = pace.total_ms
        return {"timed": False}

    def run(self, contenders: Mapping[str, Contender], own_processes: int) -> dict[str, Any]:
        entries = {name: f for name, f in {**contenders, **self.study.yardsticks}.items() if name not in self.rows}
        self.announce(None)
        try:
            self.trial = Trial(self.study, self.case, self.device, self.settings.seed)
            self.judge = self.study.judge and self.study.judge(self.case, self.trial.inputs)
            self.expected = [] if self.judge else self.trial.expectations()
        except (RuntimeError, MemoryError) as error:
            if failure(error)["status"] != "oom":
                raise
            self.rows |= {name: {"status": "oom", "reason": "the inputs and the oracle do not fit"} for name in entries}
            return {}
        for name, contender in entries.items():
            memory.defragment(self.device)
            with self.blame(name):
                self.check(name, contender)
        summary = self.measure(own_processes) if self.study.timed else self.estimate()
        self.announce(None)
        self.trial.restore()
        limits = {} if self.study.tolerance else {e.name: e.limit._asdict() for e in self.expected}
        return {"oracle": self.trial.oracle, "limits": limits, **summary}


def race(
    study: Study,
    case: Case,
    contenders: Mapping[str, Contender],
    settings: Settings,
    failed: Mapping[str, Row],
    announce: Callable[[str | None], None] = lambda name: None,
    own_processes: int = 1,
) -> Outcome:
    """`failed` holds the rows of contenders that are not to run. `announce` hears whose code runs next."""
    torch.compiler.reset()  # over a sweep, a compiled function would otherwise go dynamic and then eager
    device = torch.device(settings.device)
    if study.timer is not None and device.type == "cuda":
        settings = dataclasses.replace(settings, timer=study.timer)
    running = _Race(study, case, settings, announce)
    running.rows |= failed
    with torch.cuda.device(device if device.type == "cuda" else -1), memory.released(device):
        conditions, rows = running.run(contenders, own_processes), running.rows
        del running
    where = {"study": study.name, "case": case}
    cold = settings.cold and device.type == "cuda"
    method = {"timer": settings.timer, "load": settings.load} if device.type == "cuda" else {"timer": "wall clock"}
    return Outcome(
        [
            where | {"contender": name, "ms": None, "mib": None} | rows[name]
            for name in (*contenders, *study.yardsticks)
        ],
        where | {"baseline": study.baseline, **method, "cache": "cold" if cold else "warm"} | conditions,
    )
