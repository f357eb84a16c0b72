"""What notebooks/qwen3.ipynb reads out of its record."""

from typing import Any

from workbench.report import plots, text
from workbench.report.record import Record, Row
from workbench.report.tables import of_study, ok_row
from workbench.report.text import Shown, figure
from workbench.studies import grpo
from workbench.studies.agreement import EXACT, OURS, OUTPUTS, OWN
from workbench.studies.linear_logp import KEEPING
from workbench.studies.model_choice import LARGEST
from workbench.studies.qwen3 import ENTROPY, HEAD
from workbench.studies.targets import verdict

TIMES_THE_TOKENS = {"eager": 20, "torch.compile": 8}
LINEAR_FROM, LINEAR_WITHIN = 16_384, 1.15  # below that count, the head's own gradient and the card's burst clock show
WORDS = {KEEPING: "with its large workspace it"}
NOT_SEARCHED = "The most tokens that fit were not searched: that takes a GPU, and the parameter capacity."


def _gib(mib: float) -> str:
    return f"{figure(mib / 1024)} GiB"


def model(record: Record) -> Shown:
    facts = record["model"]
    rule = "the largest Qwen3 that fits, up to 30B-A3B" if record["device"]["type"] == "cuda" else "the CPU's preset"
    lines = [
        ["name", facts["name"] + f" ({rule})" * facts["default"]],
        ["weights", f"{facts['weights']}: {facts['parameters']:,} in {facts['dtype']}, {_gib(facts['weights_mib'])}"],
        ["free memory with it loaded", _gib(facts["headroom_mib"])],
        ["head", f"{facts['vocab']:,} × {facts['hidden']:,}"],
        ["text", f"{facts['tokens']:,} {'tokens' if facts['weights'] == 'real' else 'bytes'} of {facts['text']}"],
    ]
    shown = text.table(["model", ""], lines)
    if facts["weights"] == "random":
        shown += text.paragraph(
            "Times and memory are the architecture's. Errors, gaps and perplexity are no trained model's."
        )
    return shown


def _fits(trials: list[Row]) -> list[Row]:
    return [row for row in trials if row["status"] == "ok"]


def _most(record: Record) -> dict[str, int]:
    """A contender that was wrong or crashed on the way has no figure."""
    return {
        name: max(row["tokens"] for row in _fits(trials))
        for name, trials in record["capacity"].items()
        if _fits(trials) and all(row["status"] in ("ok", "oom") for row in trials)
    }


def _speed(row: Row, baseline: str) -> str:
    if "speedup" not in row:
        return f"has no speed-up that counts ({row['status']})"
    return f"runs at {row['speedup']:.2f}× the speed of {baseline} ({row['verdict']})"


def sentence(record: Record) -> Shown:
    races, (step,) = of_study(record, HEAD), of_study(record, grpo.NAME)
    race = next((each for each in races[::-1] if "speedup" in each["rows"][OURS]), races[0])
    raced = [name for name in race["rows"] if name not in ("eager", race["baseline"])]
    speeds = ", and ".join(f"{WORDS.get(name, name)} {_speed(race['rows'][name], race['baseline'])}" for name in raced)
    clauses = [
        f"at {race['case']['tokens']:,} tokens {speeds}",
        f"a whole GRPO step with workbench {_speed(step['rows'][OURS], step['baseline'])}",
    ]
    if most := _most(record):
        clauses.insert(0, "the most tokens that fit are " + ", ".join(f"{n:,} with {name}" for name, n in most.items()))
    where = f"On {record['device']['name']}, forward and backward through the head of {record['title']}"
    return text.paragraph(f"{where}: {'; '.join(clauses)}.", bold=True)


def growth(record: Record) -> plots.Picture:
    """From the search, or without one from the race."""
    curves: dict[str, list[Row]] = {name: list(trials) for name, trials in record["capacity"].items()}
    for race in [] if curves else of_study(record, HEAD):
        for name, row in race["rows"].items():
            curves.setdefault(name, []).append(row | {"tokens": race["case"]["tokens"]})
    canvas = plots.Canvas(record, f"{record['title']}: forward+backward through the head", columns=2)
    for axes, key in zip(canvas.panels, ("ms", "mib"), strict=True):
        for name, rows in curves.items():
            if fits := _fits(rows):
                counts, values = [row["tokens"] for row in fits], [row[key] for row in fits]
                canvas.draw(axes, name, counts, values, linestyle="-", markersize=7)
                if record["capacity"] and any(row["status"] == "oom" for row in rows):
                    plots.last_point(canvas, axes, name, counts[-1], values[-1], f"{counts[-1]:,}" * (key == "mib"))
        plots.logarithmic(axes, "x", (1,) if record["capacity"] else (1, 2, 5))
        plots.logarithmic(axes, "y", (1, 3))
        axes.set_xlim(axes.dataLim.x0 / 1.5, axes.dataLim.x1 * 2)
        axes.set_xlabel("tokens (a cross marks the most that fit)" if record["capacity"] else "tokens")
    time, memory, facts = *canvas.panels, record["model"]
    ends = [pick(row["tokens"] for rows in curves.values() for row in rows) for pick in (min, max)]
    floor = [6e-9 * count * facts["hidden"] * facts["vocab"] / record["ceilings"]["tflops"] for count in ends]
    time.plot(ends, floor, "--", color="#333", linewidth=1, zorder=1)
    time.text(1, 0.02, "dashed: 3 GEMMs at the ceiling", transform=time.transAxes, ha="right", fontsize=8.5)
    plots.limit_line(memory, facts["headroom_mib"], "")
    note = "dashed: free with the model loaded, for this and the inputs"
    memory.text(1, 0.02, note, transform=memory.transAxes, ha="right", fontsize=8.5)
    low, high = memory.dataLim.intervaly
    memory.set_ylim(low / 1.6, high * 1.8)
    time.set_ylabel("latency (ms)")
    memory.set_ylabel("peak memory above the inputs (MiB)")
    return canvas.picture(headline=True)


