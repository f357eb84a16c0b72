import ctypes
import importlib
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from tests.races import quick, softmax
from workbench.measure import worker


def worker_pid():
    return worker.call(os.getpid, isolate=True)


def test_each_way_of_dying_costs_one_row():
    def later(x, calls=[]):  # noqa: B006
        calls.append(None)
        return os._exit(7) if len(calls) > 15 else softmax(x)

    contenders = {
        "exits": lambda x: os._exit(3),
        "torch": softmax,
        "segfaults": lambda x: ctypes.string_at(0),
        "hangs": lambda x: time.sleep(1000),
        "dies while timed": later,
        "quits": lambda x: sys.exit(),
        "writes": lambda x: softmax(x.zero_()),
        "greedy": lambda x: x.new_empty(1 << 46),
        "sleepy": lambda x: (time.sleep(0.02), softmax(x))[1],
    }
    rows = quick(contenders, isolate=True, timeout=8)
    expected = "crashed", "ok", "crashed", "timeout", "crashed", "crashed", "wrong", "oom", "ok"
    assert {name: row["status"] for name, row in rows.items()} == dict(zip(contenders, expected, strict=True))
    assert "code 3" in rows["exits"]["reason"] and "SIGSEGV" in rows["segfaults"]["reason"]
    assert rows["sleepy"]["ms"] >= 20 and rows["sleepy"]["speedup"] < 1


@triton.jit
def _wild(out):
    tl.store(out + (1 << 40), 1.0)


@pytest.mark.gpu
def test_each_way_of_dying_on_the_gpu_costs_one_row():
    contenders = {
        "illegal access": lambda x: (_wild[(1,)](x), softmax(x))[1],
        "torch": softmax,
        "asserts": lambda x: x[torch.tensor([10**6], device="cuda")],
        "hangs": lambda x: torch.cuda._sleep(1 << 50),
        "greedy": lambda x: x.new_empty(1 << 40),
        "same": softmax,
    }
    rows = quick(contenders, (torch.randn(1024, 1024, device="cuda"),), isolate=True, timeout=12)
    assert [row["status"] for row in rows.values()] == ["crashed", "ok", "crashed", "timeout", "oom", "ok"]
    assert "illegal memory access" in rows["illegal access"]["reason"] and "speedup" in rows["same"]


def test_one_worker_serves_every_race_until_a_crash():
    first = worker_pid()
    quick({"torch": softmax, "raises": lambda x: 1 / 0, "compiled": torch.compile(softmax)}, isolate=True)
    with pytest.raises(RuntimeError, match="division by zero"):
        quick({"torch": softmax}, reference=lambda x: 1 / 0, isolate=True)
    assert worker_pid() == first != os.getpid()
    quick({"torch": softmax, "exits": lambda x: os._exit(1)}, isolate=True)
    assert worker_pid() != first and not psutil.pid_exists(first)


def test_what_cannot_be_sent_names_the_remedy():
    lock = threading.Lock()
    contenders = {"torch": softmax, "locked": lambda x: lock and softmax(x)}
    row = quick(contenders, isolate=True)["locked"]
    assert row["status"] == "unavailable" and "isolate=False" in row["reason"]
    assert quick(contenders, isolate=False)["locked"]["status"] == "ok"


def test_an_edited_module_is_never_measured_as_it_was(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for body, status in ("x.softmax(-1)", "ok"), ("x.softmax(0) + 0", "wrong"):
        (tmp_path / "edited_kernel.py").write_text(f"def kernel(x):\n    return {body}\n")
        module = importlib.reload(importlib.import_module("edited_kernel"))
        assert quick({"mine": module.kernel}, isolate=True)["mine"]["status"] == status


def test_an_interrupt_keeps_the_finished_rows_and_leaves_no_worker():
    parent, pid = os.getpid(), worker_pid()

    def interrupts(x):
        if len(x) == 3:
            os.kill(parent, signal.SIGINT)
            time.sleep(1000)
        return softmax(x)

    cases = {"first": (torch.randn(2, 9),), "second": (torch.randn(3, 9),)}
    with pytest.raises(KeyboardInterrupt) as caught:
        wb.race({"mine": interrupts}, cases, reference=softmax, seconds=0.01)
    record = caught.value.result.record
    assert [row["case"]["name"] for row in record["rows"]] == ["first"] and not record["complete"]
    assert not psutil.pid_exists(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only an idle worker notices")
def test_a_busy_worker_dies_with_a_parent_that_is_killed(tmp_path):
    script = """if True:
        import ctypes, os, pathlib, sys, torch, workbench as wb
        parent, file = os.getpid(), pathlib.Path(sys.argv[1])
        def kills(x):
            file.write_text(str(os.getpid()))
            os.kill(parent, 9)
            ctypes.PyDLL(None).sleep(1000)  # with the GIL held
        wb.race({"kills": kills}, (torch.ones(1),), reference=torch.neg)
    """
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "pid"]).returncode == -9
    pid, deadline = int((tmp_path / "pid").read_text()), time.monotonic() + 20
    while any(p.pid == pid and p.info["status"] != "zombie" for p in psutil.process_iter(["status"])):
        assert time.monotonic() < deadline
        time.sleep(0.1)
