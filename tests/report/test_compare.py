import pytest

from tests.report.records import record
from workbench.report.compare import change, compare
from workbench.report.record import RunError


@pytest.mark.parametrize(
    ("new", "regressions", "says"),
    [
        (record(1.0, 2.0), 0, "1 with no change shown"),
        (record(1.3, 2.6), 0, "Baselines that moved"),
        (record(1.1, 2.0), 1, "| 1.00 | 1.10 | 1.100× [1.092, 1.108] |"),
        (record(0.9, 1.6), 1, "#### Slower"),
        (record(0.8, 2.0), 0, "#### Faster"),
        (record(1.02, 2.0), 0, "1 with no change shown"),
        (record(1.1, 2.0, mine={"reach": 0.2}), 0, "1 with no change shown"),
        (record(0.5, 2.0, mine={"status": "wrong", "reason": "too far off"}), 1, "| ok | wrong: too far off |"),
        (record(mine={"status": "oom"}), 1, "#### Wrong or broken"),
        (record(mine={"status": "unavailable"}), 0, "#### Not compared"),
        (record(name="renamed"), 0, "| workbench | ok | absent |"),
        (record(1.5, 2.0, races=[record()["races"][0] | {"timed": False}]), 0, "0 slower"),
        (record(mine={"mib": 200.0}), 0, "| workbench | 100 | 200 |"),
        (record(device={"name": "NVIDIA H200"}), 0, "device differs: NVIDIA H100 80GB HBM3 before, NVIDIA H200 now"),
        (record(parameters={"vocab": 5}), 0, "parameter vocab differs: None before, 5 now"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_counts_as_a_regression(new, regressions, says):
    found = compare(record(), new, 0.03)
    assert found.regressions == regressions and says in found.markdown


def test_the_threshold_is_the_users():
    assert [compare(record(), record(1.02), threshold).regressions for threshold in (0.01, 0.05)] == [1, 0]


def test_a_lopsided_interval_stays_on_its_side():
    baseline, old = {"ms": 2.0}, {"ms": 1.0}
    new = {"ms": 1.0, "speedup": 2.0, "speedup_low": 1.0, "speedup_high": 2.0}  # it may be twice as slow, never faster
    assert change(old, baseline, new, baseline) == pytest.approx((1, 1, 2))
    assert change(new, baseline, old, baseline) == pytest.approx((1, 0.5, 1))


def test_a_contender_that_left_early_is_judged_by_its_own_rounds():
    baseline = {"ms": 2.0, "samples_ms": [1.0, 2.0, 2.0]}
    assert change({"ms": 6.0}, baseline, {"ms": 3.0, "samples_ms": [3.0]}, baseline)[0] == 1


def test_it_refuses_what_it_cannot_judge():
    with pytest.raises(RunError, match="new run is incomplete"):
        compare(record(), record(complete=False), 0.03)
    with pytest.raises(RunError, match="no case in common"):
        compare(record(), record(rows=[], races=[]), 0.03)
