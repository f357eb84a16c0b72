import pytest

from tests.kernels.sampling.oracle import ByTiles
from workbench.kernels.sampling import portable


@pytest.fixture(autouse=True)
def _route(request, monkeypatch):
    if "path" in request.fixturenames and isinstance(request.getfixturevalue("path"), ByTiles):
        monkeypatch.setattr(portable, "NARROW", 0)
