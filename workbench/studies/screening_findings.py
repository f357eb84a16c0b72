"""What the linear_logp and Qwen3 notebooks read out of their races of `precision="screened"`."""

from collections.abc import Iterator
from typing import Any

from workbench.report import plots, text
from workbench.report.record import Record
from workbench.report.tables import Race, of_study, ok_row
from workbench.report.text import Shown, figure
from workbench.studies.linear_logp import FORWARD, TARGET_SHAPES, TRAINING, gradient_mib, shape_of, shape_title
from workbench.studies.screening import ERROR, SAVING, SCREENED, SPEED, WITHIN_GIB
from workbench.studies.softmaxes import HARD
from workbench.studies.targets import verdict

OUTPUTS = "logp", "entropy", "gradient of hidden", "gradient of weight"
LEAST_SPEEDUPS = {FORWARD: (1.6, 1.8, 1.8), TRAINING: (1.4, 1.4, 1.4)}  # at each of TARGET_SHAPES
MOST_MIB, AIM = 1024, 2


def _passes(record: Record, kind: str) -> list[Race]:
    return [race for race in of_study(record, SPEED) if race["case"]["pass"] == kind]


def headline(record: Record) -> list[dict[str, Any]]:
    entries = []
    for kind in FORWARD, TRAINING:
        case = max((race["case"] for race in _passes(record, kind)), key=lambda case: case["tokens"] * case["vocab"])
        entries.append({"title": f"screened {kind}, peaked rows", "size": shape_title(case), "case": case})
    return [entry | {"study": SPEED, "contender": SCREENED} for entry in entries]


def speed_against_error(record: Record, title: str) -> plots.Picture:
    canvas = plots.Canvas(record, f"{title}: higher and further left is better", columns=3, height=2.8)
    panels = (FORWARD, OUTPUTS[0]), (TRAINING, OUTPUTS[2]), (TRAINING, OUTPUTS[3])
    for axes, (kind, output) in zip(canvas.panels, panels, strict=True):
        races = _passes(record, kind)
        plots.speed_against_error(canvas, axes, races, output)
        axes.set(title=kind, xlabel=f"relative rms error of {output}")
    canvas.panels[0].set_ylabel(f"speed-up over {races[0]['baseline']}, a point a shape")
    return canvas.picture()


def _speed_targets(record: Record) -> Iterator[list[str]]:
    for kind, bounds in LEAST_SPEEDUPS.items():
        races = {shape_of(race["case"]): race for race in _passes(record, kind)}
        for shape, least in zip(TARGET_SHAPES, bounds, strict=True):
            if race := races.get(shape):
                row = ok_row(race, WITHIN_GIB if kind == TRAINING else SCREENED) or {}
                speedup, size = row.get("speedup"), shape_title(race["case"])
                yield [f"{kind} speed-up, {size}", f"≥ {least}", figure(speedup), verdict([speedup], least=least)]
                if kind == TRAINING:
                    mib = row["mib"] - gradient_mib(race["case"]) if row else None
                    yield ["its MiB above the gradients", f"≤ {MOST_MIB:,}", figure(mib), verdict([mib], most=MOST_MIB)]
                    speedup = (ok_row(race, SAVING) or {}).get("speedup")
                    yield ["with the large workspace", f"aim: {AIM}", figure(speedup), verdict([speedup], least=AIM)]


def speed_targets(record: Record) -> Shown:
    lines = list(_speed_targets(record))
    if "H100" not in record["device"]["name"] or not lines:
        return text.paragraph("The targets for speed are set for an H100 and for shapes that this run does not have.")
    return text.table(["screened", "target", "measured", ""], lines)


def _over_eager(race: Race, output: str) -> list[float | None]:
    if not ((row := ok_row(race, SCREENED)) and (plain := ok_row(race, "eager"))):
        return [None, None]
    ours, eager = row["errors"][output], plain["errors"][output]
    return [ours[kind] / eager[kind] if eager[kind] else None for kind in ("largest", "rms")]


def errors(record: Record) -> Shown:
    """Real hidden states and the hard inputs have a target."""
    lines = []
    for race in of_study(record, ERROR):
        case, ratios = race["case"], [_over_eager(race, output) for output in OUTPUTS]
        cells = [" / ".join("none" if ratio is None else f"{ratio:.2f}" for ratio in pair) for pair in ratios]
        most, said = (1, "1") if case.get("softmax") in HARD else (1 / 3, "1/3")
        judged = [f"≤ {said}", verdict([ratio for pair in ratios for ratio in pair], most=most)]
        has_target = case.get("softmax") in HARD or case.get("weights") == "real"
        name = case.get("softmax") or f"{case['weights']} weights"
        lines.append([name, *cells, *(judged if has_target else ["", ""])])
    return text.table(["screened's largest / rms error, over eager's", *OUTPUTS, "target", ""], lines)
