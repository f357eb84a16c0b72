"""What a sweep's record says: by op, and its worst cases."""

from collections.abc import Callable, Iterable
from statistics import median
from typing import NamedTuple

from workbench.report.record import Record, Row
from workbench.report.tables import Race, of_study, ok_row
from workbench.report.text import Shown, figure, paragraph, table
from workbench.studies.linear_logp import TRAINING
from workbench.studies.sweep.races import COMPILED, OURS, PORTABLE, TENFOLD, USUAL
from workbench.studies.targets import verdict

LEAST_SPEEDUP, MOST_PORTABLE, MOST_GROWTH, SLACK = 0.9, 1.5, 10, 1.1
HOST_US = {"logp": 50, "sample": 50, "fp8_gemm": 50, "prefill_attention": 50}  # and 150 for the others
WITH_PORTABLE_TARGET = "logp", "linear_logp", "sample", "linear_sample"
WORST = 3  # cases that are shown for each op


class Gap(NamedTuple):
    speedup: float
    peer: str
    race: Race


def _replayed(row: Row) -> float | None:
    return row.get("graph_ms")


def _eager(row: Row) -> float:
    """A loop of calls goes at the pace of the slower, the host or the device."""
    return float(max(row["ms"], row["host_ms"]))


def _comparable(peer: Row, ours: Row) -> bool:
    errors = ((error["rms"], ours["errors"][name]["rms"]) for name, error in peer.get("errors", {}).items())
    return bool(peer["mib"] <= SLACK * ours["mib"] + 1 or all(theirs <= SLACK * own for theirs, own in errors))


def _gaps(races: Iterable[Race], ms: Callable[[Row], float | None], own: str = OURS, fair: bool = False) -> list[Gap]:
    """Against each case's best peer, the worst first. If `fair`, one that has our memory or our accuracy."""
    gaps = []
    for race in races:
        if (ours := ok_row(race, own)) and (own_ms := ms(ours)):
            peers = [row for name in race["rows"] if not name.startswith(OURS) and (row := ok_row(race, name))]
            times = [(t, row["contender"]) for row in peers if (t := ms(row)) and (not fair or _comparable(row, ours))]
            gaps += [Gap(best_ms / own_ms, peer, race) for best_ms, peer in sorted(times)[:1]]
    return sorted(gaps, key=lambda gap: gap.speedup)


def failures(record: Record) -> list[Row]:
    ours = [row for row in record["rows"] if row["contender"].startswith(OURS)]
    return [row for row in ours if row["status"] != "ok" or "graph_reason" in row]


def _line(title: str, values: list[float], worst: Callable[..., float], bound: float | None = None) -> list[str]:
    if not values:
        return []
    judged = ["", ""]
    if bound is not None:
        met = verdict([*values], **{"least" if worst is min else "most": bound})
        judged = [f"{'≥' if worst is min else '≤'} {bound:g}", met]
    return [title, str(len(values)), figure(median(values)), figure(worst(values)), *judged]


def _summary(op: str, every: dict[str, Race], on_gpu: bool) -> list[list[str]]:
    races = [race for name, race in every.items() if not name.endswith((USUAL, TENFOLD))]
    pairs = [(ours, ok_row(race, PORTABLE) or {}) for race in races if (ours := ok_row(race, OURS))]
    host = [ours["host_ms"] * 1e3 for ours, _ in pairs if ours["case"].get("pass") != TRAINING and on_gpu]
    portable = [b["graph_ms"] / a["graph_ms"] for a, b in pairs if "graph_ms" in a and "graph_ms" in b]
    usual, tenfold = (ok_row(every.get(f"{op}:{name}", {"rows": {}}), OURS) for name in (USUAL, TENFOLD))
    time, memory = ([tenfold[key] / usual[key]] if usual and tenfold and usual[key] else [] for key in ("ms", "mib"))

    kinds = (
        _gaps(races, _replayed, fair=True),
        _gaps(races, _replayed),
        _gaps(races, _eager),
        _gaps(races, _eager, COMPILED),
    )
    fair, replayed, eager, compiled = ([gap.speedup for gap in gaps] for gaps in kinds)
    judged = "in a graph, over peers of our memory or accuracy"
    lines = [
        [judged, "no peer has either"] if replayed and not fair else _line(judged, fair, min, LEAST_SPEEDUP),
        _line("in a graph, over all peers", replayed, min),
        _line("eager, over all peers", eager, min),
        _line("in torch.compile, over all peers", compiled, min),
        _line("host µs, without gradients", host, max, HOST_US.get(op, 150)),
        _line(
            "the portable path's time over ours", portable, max, MOST_PORTABLE if op in WITH_PORTABLE_TARGET else None
        ),
        _line("time at ten times the rows", time, max, MOST_GROWTH if on_gpu else None),
        _line("memory at ten times the rows", memory, max, MOST_GROWTH if on_gpu else None),
    ]
    return [[op], *filter(None, lines)]


def summary(record: Record) -> Shown:
    by_op, on_gpu = dict[str, dict[str, Race]](), record["device"]["type"] == "cuda"
    for race in of_study(record):
        by_op.setdefault(race["study"].partition(":")[0], {})[race["study"]] = race
    lines = [line for op, races in by_op.items() for line in _summary(op, races, on_gpu)]
    gaps = [gap for races in by_op.values() for gap in _gaps(races.values(), _replayed if on_gpu else _eager)[:WORST]]
    worst = [[gap.race["study"], figure(gap.speedup), gap.peer, gap.race["label"]] for gap in gaps]
    shown = table(["speed-up or figure", "cases", "median", "worst", "target", ""], lines)
    shown += table(["the worst cases", "speed-up", "over", ""], worst)
    for row in failures(record):
        problem = f"{row['status']}: {row['reason']}" if "reason" in row else f"in a graph: {row['graph_reason']}"
        shown += paragraph(f"{row['study']}, {row['contender']}: {problem}")
    return shown
