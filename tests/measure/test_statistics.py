import numpy as np
import pytest

from workbench.measure.statistics import MIN_ROUNDS, speedup


def verdicts(slowdown, rounds, tries=400):
    """Clocks that drift by 10% between rounds, 1% of noise, and now and then a stall."""
    generator = np.random.default_rng(0)
    for _ in range(tries):
        stalls = 1 + (generator.random((2, rounds)) < 0.03)
        times = generator.lognormal(0, 0.1, rounds) * generator.lognormal(0, 0.01, (2, rounds)) * stalls
        yield speedup(times[0], times[1] * slowdown).verdict


@pytest.mark.parametrize("rounds", [MIN_ROUNDS, 50])
def test_equal_kernels_differ_in_about_one_race_of_a_hundred(rounds):
    assert sum(verdict != "no difference shown" for verdict in verdicts(1, rounds)) <= 8


@pytest.mark.parametrize(("slowdown", "verdict"), [(1.02, "slower"), (0.98, "faster")])
def test_two_percent_is_found_under_drift(slowdown, verdict):
    assert list(verdicts(slowdown, 50)).count(verdict) >= 390


def test_the_fewest_rounds_give_their_range():
    assert speedup([2, 3, 4, 5, 6, 7, 8, 9], [1] * MIN_ROUNDS) == (5.5, 2, 9)
