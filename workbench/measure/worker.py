"""Runs races in a worker process, so that a contender that crashes or hangs costs one row.

One worker serves every race. It starts again only after a crash, an interrupt, or an edit to a file that it
has loaded: it must never measure code that is no longer there.
"""

import atexit
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TypeVar

import torch

from workbench.measure import shipping
from workbench.measure.race import Outcome, Row, describe, race
from workbench.measure.serve import Surroundings, modified
from workbench.measure.study import Contender, Settings, Study

T = TypeVar("T")
SETUP_SECONDS = 900  # for the worker's start, the inputs and the oracle, which `timeout` is not meant for


class _Failed(Exception):
    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.row = {"status": status, "reason": reason}


class _Process:
    def __init__(self) -> None:
        self.channel, theirs = Pipe()
        lifeline, self.lifeline = os.pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "workbench.measure.serve", str(theirs.fileno()), str(lifeline)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            pass_fds=(theirs.fileno(), lifeline),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # what libraries print has paths in it, and would land in the report
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()
        os.close(lifeline)
        self.files: dict[str, int | None] = {}
        self.at: str | None = None  # whose code runs
        self.busy = False

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.channel.close()
        os.close(self.lifeline)

    def is_current(self) -> bool:
        return self.process.poll() is None and all(modified(file) == seen for file, seen in self.files.items())

    def _receive(self, seconds: float) -> tuple[str, Any]:
        # The channel alone would not tell a death, if a child of the worker holds its other end.
        deadline = time.monotonic() + seconds
        with contextlib.suppress(EOFError, ConnectionError):
            while self.process.poll() is None or self.channel.poll():
                if self.channel.poll(0.2):
                    return self.channel.recv()  # type: ignore[no-any-return]
                if time.monotonic() > deadline:
                    raise _Failed("timeout", f"no answer in {seconds:g} s")
        code = self.process.wait()
        ending = f"exited with code {code}" if code >= 0 else f"died of {signal.Signals(-code).name}"
        raise _Failed("crashed", f"its process {ending}")

    def ask(self, kind: str, *request: Any, timeout: float) -> Iterator[Any]:
        """Yields the outcomes, and then the answer."""
        self.at, self.busy = None, True
        with contextlib.suppress(ConnectionError):
            self.channel.send((kind, Surroundings.here(), *request))
        while True:
            kind, value = self._receive(max(timeout, SETUP_SECONDS) if self.at is None else timeout)
            self.busy = kind not in ("done", "error")
            if kind == "at":
                self.at = value
            elif kind == "files":
                self.files |= value
            elif kind == "lost":
                raise _Failed("crashed", value)
            elif kind == "error":
                bad_value, trace, message = value
                error = ValueError(message) if bad_value else RuntimeError(message)
                error.add_note(f"In the worker process:\n{trace}")
                raise error
            else:
                yield value
                if kind == "done":
                    return


_running: _Process | None = None


@atexit.register
def stop() -> None:
    global _running
    if _running is not None:
        process, _running = _running, None
        process.stop()


@contextlib.contextmanager
def _process() -> Iterator[_Process]:
    """Whatever cuts a request short ends the worker."""
    global _running
    if _running is not None and not _running.is_current():
        stop()
    process = _running = _running or _Process()
    try:
        yield process
    finally:
        if process.busy:
            stop()


def depends_on(files: list[Path]) -> None:
    """Names files beside modules whose edit must restart the worker."""
    with _process() as process:
        process.files |= {str(file): modified(str(file)) for file in files}


def call(function: Callable[[], T], isolate: bool) -> T:
    if not isolate:
        return function()
    with _process() as process:
        try:
            (answer,) = process.ask("call", shipping.dumps(function), timeout=SETUP_SECONDS)
        except _Failed as failed:
            raise RuntimeError(f"the worker failed: {failed}. isolate=False shows more") from None
    return answer  # type: ignore[no-any-return]


def outcomes(
    study: Study, contenders: Mapping[str, Contender], settings: Settings, isolate: bool
) -> Generator[Outcome, None, None]:
    """Yields one outcome a case, in order."""
    if not isolate:
        yield from (race(study, case, contenders, settings, {}) for case in study.cases)
        return
    try:
        payload = shipping.dumps(study)
    except Exception as error:
        raise ValueError(f"the inputs or the reference cannot go to the worker ({error}): use isolate=False") from error
    packed: dict[str, bytes] = dict.fromkeys(contenders, b"")
    unsent: dict[str, Row] = {}
    for name, contender in contenders.items():
        try:
            packed[name] = shipping.dumps(contender)
        except Exception as error:
            reason = f"it cannot go to the worker ({describe(error)}): use isolate=False"
            unsent[name] = {"status": "unavailable", "reason": reason}

    todo = [(case, dict(unsent)) for case in study.cases]
    own_processes = 1 + torch.cuda.is_initialized()
    while todo:
        try:
            with _process() as process:
                for outcome in process.ask(
                    "race", payload, packed, settings, todo, own_processes, timeout=settings.timeout
                ):
                    if outcome is not None:
                        del todo[0]
                        yield outcome
        except _Failed as failed:  # the case starts over without the culprit, so that the others stay interleaved
            if process.at is None:
                raise RuntimeError(f"the worker failed in the inputs or the reference: {failed}") from None
            todo[0][1][process.at] = failed.row
