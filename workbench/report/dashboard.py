"""The pages that are made from the committed runs: runs/README.md, the README's figures, and the headline plots."""

import base64
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from workbench.report import tables
from workbench.report.record import Record, RunError, race_key, races, read
from workbench.report.text import figure, markdown, markdown_table, speedup

HARDWARE = {"h100": "H100", "a100": "A100", "h200": "H200", "mi300x": "MI300X", "gfx1151": "Strix Halo (gfx1151)"}
BEGIN, END = "<!-- figures: written by `workbench dashboard` -->", "<!-- end of figures -->"
STALE = "kernel sources changed since"


def folder(device: dict[str, Any]) -> str:
    """Where a device's runs go. A card's slower editions get folders of their own."""
    words = re.findall("[a-z0-9]+", f"{device['name']} {device.get('architecture', '')}".lower())
    if device.get("type") == "cpu":
        return "cpu"
    if known := [name for name in HARDWARE if name in words]:
        return "-".join([known[0], *(word for word in words if word in ("pcie", "nvl", "mig"))])
    return "-".join(word for word in re.findall("[a-z0-9]+", device["name"].lower()) if word not in ("nvidia", "amd"))


class _Run(NamedTuple):
    path: Path
    record: Record
    stale: bool

    @property
    def link(self) -> str:
        return quote(f"{self.path.parent.name}/{self.path.name}")


class _Figure(NamedTuple):
    title: str
    ours: str
    baseline: str
    speedup: str


def _figures(record: Record) -> list[_Figure]:
    def cost(row: dict[str, Any]) -> str:
        return f"{figure(row['ms'])} ms, {figure(row['mib'])} MiB" if row["status"] == "ok" else markdown(row["status"])

    found, by_key = [], races(record)
    for entry in record.get("headline", []):
        title = markdown(f"{entry['title']}, {entry['size']}")
        if "figures" in entry:  # those of no race
            found.append(_Figure(title, *map(markdown, entry["figures"])))
            continue
        race = by_key[race_key(entry)]
        row, baseline = race["rows"][entry["contender"]], race["rows"][race["baseline"]]
        against = f"{markdown(race['baseline'])}: {cost(baseline)}"
        found.append(_Figure(title, cost(row), against, speedup(row)))
    return found


def _cell(run: _Run | None) -> str:
    if run is None:
        return "pending"
    lines = [
        f"{f.title}: [{', '.join(filter(None, (f.ours, f.speedup))).replace('[', '(').replace(']', ')')}]({run.link})"
        for f in _figures(run.record)
    ]
    return "<br>".join([*(lines or [f"[report]({run.link})"]), *[f"**{STALE}**"] * run.stale])


def _index(runs: list[_Run]) -> str:
    found = {(run.path.parent.name, run.path.stem): run for run in runs}
    machines, workloads = dict.fromkeys([*HARDWARE, *(m for m, _ in found)]), sorted({w for _, w in found}) or ["runs"]
    grid = [[markdown(HARDWARE.get(m, m)), *(_cell(found.get((m, w))) for w in workloads)] for m in machines]
    environments = [
        [f"[{markdown(run.path.parent.name)}/{markdown(run.path.stem)}]({run.link})"]
        + [markdown(facts.get(name, "")) for name in ("device", "software", "measured ceilings", "load", "date")]
        for run in runs
        for facts in [tables.environment(run.record) | tables.method(run.record)]
    ]
    parts = [
        "# Runs",
        "`workbench dashboard` writes this page from the reports beside it. Each figure is our time, our peak memory "
        "above the inputs, and the speed-up over the report's baseline with its 99% interval. To fill a pending "
        "cell, run `make report` on that card and commit what it writes.",
        markdown_table(["hardware", *map(markdown, workloads)], grid),
        "## Environments",
        markdown_table(["run", "device", "software", "measured ceilings", "load", "date"], environments),
    ]
    return "\n\n".join(parts) + "\n"


def _headline(runs: list[_Run], prefix: str) -> str:
    parts = []
    for run in runs:
        if figures := _figures(run.record):
            source = f"[{markdown(run.path.stem)} on {markdown(run.record['device']['name'])}]({prefix}/{run.link})"
            parts.append(
                markdown_table(
                    [source + f" (**{STALE}**)" * run.stale, "workbench", "baseline", "speed-up [99%]"], figures
                )
            )
    return "\n\n".join([BEGIN, *parts, END])


def _plot(path: Path) -> bytes | None:
    outputs = (output for cell in json.loads(path.read_bytes())["cells"] for output in cell.get("outputs", []))
    marked = (output["data"]["image/png"] for output in outputs if output.get("metadata", {}).get("headline"))
    return next((base64.b64decode("".join(png)) for png in marked), None)


def pages(runs_folder: Path, readme: Path, digest: Callable[[Sequence[str]], str]) -> dict[Path, str | bytes]:
    """What each generated file should hold. `digest` hashes the kernel sources as they are now."""
    runs = []
    for path in sorted(runs_folder.glob("*/*.ipynb")):
        if not (path.name.endswith(".failed.ipynb") or path.parent.name.startswith(".")):
            record = read(path)
            if not record["complete"]:
                raise RunError(f"{path} is an incomplete run: run it again, or remove it")
            runs.append(_Run(path, record, digest(record.get("kernel_files", [])) != record.get("kernel_hash")))
    leading = [run for run in runs if run.path.parent.name == next(iter(HARDWARE))]
    files: dict[Path, str | bytes] = {runs_folder / "README.md": _index(runs)}
    files |= {run.path.with_suffix(".png"): png for run in leading if (png := _plot(run.path))}
    if readme.exists():
        before, begin, rest = readme.read_text(encoding="utf-8").partition(BEGIN)
        if begin:
            if END not in rest:
                raise RunError(f"{readme} has lost the line that ends its figures: {END}")
            files[readme] = before + _headline(leading, runs_folder.name) + rest.partition(END)[2]
    return files


def differs(path: Path, content: str | bytes) -> bool:
    """Text is compared as text, so that a checkout's line endings do not matter."""
    return not path.exists() or content != (
        path.read_bytes() if isinstance(content, bytes) else path.read_text("utf-8")
    )
