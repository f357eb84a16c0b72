"""A run: its races, and the record that grows with them."""

import contextlib
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from workbench.kernels import sources
from workbench.measure import ceilings, machine, worker
from workbench.measure.study import Contender, Settings, Study
from workbench.report import tables
from workbench.report.privacy import scrub, without_folders
from workbench.report.record import FORMAT, MIME, Record, label, strict
from workbench.report.text import Shown, heading, paragraph
from workbench.studies import live, provenance

MAX_CASES = 500
EVERY_KERNEL = "**/*.py", "csrc/*"  # the files of a run that may call any of them


def _check(study: Study, contenders: Mapping[str, Contender]) -> None:
    if not contenders:
        raise ValueError("contenders must hold at least one function, got none")
    for name, contender in contenders.items():
        if not (isinstance(name, str) and name.isprintable() and name and callable(contender)):
            raise TypeError(
                f"contenders must map one-line names to functions, got {name!r}: {type(contender).__name__}"
            )
        if name in study.yardsticks:
            raise ValueError(f"contender {name!r} has the name of one of the study's yardsticks")
    if study.baseline not in contenders:
        raise ValueError(f"the baseline {study.baseline!r} must be one of the contenders, {list(contenders)}")
    if (study.reference is None) == (study.judge is None):
        raise ValueError("a study needs either a reference or a judge")
    if not 1 <= len(study.cases) <= MAX_CASES:
        raise ValueError(f"a study must have 1 to {MAX_CASES} cases, got {len(study.cases)}")


class Run:
    """`record` is whole after every case, and says `complete` only after `finish`."""

    def __init__(
        self, name: str, settings: Settings, isolate: bool, parameters: dict[str, Any], kernel_files: Sequence[str]
    ) -> None:
        self.settings, self.isolate, self.unfinished = settings, isolate, set[str]()
        self.device = torch.device(settings.device)
        self.watched = sources.files(kernel_files)
        device = worker.call(functools.partial(machine.describe, self.device), isolate)
        shown = {key: without_folders(value) for key, value in parameters.items()}
        self.record: Record = {"format": FORMAT, "notebook": name, "complete": False, "parameters": strict(shown)}
        self.record |= {"device": device, **provenance.collect(kernel_files), "rows": [], "races": []}

    def changed(self) -> None:
        """Called whenever the record has."""

    def measure_ceilings(self, fp8: bool = False, bf16: bool = False) -> None:
        measure = functools.partial(ceilings.measure, self.device, fp8, bf16)
        self.record["ceilings"] = strict(worker.call(measure, self.isolate))

    def race(self, study: Study, contenders: Mapping[str, Contender]) -> None:
        """Racing a study again replaces its rows."""
        _check(study, contenders)
        if sources.digest(self.record["kernel_files"]) != self.record["kernel_hash"]:
            raise RuntimeError("the kernel sources have changed since this run began: run the notebook from the top")
        self.unfinished.add(study.name)
        self.record["complete"] = False
        for field in "rows", "races":
            self.record[field] = [entry for entry in self.record[field] if entry["study"] != study.name]
        self.changed()
        if self.isolate:
            worker.depends_on(self.watched)
        with (
            contextlib.closing(worker.outcomes(study, contenders, self.settings, self.isolate)) as outcomes,
            contextlib.closing(live.progress(outcomes, len(study.cases), study.name)) as counted,
        ):
            for rows, conditions in counted:
                self.record["rows"] += strict(
                    [
                        row | {key: scrub(row[key]) for key in ("reason", "graph_reason", "note") if key in row}
                        for row in rows
                    ]
                )
                self.record["races"].append(strict(conditions | {"label": label(conditions["case"])}))
                self.changed()
        self.unfinished.remove(study.name)

    def finish(self) -> None:
        self.record["complete"] = not self.unfinished
        self.changed()


class NotebookRun(Run):
    """Keeps the record in the notebook, behind a line at its top that says whether the run is finished."""

    def __init__(
        self,
        name: str,
        parameters: dict[str, Any],
        kernel_files: Sequence[str],
        seconds: float = 2.5,
        rounds: int = 20,
        fp8: bool = False,
    ) -> None:
        """`seconds` and `rounds` limit the timing of a case, unless the parameters give the seconds."""
        given = {key: parameters[key] for key in ("load", "seconds", "timeout", "seed") if parameters[key] is not None}
        device = machine.default_device()
        # Few rounds keep the file small, unless the user asks for more time.
        quick: dict[str, Any] = (
            {} if "seconds" in given else {"seconds": seconds if device == "cuda" else 0.1, "max_rounds": rounds}
        )
        settings = Settings(device, **quick, **given)
        super().__init__(name, settings, parameters["isolate"] is not False, parameters, kernel_files)
        self.display = live.Display()
        self.changed()
        self.measure_ceilings(fp8, parameters.get("dtype") == "bfloat16")

    def status(self) -> Shown:
        rows, device = self.record["rows"], self.record["device"]
        if self.record["complete"]:
            failed = Counter(f"{row['status']} ({row['contender']})" for row in rows if row["status"] != "ok")
            counts = "".join(f", {count} {what}" for what, count in failed.items())
            line = paragraph(f"A complete run on {device['name']}: {len(rows) - failed.total()} rows ok{counts}.")
        else:
            line = paragraph(f"This run has not finished, and is no evidence. It has {len(rows)} rows.", bold=True)
        if device["type"] == "cpu":
            line += paragraph(
                "No GPU was found: sizes left unset take a small preset, and torch.compile is skipped.", bold=True
            )
        return heading(self.record["title"]) + line if "title" in self.record else line

    def changed(self) -> None:
        self.display.show(self.status()._repr_mimebundle_() | {MIME: self.record})

    def conclude(self, headline: list[dict[str, Any]]) -> Shown:
        """`headline` points the dashboard to rows: each entry has a title, a study, a case and a contender."""
        self.record["headline"] = headline
        self.finish()
        return tables.provenance(self.record)
