from types import SimpleNamespace

import pytest
import torch

from workbench.measure.timers import spans_between_markers, spin


@pytest.mark.parametrize(("card", "mhz"), [("gfx1151", 100), ("gfx942:sramecc+:xnack-", 2000)])
def test_a_spin_counts_in_the_clock_that_rocm_reads(card, mhz, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(gcnArchName=card))
    monkeypatch.setattr(torch.cuda, "_sleep", asked.append)
    spin(2)
    assert asked == [2000 * mhz]


def test_cupti_spans_run_from_the_first_kernel_to_the_end_of_the_last():
    us = [(0, 1, "mark"), (2, 9, "flush"), (10, 11, "mark"), (12, 30, "long"), (13, 15, "beside"), (31, 32, "mark")]
    assert spans_between_markers([(a * 1000, b * 1000, name) for a, b, name in reversed(us)], 1) == [0.018]


@pytest.mark.parametrize(
    ("names", "cause"), [("", "CUPTI recorded nothing"), ("mmk", "1 of the 2"), ("mmm", "ran nothing on the GPU")]
)
def test_cupti_never_gives_a_figure_that_it_did_not_record(names, cause):
    with pytest.raises(RuntimeError, match=cause):
        spans_between_markers([(i, i + 1, name) for i, name in enumerate(names)], 1)
