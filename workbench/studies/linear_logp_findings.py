"""What notebooks/linear_logp.ipynb reads out of its record: the sentence, the targets, the plots."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from workbench.report import plots, text
from workbench.report.record import Record, Row
from workbench.report.tables import Race, of_study, ok_row
from workbench.report.text import Shown, figure
from workbench.studies.linear_logp import (
    ALL_ROWS,
    CHUNKED_LIGER,
    FORWARD,
    GEMM,
    KEEPING,
    TARGET_SHAPES,
    TRAINING,
    gemms,
    gradient_mib,
    shape_of,
    shape_title,
)
from workbench.studies.targets import IN_GEMMS, relative_to, verdict

UNNAMED = "eager", "Liger", CHUNKED_LIGER, "Cut Cross-Entropy", "workbench, portable", GEMM  # in the sentence


def _largest(record: Record, study: str, count: int) -> list[Race]:
    return sorted(of_study(record, study), key=lambda race: race["case"]["tokens"] * race["case"]["vocab"])[-count:]


def _million_tokens_a_second(row: Row, race: Race) -> float:
    return float(row["case"]["batch"] * row["case"]["sequence"] / row["ms"] / 1e3)


OF_ALL_ROWS = {"share of the full time": relative_to(ALL_ROWS)}
TOKEN_RATE = {"M tokens/s": _million_tokens_a_second}


def headline(record: Record) -> list[dict[str, Any]]:
    picks = (FORWARD, "workbench", ""), (TRAINING, "workbench", ""), (TRAINING, KEEPING, ", large workspace")
    return [
        {
            "title": f"{study}{more}",
            "size": shape_title(race["case"]),
            "study": study,
            "case": race["case"],
            "contender": name,
        }
        for study, name, more in picks
        for race in _largest(record, study, 1)
        if name in race["rows"]
    ]


def sentence(record: Record) -> Shown:
    """On the largest shape: ours and the user's own contenders, beside the baseline."""

    def cost(row: Row) -> str:
        if row["status"] != "ok":
            return f"no figure that counts ({row['status']})"
        against = f" ({row['speedup']:.2f}×, {row['verdict']})" if "speedup" in row else ""
        return f"{figure(row['ms'])} ms and {figure(row['mib'])} MiB{against}"

    def clause(race: Race) -> str:
        names = [race["baseline"], *(name for name in race["rows"] if name not in (race["baseline"], *UNNAMED))]
        whose = [f"with {'its large workspace' if name == KEEPING else name}" for name in names]
        first, *others = (f"{cost(race['rows'][name])} {who}" for name, who in zip(names, whose, strict=True))
        return f"{race['study']} takes {', or '.join(others)}, against {first}"

    chosen = [*_largest(record, FORWARD, 1), *_largest(record, TRAINING, 1)]
    where = f"On {record['device']['name']}, at {shape_title(chosen[0]['case'])} in {chosen[0]['case']['dtype']}"
    return text.paragraph(f"{where}, {'; '.join(map(clause, chosen))}.", bold=True)


class Target(NamedTuple):
    title: str
    study: str
    contender: str
    bound: float
    measure: Callable[[Row, Race], float | None]
    kind: str | None = None


def _gradient_error(row: Row, race: Race) -> float | None:
    """The worst ratio to eager's: either gradient, largest or rms error."""
    if (eager := ok_row(race, "eager")) is None:
        return None
    outputs = "gradient of hidden", "gradient of weight"
    return float(max(row["errors"][o][kind] / eager["errors"][o][kind] for o in outputs for kind in ("largest", "rms")))


TARGETS = (
    Target("forward, G", FORWARD, "workbench", 1.05, IN_GEMMS["G"]),
    Target("forward, peak MiB", FORWARD, "workbench", 128, lambda row, _: row["mib"]),
    Target("forward+backward, G", TRAINING, "workbench", 4.3, IN_GEMMS["G"]),
    Target(
        "forward+backward, MiB above the gradients",
        TRAINING,
        "workbench",
        512,
        lambda row, _: row["mib"] - gradient_mib(row["case"]),
    ),
    Target("forward+backward with the large workspace, G", TRAINING, KEEPING, 3.2, IN_GEMMS["G"]),
    Target(
        "half the rows ignored, share of the forward time",
        "half ignored",
        "workbench",
        0.55,
        relative_to(ALL_ROWS),
        FORWARD,
    ),
    Target("the same, forward+backward", "half ignored", "workbench", 0.55, relative_to(ALL_ROWS), TRAINING),
    Target("largest logp error", FORWARD, "workbench", 1e-4, lambda row, _: row["errors"]["logp"]["largest"]),
    Target("gradient error over eager's", TRAINING, "workbench", 1, _gradient_error),
    Target("the same, with the large workspace", TRAINING, KEEPING, 1, _gradient_error),
)


