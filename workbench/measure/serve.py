"""The worker process's side: `python -m workbench.measure.serve CHANNEL LIFELINE`. worker.py has the other."""

import fcntl
import functools
import os
import sys
import sysconfig
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from workbench.measure import shipping
from workbench.measure.race import DeviceLost, describe, race
from workbench.measure.study import Contender, Unavailable


class Surroundings(NamedTuple):
    """The state of the caller's process that changes what a contender does."""

    path: list[str]
    folder: str
    environment: dict[str, str]
    threads: int
    fp32_precision: str
    default_dtype: torch.dtype

    @classmethod
    def here(cls) -> "Surroundings":
        precision = torch.backends.cuda.matmul.fp32_precision
        return cls(
            sys.path, os.getcwd(), dict(os.environ), torch.get_num_threads(), precision, torch.get_default_dtype()
        )

    def enter(self) -> None:
        sys.path[:] = self.path
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environment)
        torch.set_num_threads(self.threads)
        torch.set_float32_matmul_precision("high" if self.fp32_precision == "tf32" else "highest")
        torch.set_default_dtype(self.default_dtype)


def modified(file: str) -> int | None:
    return os.stat(file).st_mtime_ns if os.path.exists(file) else None


class _Reporter:
    """Sends messages to the parent, and with them the newly loaded modules that the user may edit."""

    def __init__(self, channel: Connection) -> None:
        self.channel, self.known = channel, set[str]()
        self.installed = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

    def _file(self, name: str) -> str:
        return str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or "")

    def __call__(self, kind: str, value: Any) -> None:
        if len(sys.modules) != len(self.known):
            new, self.known = set(sys.modules) - self.known, set(sys.modules)
            # By the top package, since torch files its generated modules under its own name.
            files = [self._file(name) for name in new if not self._file(name.split(".")[0]).startswith(self.installed)]
            self.channel.send(("files", {file: modified(file) for file in files if os.path.isabs(file)}))
        self.channel.send((kind, value))


def _unpacked(data: bytes) -> Contender:
    """Unpickles on the first call, where a failure or a crash is this contender's row."""
    loaded: list[Contender] = []

    def contender(*arguments: Any) -> Any:
        if not loaded:
            try:
                loaded.append(shipping.loads(data))
            except Exception as error:
                raise Unavailable(f"the worker cannot load it ({describe(error)}): use isolate=False") from error
        return loaded[0](*arguments)

    return contender


def _serve(report: _Reporter, kind: str, surroundings: Surroundings, payload: bytes, *rest: Any) -> Any:
    surroundings.enter()
    if kind == "call":
        return shipping.loads(payload)()
    packed, settings, todo, own_processes = rest
    study, contenders = shipping.loads(payload), {name: _unpacked(data) for name, data in packed.items()}
    for case, failed in todo:
        outcome = race(study, case, contenders, settings, failed, functools.partial(report, "at"), own_processes)
        report("outcome", outcome)
    return None


def main(channel: Connection, lifeline: int) -> None:
    # When the parent goes, the pipe closes and SIGIO ends this process group, even with the GIL held.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    for descriptor in channel.fileno(), lifeline:
        os.set_inheritable(descriptor, False)
    report = _Reporter(channel)
    while True:
        request = channel.recv()
        try:
            reply = "done", _serve(report, *request)
        except DeviceLost as lost:
            reply = "lost", str(lost)
        except Exception as error:
            reply = "error", (isinstance(error, ValueError), "".join(traceback.format_exception(error)), str(error))
        report(*reply)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), int(sys.argv[2]))
