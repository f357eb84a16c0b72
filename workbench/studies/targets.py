"""What the notebooks' tables of targets share."""

from collections.abc import Callable

from workbench.measure.statistics import speedup
from workbench.report import tables
from workbench.report.record import Row


def relative_to(other: str) -> tables.Column:
    """A row's time over that of another in its race, round by round, as a speed-up is."""

    def ratio(row: Row, race: tables.Race) -> float | None:
        found = tables.ok_row(race, other)
        return speedup(row["samples_ms"], found["samples_ms"]).value if found else None

    return ratio


def verdict(values: list[float | None], met: Callable[[float], bool]) -> str:
    return "met" if all(value is not None and met(value) for value in values) else "MISSED"
