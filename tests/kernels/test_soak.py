"""Each op many times over, on the sweep's kinds of case."""

import contextlib
import ctypes
import gc
import itertools
import random

import numpy as np
import psutil
import pytest
import torch
import triton

from tests.kernels.guards import Guarded
from tests.kernels.paths import GPU
from workbench.kernels import jit
from workbench.measure.timers import synchronize
from workbench.measure.trial import tensors
from workbench.studies.sweep.cases import Limits, drawn
from workbench.studies.sweep.races import OPS

DEVICE = "cuda" if GPU else "cpu"
HEAD = {"vocab": 12_001, "hidden": 192}
SMALL = {
    "linear_logp": [HEAD, HEAD | {"precision": "screened"}, HEAD | {"precision": "screened", "workspace": 400 << 20}]
}
each_op = pytest.mark.parametrize("name", OPS)


def kinds(name, count):
    """A few cases, whose rows are still to be set."""
    cases = drawn(name, OPS[name], count, 1, Limits(8, 1 << 20 if GPU else 1 << 17))
    return cases + [OPS[name].usual | small for small in SMALL.get(name, [])]


def bits(name, case, backend, inputs):
    with torch.set_grad_enabled(case.get("pass") == "forward+backward"):
        results = tensors(OPS[name].ours(case, backend, *inputs))
        if results[0].requires_grad:
            leaves = [x for x in tensors(inputs) if x.requires_grad]
            results += torch.autograd.grad(sum(result.sum() for result in results), leaves)
    return torch.cat([result.detach().flatten().contiguous().view(torch.uint8) for result in results])


def test_a_write_past_the_end_is_seen():
    with Guarded("cpu") as guard:
        x = torch.empty(5)
    assert x.isnan().all() and not guard.touched()
    ctypes.memset(x.data_ptr() + x.nbytes, 0, 1)
    assert guard.touched()


@each_op
@pytest.mark.parametrize(
    ("backend", "calls"),
    [
        pytest.param("torch", 12, marks=pytest.mark.skipif(GPU, reason="it stands in only where there is no GPU")),
        pytest.param(None, 10_000, marks=pytest.mark.gpu),
        pytest.param("triton", 1000, marks=pytest.mark.gpu),
    ],
)
def test_no_bit_changes_and_no_memory_grows(name, backend, calls):
    shuffler, counts = random.Random(0), [1, 2, 7, 64, 65, 129, 300, 513, 1100] if GPU else [3]
    cases = [kind | {"rows": rows} for kind, rows in itertools.product(kinds(name, 4), counts)]
    inputs = [OPS[name].inputs(case, torch.device(DEVICE)) for case in cases]
    streams = [torch.cuda.stream(torch.cuda.Stream()) if GPU else contextlib.nullcontext() for _ in range(2)]
    faults = torch.zeros(2, len(cases), 2, dtype=torch.bool, device=DEVICE)  # by stream: changed bits, touched bands

    def guarded(index):
        with Guarded(DEVICE) as guard:
            return bits(name, cases[index], backend, guard.copies(inputs[index])), guard.touched()

    def memory():
        synchronize(torch.device(DEVICE))
        return torch.cuda.memory_allocated() if GPU else 0, psutil.Process().memory_info().rss

    expected = [bits(name, case, backend, Guarded(DEVICE).copies(x)) for case, x in zip(cases, inputs, strict=True)]
    synchronize(torch.device(DEVICE))  # the two streams read these
    for call in range(calls):
        if call == calls // 5:
            gc.collect()  # only here: what is left in cycles later counts as growth
            allocated, resident = memory()
        with streams[call % 2]:
            result, touched = guarded(index := shuffler.randrange(len(cases)))
            faults[call % 2, index] |= torch.stack([(result != expected[index]).any(), touched])
        del result, touched
    assert [(case, found.tolist()) for case, found in zip(cases, faults.any(0), strict=True) if found.any()] == []
    assert memory()[0] <= allocated and memory()[1] < resident + (128 << 20)


@pytest.mark.gpu
@each_op
def test_no_row_count_compiles(name, monkeypatch):
    compiled, cubin = [], jit.cached_cubin
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **what: compiled.append(what["fn"].name))
    monkeypatch.setattr(jit, "cached_cubin", lambda *what: compiled.append(what) or cubin(*what))
    counts = [*range(1, 41), *np.geomspace(41, 8192, 160).round().astype(int).tolist()]
    for kind in kinds(name, 2):
        first = [300, 1] if kind.get("layout") == "transposed" else [300]  # one row is not transposed
        for rows in *first, *counts:
            case = kind | {"rows": rows}
            bits(name, case, None, OPS[name].inputs(case, torch.device("cuda")))
            assert rows in first or not compiled, (case, compiled)
            compiled.clear()
