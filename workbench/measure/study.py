"""What is raced, and how it is timed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Case = dict[str, Any]  # JSON values. The key "pass" is "forward" (the default), "backward" or "forward+backward".
Contender = Callable[..., Any]
Inputs = Callable[[Case, torch.device], tuple[Any, ...]]
# For an op with no one right result, such as a sampler. It gets the contender, which it may call again, and the results
# of two calls on the case's inputs. It returns fields for the row, with a "reason" if the contender is wrong.
Judge = Callable[[Contender, list[list[Any]]], dict[str, Any]]
PASSES = ("forward", "backward", "forward+backward")


class Unavailable(Exception):
    """A contender that cannot run here raises this, with the reason and the remedy."""


NOTES: set[str] = set()


def note(text: str) -> None:
    """For a contender, to say something in its row: that it fell back to another library, for one."""
    NOTES.add(text)


class Work(NamedTuple):
    """The least that a case must do, whoever does it."""

    flops: float | None = None
    bytes: float | None = None


@dataclass(frozen=True)
class Study:
    name: str
    cases: Sequence[Case]
    inputs: Inputs  # called with every generator seeded
    reference: Contender | None  # plain PyTorch: on fp64 inputs the oracle, and on the real ones the measure of error
    baseline: str  # the contender that speed-ups are against
    work: Callable[[Case], Work] = lambda case: Work()
    yardsticks: Mapping[str, Contender] = field(default_factory=dict)  # such as a bare GEMM: timed, not checked
    outputs: Sequence[str] = ()  # names for the results
    arguments: Sequence[str] = ()  # names for the inputs
    writes: Sequence[int] = ()  # positions of the inputs that the op writes: checked, and restored before each call
    tolerance: tuple[float, float] | None = None  # (atol, rtol), in place of the rule in accuracy.py
    judge: Callable[[Case, tuple[Any, ...]], Judge] | None = None  # made from the inputs, in place of a reference
    timer: str | None = None  # on a GPU, in place of the settings'
    replayed: bool = False  # whether each contender is also timed in a CUDA graph, for its row's `graph_ms`
    timed: bool = True  # False in a study of errors alone, whose rows get a rough time and no speed-up

    def __post_init__(self) -> None:
        for case in self.cases:
            if case.get("pass", "forward") not in PASSES:
                raise ValueError(f"pass must be one of {PASSES}, got {case['pass']!r}")


@dataclass(frozen=True)
class Settings:
    device: str
    timer: str = "events"  # a key of timers.TIMERS
    cold: bool = True  # whether each call finds L2 flushed
    load: str = "sustained"  # or "burst": the card rests before each call
    seconds: float = 0.5  # of timing a case; see rounds.order
    max_rounds: int = 200
    timeout: float = 300.0  # seconds for one step of one contender, compiling included
    seed: int = 0

    def __post_init__(self) -> None:
        for name, allowed in ("timer", ("events", "graph", "cupti")), ("load", ("sustained", "burst")):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, got {getattr(self, name)!r}")
        for name in "seconds", "timeout":
            if not (isinstance(value := getattr(self, name), int | float) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a positive number, got {value!r}")
        if self.timer != "events" and torch.device(self.device).type != "cuda":
            raise ValueError(f"timer {self.timer!r} needs a GPU, got inputs on {self.device}")