def _steepest(trials: list[Row], key: str) -> float | None:
    """The highest cost of a token at a larger count, over its cost at the first that is compared."""
    each = [row[key] / row["tokens"] for row in _fits(trials) if row["tokens"] >= LINEAR_FROM]
    return float(max(each[1:]) / each[0]) if len(each) > 1 else None


def targets(record: Record) -> Shown:
    facts = record["model"]
    if "H100" not in record["device"]["name"] or (facts["name"], facts["dtype"]) != (LARGEST, "bfloat16"):
        return text.paragraph(f"The targets are set for {LARGEST} in bf16 on an H100.")
    if OURS not in record["capacity"]:
        return text.paragraph(NOT_SEARCHED)
    most, lines = _most(record), []
    for name, least in TIMES_THE_TOKENS.items():
        ratio = most[OURS] / most[name] if OURS in most and name in most else None
        lines.append([f"tokens that fit, over {name}'s", f"≥ {least}", figure(ratio), verdict([ratio], least=least)])
    for key, what in ("ms", "time"), ("total_mib", "memory"):
        rise = _steepest(record["capacity"][OURS], key)
        title = f"linear growth: the most {what} a token at a larger count, over that at {LINEAR_FROM:,}"
        lines.append([title, f"≤ {LINEAR_WITHIN}", figure(rise), verdict([rise], most=LINEAR_WITHIN)])
    return text.table(["", "target", "measured", ""], lines)


def trials(record: Record) -> Shown:
    lines = list[list[str]]()
    for name, rows in record["capacity"].items():
        lines.append([name])
        for row in sorted(rows, key=lambda row: row["tokens"]):
            if row["status"] != "ok":
                lines.append([f"{row['tokens']:,}", f"{row['status']}: {row['reason']}"])
                continue
            figures = row["ms"], 1e3 * row["ms"] / row["tokens"], row["mib"], row["error"] / row["limit"]
            lines.append([f"{row['tokens']:,}", *map(figure, figures)])
    header = ["tokens", "ms", "µs a token", "peak MiB", "error over its limit"]
    return text.table(header, lines) if lines else text.paragraph(NOT_SEARCHED)


def _error(error: dict[str, float | None]) -> str:
    return " / ".join("not finite" if error[kind] is None else f"{error[kind]:.1e}" for kind in ("largest", "rms"))


def whole_model(record: Record) -> Shown:
    found = record["agreement"]
    lines = [
        [name, found["perplexity"][name], *(_error(found["against_fp64"][name][each]) for each in OUTPUTS)]
        for name in (OWN, OURS)
    ]
    header = ["against fp64: largest / relative rms error", "perplexity", *OUTPUTS]
    shown = text.table(header, [*lines, [EXACT, found["perplexity"][EXACT], "", ""]])
    if found["reason"]:
        shown += text.paragraph(f"workbench is wrong: the {found['reason']}.", bold=True)
    against = [_error(found["against_own"][each]) for each in (*OUTPUTS, "gradient")]
    return shown + text.table([f"against {OWN}", *OUTPUTS, "gradient of the head and last layer"], [[OURS, *against]])


def errors(record: Record) -> plots.Picture:
    measures = {"logp": "largest", "entropy": "largest", "gradient of hidden": "rms", "gradient of weight": "rms"}
    return plots.errors(record, of_study(record, ENTROPY), measures, f"{record['title']}: error against fp64")


def gaps(record: Record) -> Shown:
    (race,), lines = of_study(record, grpo.NAME), []
    for name in race["rows"]:
        row = ok_row(race, name)
        cells = [figure(row[gap][kind]) for gap in ("gap", "head_gap") for kind in ("mean", "largest")] if row else []
        lines.append([name, *(cells or [race["rows"][name]["status"]])])
    header = ["sampler's logp less the trainer's", "mean size", "largest", "on the same hidden states: mean", "largest"]
    return text.table(header, lines)


def headline(record: Record) -> list[dict[str, Any]]:
    most, entries = _most(record), list[dict[str, Any]]()
    if OURS in most and "torch.compile" in most:
        figures = [f"{most[OURS]:,} tokens", f"torch.compile: {most['torch.compile']:,} tokens"]
        ratio = f"{most[OURS] / most['torch.compile']:.1f}× the tokens"
        entries.append({"title": record["title"], "size": "the most that fit", "figures": [*figures, ratio]})
    raced = [race for race in of_study(record, HEAD) if ok_row(race, race["baseline"])]
    for race in *raced[-1:], *of_study(record, grpo.NAME):
        size = f"the head at {race['case']['tokens']:,} tokens" if race["study"] == HEAD else f"a {grpo.NAME}"
        entries.append({"title": record["title"], "size": size, "contender": OURS})
        entries[-1] |= {key: race[key] for key in ("study", "case")}
    return entries
