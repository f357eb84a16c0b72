"""The tables that every notebook shows: timings, accuracy, provenance."""

from collections.abc import Callable, Mapping
from typing import Any

from workbench.report.record import Record, Row, races
from workbench.report.text import Shown, figure, paragraph, speedup, table

Race = dict[str, Any]
Column = Callable[[Row, Race], float | None]


def of_study(record: Record, *studies: str) -> list[Race]:
    return [race for race in races(record).values() if not studies or race["study"] in studies]


def ok_row(race: Race, name: str | None) -> Row | None:
    row: Row | None = race["rows"].get(name)
    return row if row is not None and row["status"] == "ok" else None


def _heading(race: Race) -> str:
    noise = f" (noise ±{race['noise']:.1%})" if "noise" in race else ""
    return f"{race['label']}{noise}"


def _rate(row: Row, record: Record, field: str) -> str:
    ceiling = record.get("ceilings", {}).get(field)
    return figure(row.get(field)) + (f" ({row[field] / ceiling:.0%})" if ceiling and field in row else "")


def timings(record: Record, *studies: str, columns: Mapping[str, Column] | None = None, unit: str = "ms") -> Shown:
    """A block of rows a case. `columns` adds a study's own figures. `unit` is "ms" or "µs"."""
    per_ms = {"ms": 1, "µs": 1000}[unit]
    columns, lines = columns or {}, list[list[str]]()
    for race in of_study(record, *studies):
        lines.append([_heading(race)])
        for name, row in race["rows"].items():
            if row["status"] != "ok":
                took = f" (it took {figure(row['ms'])} ms and {figure(row['mib'])} MiB)" if row.get("ms") else ""
                lines.append([name, f"{row['status']}: {row.get('reason', '')}{took}"])
                continue
            role = "baseline" if name == race.get("baseline") else "yardstick" if row.get("yardstick") else ""
            own = [figure(column(row, race)) for column in columns.values()]
            rates = [_rate(row, record, field) for field in ("tflops", "gb_per_s")]
            host = figure(row["host_ms"] * per_ms) if race.get("timer") == "events" and "host_ms" in row else ""
            lines.append(
                [
                    f"{name} ({row['note']})" if "note" in row else name,
                    figure(row["ms"] * per_ms),
                    speedup(row),
                    row.get("verdict", role),
                    figure(row["mib"]),
                    *own,
                    *rates,
                    host,
                ]
            )
    header = ["contender", unit, "speed-up [99%]", "verdict", "peak MiB", *columns, "TFLOP/s", "GB/s", f"host {unit}"]
    return table(header, lines)


def accuracy(record: Record, *studies: str) -> Shown:
    """Each contender's worst errors over the cases."""
    worst: dict[tuple[str, str], tuple[float, float]] = {}
    wrong: dict[str, list[bool]] = {}
    for race in of_study(record, *studies):
        for name, row in race["rows"].items():
            if "errors" in row:
                wrong.setdefault(name, []).append(row["status"] == "wrong")
            for output, error in row.get("errors", {}).items():
                now = [float("inf") if error[kind] is None else error[kind] for kind in ("largest", "rms")]
                largest, rms = map(max, now, worst.get((name, output), (0, 0)))
                worst[name, output] = largest, rms
    outputs = list(dict.fromkeys(output for _, output in worst))
    cells = {key: "{:.1e} / {:.1e}".format(*errors) for key, errors in worst.items()}
    lines = [
        [name, *(cells.get((name, output), "") for output in outputs), f"{sum(verdicts)} of {len(verdicts)}"]
        for name, verdicts in wrong.items()
    ]
    return table(["largest / relative rms error", *outputs, "cases wrong"], lines)


def _span(values: list[float], unit: str) -> str:
    low, high = figure(min(values)), figure(max(values))
    return f"{low} {unit}" if low == high else f"{low} to {high} {unit}"


def method(record: Record) -> dict[str, str]:
    """How the races were timed, and what the card did meanwhile."""
    all_races = record.get("races", [])

    def seen(field: str) -> list[Any]:
        return [race[field] for race in all_races if race.get(field) is not None]

    facts = {field: ", ".join(sorted(set(seen(field)))) for field in ("timer", "load", "cache", "oracle")}
    if seen("clock_mhz"):
        reasons = ", ".join(sorted({reason for each in seen("throttled") for reason in each}))
        count = sum(map(bool, seen("throttled")))
        facts["clock"] = _span(seen("clock_mhz"), "MHz")
        facts["throttled"] = f"in {count} of {len(all_races)} races ({reasons})" if count else "never"
    if seen("other_processes"):
        facts["other processes on the card"] = str(max(seen("other_processes")))
    if ceilings := record.get("ceilings"):
        gemm, copy = f"{figure(ceilings['tflops'])} TFLOP/s", f"{figure(ceilings['gb_per_s'])} GB/s"
        if "sustained_tflops" in ceilings:
            gemm += f" in a burst ({figure(ceilings['sustained_tflops'])} sustained)"
        facts["measured ceilings"] = f"a {ceilings['dtype']} GEMM, {gemm}; a copy, {copy}"
    return {name: value for name, value in facts.items() if value}


def environment(record: Record) -> dict[str, str]:
    device = record["device"]
    details = [
        f"{device[key]:,} {unit}"
        for key, unit in (("memory_mib", "MiB"), ("power_limit_watts", "W"), ("threads", "threads"))
        if key in device
    ]
    details += [f"{before}{device[key]}" for key, before in (("runtime", ""), ("driver", "driver ")) if key in device]
    return {
        "device": ", ".join([device.get("name", "unknown"), *details]),
        "software": ", ".join(f"{name} {version}" for name, version in sorted(record.get("versions", {}).items())),
        "date": record.get("date", "")[:10],
    }


def provenance(record: Record) -> Shown:
    commit = record.get("commit")
    facts = environment(record) | method(record)
    facts["commit"] = f"{commit}{', with changes' * bool(record.get('dirty'))}" if commit else "not in a git checkout"
    facts["kernel sources"] = record.get("kernel_hash", "")
    facts["parameters"] = "; ".join(f"{name} = {value}" for name, value in record["parameters"].items())
    return table(["provenance", ""], [[name, value] for name, value in facts.items() if value])


def caption(record: Record) -> Shown:
    return paragraph("; ".join([record["device"]["name"], *(f"{k}: {v}" for k, v in method(record).items())]) + ".")


def title(race: Race) -> str:
    """A race's label, with its study's name where the label does not say it."""
    return str(
        race["label"] if race["study"] in ("race", *race["label"].split(", ")) else f"{race['study']}: {race['label']}"
    )
