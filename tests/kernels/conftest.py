import pytest

from workbench.kernels.logp.screened import rules


@pytest.fixture(autouse=True)
def _screen_small_heads(monkeypatch):
    monkeypatch.setattr(rules, "SMALLEST_HEAD", (0, 0))
