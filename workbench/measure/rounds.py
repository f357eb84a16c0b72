"""Interleaved timing. In each round every contender has one turn, in a new random order, which gives one sample."""

import math
import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from statistics import median

import torch

from workbench.measure import timers
from workbench.measure.statistics import MIN_ROUNDS
from workbench.measure.study import Settings
from workbench.measure.timers import Pace, Step

# The power limit answers over tens of ms, so a short call would ride on the clocks that its neighbour left. Turns
# are therefore as long as the slowest call, within these bounds. Longer ones lost: the limit also swings the clock
# over about a second, which only many rounds average out.
SHORTEST_TURN_MS, LONGEST_TURN_MS = 1.0, 25.0
HEAT_SECONDS = 0.3
FAR_BEHIND = 1.5  # times the baseline's time
STALLED_MS = -0.002  # a graph timer reads less only if the graph that it subtracts was held up


def turn(step: Step, pace: Pace, slowest_ms: float, settings: Settings) -> Callable[[], float]:
    """Returns a function that takes one turn."""
    if torch.device(settings.device).type != "cuda":
        sample, calls = timers.wall_clock(step), math.ceil(SHORTEST_TURN_MS / pace.total_ms)
        return lambda: median(sample(calls))
    burst = settings.load == "burst"
    head_start = pace.head_start_ms(idle=burst)
    if settings.timer == "graph":  # its ten calls hide an event's cost; a long call needs no such help
        in_graph = 10 if pace.total_ms < 1 else 1
        sample = timers.graph(step, settings.cold, calls=in_graph)
        each_ms = in_graph * (pace.total_ms + 2 * timers.FLUSH_MS)
    else:
        sample = timers.TIMERS[settings.timer](step, settings.cold, head_start)
        each_ms = pace.total_ms + head_start + timers.FLUSH_MS
    calls = max(round(min(max(slowest_ms, SHORTEST_TURN_MS), LONGEST_TURN_MS) / each_ms), 1)
    # A first, unrecorded call fills the queue and takes what the previous contender left in the caches.
    unrecorded = int(pace.total_ms < LONGEST_TURN_MS)

    def read() -> float:
        if burst:
            time.sleep(min(max(10 * pace.total_ms, 10), 1000) / 1e3)
        return sample(1)[0] if burst else median(sample(unrecorded + calls)[unrecorded:])

    def take() -> float:
        if (ms := read()) < STALLED_MS:
            ms = read()
        if not ms > 0:
            raise RuntimeError(f"the {settings.timer} timer read {ms:.2g} ms: no work reached the current stream")
        return ms

    return take


def order(names: Mapping[str, object], settings: Settings, behind: Collection[str] = ()) -> Iterator[tuple[str, bool]]:
    """Yields whose turn it is, and whether it counts. A name that leaves the mapping gets no more turns.

    Those far `behind` take only the fewest rounds. The time then goes to the others, whose differences are small.
    """
    shuffler = random.Random()  # unseeded, or every run would repeat the same neighbours

    def one_round(without: Collection[str]) -> Iterator[str]:
        return (name for name in shuffler.sample(list(names), len(names)) if name in names and name not in without)

    heats = settings.load == "sustained" and torch.device(settings.device).type == "cuda"
    deadline = time.perf_counter() + (HEAT_SECONDS if heats else 0)
    while names and time.perf_counter() < deadline:
        yield from ((name, False) for name in one_round(behind) if time.perf_counter() < deadline)
    deadline = time.perf_counter() + settings.seconds
    for _ in range(MIN_ROUNDS):
        yield from ((name, True) for name in one_round(()))
    if behind:
        deadline = time.perf_counter() + settings.seconds
    for _ in range(MIN_ROUNDS, settings.max_rounds):
        if time.perf_counter() < deadline:
            yield from ((name, True) for name in one_round(behind))
