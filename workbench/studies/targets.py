"""What the notebooks' tables of targets share."""

import math

from workbench.measure.statistics import speedup
from workbench.report import tables
from workbench.report.record import Row
from workbench.studies.linear_logp import GEMM


def relative_to(other: str) -> tables.Column:
    """A row's time over that of another in its race, round by round, as a speed-up is."""

    def ratio(row: Row, race: tables.Race) -> float | None:
        found = tables.ok_row(race, other)
        return speedup(row["samples_ms"], found["samples_ms"]).value if found else None

    return ratio


IN_GEMMS = {"G": relative_to(GEMM)}


def verdict(values: list[float | None], least: float = -math.inf, most: float = math.inf) -> str:
    return "met" if all(value is not None and least <= value <= most for value in values) else "MISSED"