def _head_targets(record: Record) -> Iterator[list[str]]:
    for target in TARGETS:
        measured = {
            shape_of(race["case"]): target.measure(row, race) if (row := ok_row(race, target.contender)) else None
            for race in of_study(record, target.study)
            if shape_of(race["case"]) in TARGET_SHAPES
            and race["case"]["dtype"] == "bfloat16"
            and target.kind in (None, race["case"]["pass"])
        }
        if measured:
            cells = [figure(measured[shape]) or "failed" if shape in measured else "" for shape in TARGET_SHAPES]
            outcome = verdict(list(measured.values()), most=target.bound)
            yield [target.title, f"≤ {target.bound:g}", *cells, outcome]


def _logits_targets(record: Record) -> Iterator[list[str]]:
    for race in of_study(record, "from logits"):
        case, row = race["case"], ok_row(race, "workbench")
        if (case["batch"] * case["sequence"], case["vocab"], case["dtype"]) == (16_384, 128_256, "float16"):
            share = row["gb_per_s"] / record["ceilings"]["gb_per_s"] if row else None
            title = f"{case['pass']}, share of the copy bandwidth"
            yield [title, "≥ 0.9", figure(share) or "failed", verdict([share], least=0.9)]


def targets(record: Record) -> Shown:
    head, logits = list(_head_targets(record)), list(_logits_targets(record))
    if "H100" not in record["device"]["name"] or not (head or logits):
        return text.paragraph("The targets are set for an H100 and for shapes that this run does not have.")
    shown = Shown("", "")
    if head:
        shown += text.table(
            ["linear_logp", "target", *("{:,} × {:,} × {:,}".format(*s) for s in TARGET_SHAPES), ""], head
        )
    if logits:
        shown += text.table(["logp", "target", "16,384 × 128,256", ""], logits)
    return shown


def time_against_memory(record: Record) -> plots.Picture:
    chosen = [*_largest(record, FORWARD, 3), *_largest(record, TRAINING, 3)]
    canvas = plots.Canvas(record, "linear_logp: lower and further left is better", 2, len(chosen) // 2, height=2.9)
    for axes, race in zip(canvas.panels, chosen, strict=True):
        count, gemm = gemms(race["case"]), ok_row(race, GEMM)
        floor = (count * gemm["ms"], f"{count} bare GEMM{'s' * (count > 1)}") if gemm else None
        plots.time_against_memory(canvas, axes, race, f"{race['study']}\n{shape_title(race['case'])}", floor)
        plots.name_point(canvas, axes, race, "workbench", "workbench", below=count == 1)
        plots.name_point(canvas, axes, race, KEEPING, "large workspace", below=True)
    return canvas.picture(headline=True)


def memory_against_tokens(record: Record) -> plots.Picture:
    sweep = of_study(record, "sweep")
    title = "Forward+backward memory, hidden {hidden:,} and vocabulary {vocab:,}".format(**sweep[0]["case"])
    return plots.memory_sweep(record, sweep, "tokens", title)


def errors(record: Record) -> plots.Picture:
    measures = {"logp": "largest", "gradient of hidden": "rms", "gradient of weight": "rms"}
    return plots.errors(record, of_study(record, TRAINING), measures, "Error against fp64, a point a shape")


def bandwidth(record: Record) -> plots.Picture:
    all_races = of_study(record, "from logits")
    vocabs = sorted({race["case"]["vocab"] for race in all_races})[-3:]
    height = 1 + 0.5 * len(all_races) / len({race["case"]["vocab"] for race in all_races})
    canvas = plots.Canvas(record, "logp from logits: longer is better", 1, len(vocabs), min(height, 12))
    for axes, vocab in zip(canvas.panels, vocabs, strict=True):
        races = [race for race in all_races if race["case"]["vocab"] == vocab]
        labels = ["{batch} × {sequence}, {pass}".format(**race["case"]) for race in races]
        plots.by_case(canvas, axes, races, labels, lambda row: row["gb_per_s"])
        plots.limit_line(axes, record["ceilings"]["gb_per_s"], "a large copy", vertical=True)
        axes.set(title=f"vocabulary {vocab:,}", xlabel="bytes that must move, over the time (GB/s)")
    canvas.panels[0].set_ylabel("batch × sequence")
    return canvas.picture()
