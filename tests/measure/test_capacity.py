import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.measure.capacity import GRAIN, MOST, PRECISION, search


def trials(limit, room_mib, status="ok", ms=1.0):
    def trial(count):
        return {"status": status, "ms": ms, "total_mib": 500 + count / 10} if count <= limit else {"status": "oom"}

    return list(search(trial, 2048, room_mib))


@given(st.integers(0, 3_000_000), st.floats(0.1, 10))
def test_the_limit_is_bracketed_however_far_off_the_prediction_is(limit, error):
    rows = trials(limit, 500 + limit / 10 * error)
    low = max((row["tokens"] for row in rows if row["status"] == "ok"), default=0)
    high = min(row["tokens"] for row in rows if row["status"] == "oom")
    assert low <= limit < high <= low + max(PRECISION * low, GRAIN)
    assert len({row["tokens"] for row in rows}) == len(rows) < 30


@pytest.mark.parametrize("limit", [11_000, 70_000, 1_300_000])
def test_a_good_prediction_takes_two_or_three_trials_after_the_doubling(limit):
    counts = [row["tokens"] for row in trials(limit, 500 + limit / 10)]
    assert 2 <= sum(count.bit_count() > 1 for count in counts) <= 3


def test_it_stops_at_a_wrong_result_a_very_long_call_and_the_largest_count():
    assert len(trials(10**9, 1e9, status="wrong")) == len(trials(10**9, 1e9, ms=1e6)) == 1
    assert trials(10**9, 1e9)[-1]["tokens"] == MOST
