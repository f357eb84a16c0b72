"""Speed-ups with their intervals, from times that were taken in pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.99
MIN_ROUNDS = 8  # the fewest whose range holds the median with that confidence


class Speedup(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "no difference shown"


def speedup(baseline_ms: Sequence[float], ms: Sequence[float]) -> Speedup:
    """The median of the rounds' ratios. Its interval is the sign test's, which assumes no shape of the noise."""
    ratios = [base / own for base, own in zip(baseline_ms, ms, strict=False)]  # the rounds that both took
    low, high = stats.quantile_test(ratios).confidence_interval(CONFIDENCE)
    return Speedup(float(np.median(ratios)), float(low), float(high))
