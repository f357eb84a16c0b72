import gc
from types import SimpleNamespace

import pytest
import torch

from workbench.measure import rounds, timers
from workbench.measure.study import Settings
from workbench.measure.timers import Pace, capture, spans_between_markers, spin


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


def test_a_stalled_turn_is_taken_again_and_an_empty_one_is_refused(monkeypatch):
    readings = iter([-0.037, 0.004, -0.0001, 0.004])
    monkeypatch.setattr(timers, "graph", lambda *_, **__: lambda n: [next(readings)] * n)
    take = rounds.turn(None, Pace(0.05, 0.06), 0.06, Settings("cuda", timer="graph"))
    assert take() == 0.004
    with pytest.raises(RuntimeError, match="no work reached"):
        take()


@pytest.mark.gpu
def test_captures_hold_no_memory():
    x = torch.ones(64, 64, device="cuda")
    capture(lambda: x @ x)
    before = torch.cuda.memory_allocated()
    for _ in range(40):
        capture(lambda: x @ x).replay()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.gpu
def test_a_failed_capture_leaves_the_card_as_it_was():
    x = torch.ones(1 << 26, device="cuda")
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with pytest.raises(RuntimeError, match="captur"):
        capture(lambda: x.neg().sum().item())
    assert torch.rand_like(x).std() > 0.2
    capture(x.neg_).replay()
    assert x.sum() > 0  # once ahead of the capture, and once in the replay
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before + x.nbytes
