"""What changed between two runs, as Markdown for a pull request.

Machines drift, so a contender is judged by its time over the baseline's in the same race. A change counts if its
99% interval excludes no change, and it is larger than the threshold.
"""

import math
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from workbench.report import tables, text
from workbench.report.record import Record, Row, RunError, races
from workbench.report.tables import Race, ok_row
from workbench.report.text import figure, markdown, markdown_table

BROKEN = ("wrong", "crashed", "timeout", "oom")
TIMES = "case", "contender", "old ms", "new ms", "time over the baseline's [99%]"
STATES = "case", "contender", "old", "new"
MOVED = "Baselines that moved, which shifts the others' ratios"
SECTIONS = {
    "Wrong or broken": STATES,
    "Slower": TIMES,
    "Faster": TIMES,
    "Peak memory": ("case", "contender", "old MiB", "new MiB"),
    MOVED: TIMES[:4],
    "Not compared": STATES,
}


class Comparison(NamedTuple):
    markdown: str
    regressions: int


def _reach(row: Row) -> tuple[float, float]:
    """How far below and above its value the log of the row's time ratio may lie."""
    if not row.get("speedup"):
        return 0, 0
    return math.log(row["speedup_high"] / row["speedup"]), math.log(row["speedup"] / row["speedup_low"])


def _ratio(row: Row, baseline: Row) -> float:
    """Over the rounds that both took: a contender that is far behind leaves early."""
    own, base = row.get("samples_ms"), baseline.get("samples_ms")
    return float(row["ms"] / (median(base[: len(own)]) if own and base and len(own) < len(base) else baseline["ms"]))


def change(old: Row, old_baseline: Row, new: Row, new_baseline: Row) -> tuple[float, float, float]:
    """The new ratio over the old, and its interval. The runs are independent, so their reaches add in quadrature."""
    value = _ratio(new, new_baseline) / _ratio(old, old_baseline)
    (old_below, old_above), (new_below, new_above) = _reach(old), _reach(new)
    return value, value / math.exp(math.hypot(new_below, old_above)), value * math.exp(math.hypot(new_above, old_below))


def _state(row: Row | None) -> str:
    if row is None:
        return "absent"
    return markdown(f"{row['status']}: {row['reason']}" if row.get("reason") else row["status"])


def _judge(name: str, before: Race, after: Race, threshold: float) -> tuple[str, list[str]] | None:
    """The section that a contender belongs in, and its cells. None if it has nothing to say."""
    old, new = before["rows"].get(name), after["rows"].get(name)
    if old is None or new is None or not old["status"] == new["status"] == "ok":
        states = [_state(old), _state(new)]
        if new and new["status"] in BROKEN and (old["status"] == "ok" if old else new["status"] != "oom"):
            return "Wrong or broken", states
        return None if old and new and old["status"] == new["status"] else ("Not compared", states)
    if not (before.get("timed", True) and after.get("timed", True)):
        return None
    times = [figure(old["ms"]), figure(new["ms"])]
    old_baseline, new_baseline = (ok_row(race, race.get("baseline")) for race in (before, after))
    if old_baseline is None or new_baseline is None or before["baseline"] != after["baseline"]:
        return "Not compared", [f"{ms} ms, with no shared baseline" for ms in times]
    if name == after["baseline"]:
        allowed = max(threshold, math.hypot(before.get("noise") or 0, after.get("noise") or 0))
        return (MOVED, times) if abs(new["ms"] / old["ms"] - 1) > allowed else None
    value, low, high = change(old, old_baseline, new, new_baseline)
    verdict = "Slower" if low > 1 and value > 1 + threshold else "Faster" if high < 1 and value < 1 - threshold else ""
    return verdict, [*times, text.interval(value, low, high)]


def _differences(old: Record, new: Record) -> list[str]:
    def facts(record: Record) -> dict[str, object]:
        method = {name: value for name, value in tables.method(record).items() if name in ("timer", "load", "cache")}
        parameters = {f"parameter {name}": value for name, value in record["parameters"].items()}
        return {"device": record["device"].get("name"), **method, **record.get("versions", {}), **parameters}

    before, after = facts(old), facts(new)
    return [
        f"- The {markdown(name)} differs: {markdown(before.get(name))} before, {markdown(after.get(name))} now."
        for name in dict.fromkeys([*before, *after])
        if before.get(name) != after.get(name)
    ]


def compare(old: Record, new: Record, threshold: float) -> Comparison:
    for which, record in ("old", old), ("new", new):
        if not record["complete"]:
            raise RunError(f"the {which} run is incomplete: it was interrupted, or its kernel died. Run it again")
    before, after = races(old), races(new)
    shared = [key for key in after if key in before]
    if not shared:
        raise RunError(
            "\n".join(["the runs have no case in common, so nothing can be compared", *_differences(old, new)])
        )
    found: defaultdict[str, list[list[str]]] = defaultdict(list)
    for key in shared:
        old_rows, new_rows = before[key]["rows"], after[key]["rows"]
        for name in dict.fromkeys([*new_rows, *old_rows]):
            if (new_rows.get(name) or old_rows[name]).get("yardstick"):
                continue
            where = [markdown(tables.title(after[key])), markdown(name)]
            if judged := _judge(name, before[key], after[key], threshold):
                found[judged[0]].append(where + judged[1])
            memory = [rows.get(name, {}).get("mib") for rows in (old_rows, new_rows)]
            if None not in memory and max(memory) > min(memory) * (1 + threshold) + 1:
                found["Peak memory"].append(where + [figure(mib) for mib in memory])

    broken, slower, faster, same = (len(found[section]) for section in ("Wrong or broken", "Slower", "Faster", ""))
    summary = f"{broken} wrong or broken, {slower} slower, {faster} faster, {same} with no change shown"
    verdict = "Regression" if broken + slower else "No regression"
    notes = _differences(old, new)
    if unshared := len(before) + len(after) - 2 * len(shared):
        notes.append(f"- {unshared} cases are in only one of the runs.")
    parts = [
        f"### {markdown(new['notebook'])} on {markdown(new['device'].get('name'))}",
        f"**{verdict}:** {summary}, at a threshold of {threshold * 100:g}%.",
        "\n".join(notes),
        *(
            f"#### {title}\n\n{markdown_table(header, found[title])}"
            for title, header in SECTIONS.items()
            if found[title]
        ),
    ]
    if same:
        parts.append(f"<details><summary>No change shown</summary>\n\n{markdown_table(TIMES, found[''])}\n\n</details>")
    return Comparison("\n\n".join(filter(None, parts)), broken + slower)
