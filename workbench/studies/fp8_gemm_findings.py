"""What notebooks/fp8_gemm.ipynb reads out of its record: the sentence, the targets, the plots."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

from workbench.report import plots, text
from workbench.report.record import Record, Row
from workbench.report.tables import Race, of_study, ok_row
from workbench.report.text import Shown
from workbench.studies import fp8_gemm as study
from workbench.studies.fp8_operands import GROUPWISE
from workbench.studies.targets import relative_to, verdict

OURS, E8M0, BLOCKWISE = "workbench", "workbench, e8m0", "workbench, blockwise"
WITH_QUANTISATION, BF16, DEEP_GEMM = "workbench, with quantisation", "bf16", "DeepGEMM, blockwise"
Measure = Callable[[Race], float | None]


def over(other: str, name: str = OURS) -> Measure:
    """The speed-up of `name` over another contender of its race."""

    def measure(race: Race) -> float | None:
        ratio = relative_to(other)(row, race) if (row := ok_row(race, name)) else None
        return ratio and 1 / ratio

    return measure


def _share_of_a_copy(row: Row, race: Race) -> float | None:
    """In bytes a second. The copy moves 4 bytes a value."""
    ratio, case = relative_to(study.COPY)(row, race), race["case"]
    moved = study.quantise_work(case).bytes
    return None if row.get("yardstick") or not (ratio and moved) else moved / (4 * case["m"] * case["k"]) / ratio


OF_A_COPY = {"of a copy's GB/s": _share_of_a_copy}


def _error_over_cublas(race: Race) -> float | None:
    ours, theirs = ok_row(race, OURS), ok_row(race, study.CUBLAS)
    return ours["errors"]["result"]["rms"] / theirs["errors"]["result"]["rms"] if ours and theirs else None


def _by_rows(record: Record) -> dict[int, list[Race]]:
    races = of_study(record, study.PRODUCT)
    return {m: [race for race in races if race["case"]["m"] == m] for m in (race["case"]["m"] for race in races)}


def _mean(values: list[float | None]) -> float | None:
    return geometric_mean(found) if len(found := [v for v in values if v]) == len(values) > 0 else None


def headline(record: Record) -> list[dict[str, Any]]:
    groups = list(_by_rows(record).values())
    few, many = (
        min(races, key=lambda race: abs(race["case"]["n"] - 7168) + race["case"]["k"] / 1e6)
        for races in (groups[0], groups[-1])
    )
    picks = ("groupwise", few, OURS), ("groupwise", many, OURS), ("groupwise in e8m0", many, E8M0)
    return [
        {"title": title, "size": "{m:,} × {n:,} × {k:,}".format(**race["case"]), "study": race["study"]}
        | {"case": race["case"], "contender": name}
        for title, race, name in picks
        if name in race["rows"]
    ]


def sentence(record: Record) -> Shown:
    """Ours and the user's own contenders against the baseline, by row count."""
    groups, first = _by_rows(record), of_study(record, study.PRODUCT)[0]
    baseline, shipped = first["baseline"], ("cuBLAS", "DeepGEMM", "PyTorch", BF16, study.READ, "workbench, ")
    names = [name for name in first["rows"] if name == E8M0 or not name.startswith(shipped)]

    def speeds(name: str) -> str:
        means = [_mean([over(baseline, name)(race) for race in races]) for races in groups.values()]
        return " / ".join(f"{mean:.2f}×" if mean else "no figure that counts" for mean in means)

    rows, count = " / ".join(f"{m:,}" for m in groups), len(next(iter(groups.values())))
    return text.paragraph(
        f"On {record['device']['name']}, at M = {rows}, the groupwise product's speed over {baseline} is "
        f"{'; '.join(f'{speeds(name)} with {name}' for name in names)} (geometric means over {count} shapes of b).",
        bold=True,
    )


def targets(record: Record) -> Shown:
    if "H100" not in record["device"]["name"]:
        return text.paragraph("The targets are set for an H100.")

    def on_shapes(name: str, rows: tuple[int, ...], measure: Measure) -> list[float | None]:
        """None stands for a shape of the target that was not raced."""
        races = {(r["case"]["m"], r["case"]["n"], r["case"]["k"]): r for r in of_study(record, name)}
        return [measure(races[m, n, k]) if (m, n, k) in races else None for m in rows for n, k in study.WEIGHTS]

    def worst(values: list[float | None], pick: Callable[[list[float]], float]) -> float | None:
        return None if None in values else pick([value for value in values if value is not None])

    if not set(study.WEIGHTS) & {(r["case"]["n"], r["case"]["k"]) for r in of_study(record, study.PRODUCT)}:
        return text.paragraph("The targets are set for the preset shapes.")
    few, many, every, cublas = study.FEW, (study.MANY,), (*study.FEW, study.MANY), over(study.CUBLAS)
    copies = [
        _share_of_a_copy(row, race) if (row := ok_row(race, OURS)) else None
        for race in of_study(record, study.QUANTISE)
    ]
    at_least = [
        ("groupwise at M = 64 and 128, over cuBLAS: a call alone", 1.15, _mean(on_shapes(study.PRODUCT, few, cublas))),
        ("the same in a chain of layers", 1.15, _mean(on_shapes(study.CHAIN, few, cublas))),
        ("groupwise at M = 4,096, over cuBLAS", 1.1, _mean(on_shapes(study.PRODUCT, many, cublas))),
        ("the same with e8m0 scales", 1.25, _mean(on_shapes(study.PRODUCT, many, over(study.CUBLAS, E8M0)))),
        ("groupwise on its worst shape, over cuBLAS", 0.98, worst(on_shapes(study.PRODUCT, every, cublas), min)),
        ("blockwise, over DeepGEMM", 0.95, _mean(on_shapes(study.PRODUCT, every, over(DEEP_GEMM, BLOCKWISE)))),
        ("the same at M = 4,096 alone", 0.95, _mean(on_shapes(study.PRODUCT, many, over(DEEP_GEMM, BLOCKWISE)))),
        ("quantize_fp8 at its worst, of a copy's GB/s", 0.85, worst(copies, min)),
    ]
    lines = [
        [what, f"≥ {least:g}", f"{value:.3f}", verdict([value], least)]
        if value
        else [what, f"≥ {least:g}", "no figure"]
        for what, least, value in at_least
    ]
    races = of_study(record, study.PRODUCT, study.ACCUMULATE, study.PRECISION)
    error = worst([_error_over_cublas(race) for race in races], max)
    lines.append(
        [
            "error at its worst, over cuBLAS's",
            "≤ 1.1",
            *([f"{error:.3f}", verdict([error], most=1.1)] if error else ["no figure"]),
        ]
    )
    return text.table(["", "target", "measured", ""], lines)


def _by_shape(record: Record, title: str, label: str, measures: dict[str, Measure], level: str) -> plots.Canvas:
    """A panel a row count, and in it a line a shape, with a point a contender."""
    groups = dict(list(_by_rows(record).items())[-3:])
    canvas = plots.Canvas(record, title, columns=len(groups), height=2.6)
    for axes, (m, races) in zip(canvas.panels, groups.items(), strict=True):
        for place, race in enumerate(races):
            for nth, (name, measure) in enumerate(measures.items()):
                if value := measure(race):
                    canvas.draw(axes, name, value, place + (nth + 0.5) * 0.6 / len(measures) - 0.3, markersize=7)
        plots.limit_line(axes, 1, level, vertical=True)
        shapes = ["{n:,} × {k:,}".format(**race["case"]) * (axes is canvas.panels[0]) for race in races]
        axes.set_yticks(range(len(races)), shapes)
        axes.set(title=f"M = {m:,}", xlabel=label, ylim=(len(races) - 0.5, -1.1))
        axes.margins(x=0.12)
    canvas.panels[0].set_ylabel("N × K")
    return canvas


def speedups(record: Record) -> plots.Picture:
    first = of_study(record, study.PRODUCT)[0]
    baseline, left_out = (
        first["baseline"],
        (first["baseline"], study.READ, BF16, WITH_QUANTISATION, "workbench, portable"),
    )
    measures = {name: over(baseline, name) for name in first["rows"] if name not in left_out}
    title = f"Speed over {baseline} with groupwise scales: higher is better"
    return _by_shape(record, title, "speed-up", measures, "").picture(headline=True)


def penalty(record: Record) -> plots.Picture:
    pairs = (study.CUBLAS, "cuBLAS, blockwise"), (OURS, BLOCKWISE), (E8M0, BLOCKWISE)
    measures = {groupwise: over(groupwise, blockwise) for groupwise, blockwise in pairs}
    return _by_shape(
        record, "What groupwise scales cost", "time over the same library's blockwise", measures, ""
    ).picture()


def against_bf16(record: Record) -> plots.Picture:
    measures = {name: over(BF16, name) for name in (study.CUBLAS, OURS, WITH_QUANTISATION)}
    return _by_shape(
        record, "What FP8 buys, with and without quantising a", "speed-up over bf16", measures, "bf16"
    ).picture()


def roofline(record: Record) -> plots.Picture:
    canvas, ceilings = plots.Canvas(record, "Roofline", columns=2, height=3.2), record["ceilings"]
    rates, bandwidth = canvas.panels
    for race in of_study(record, study.PRODUCT):
        for name, row in race["rows"].items():
            if "tflops" in row and name not in (BF16, WITH_QUANTISATION):
                for axes, rate in (rates, "tflops"), (bandwidth, "gb_per_s"):
                    canvas.point(axes, row, 1e3 * row["tflops"] / row["gb_per_s"], row[rate], markersize=6)
    low, high = rates.dataLim.intervalx * [0.7, 1.4] if canvas.drawn else (1, 1e4)
    peak, copy = ceilings["tflops"], ceilings["gb_per_s"]
    intensities = sorted([low, min(max(1e3 * peak / copy, low), high), high])
    roof = [min(peak, copy * each / 1e3) for each in intensities]
    for axes, values, unit in (
        (rates, roof, "TFLOP/s"),
        (bandwidth, [1e3 * rate / each for rate, each in zip(roof, intensities, strict=True)], "GB/s"),
    ):
        axes.plot(intensities, values, "--", color="#333", linewidth=1, zorder=1)
        plots.logarithmic(axes, "x", (1, 3))
        plots.logarithmic(axes, "y", (1, 2, 5))
        axes.set(xlabel="FLOP a byte", ylabel=unit)
    rates.set_title(f"dashed: a copy, and a {ceilings['dtype']} GEMM")
    return canvas.picture()


def outliers(record: Record) -> plots.Picture:
    canvas, races = (
        plots.Canvas(record, "What the scales lose: lower is better", height=2.6),
        of_study(record, study.OUTLIERS),
    )
    (axes,) = canvas.panels
    plots.curves(canvas, axes, races, "outlier", lambda row: 100 * row.get("typical_error", float("nan")), None)
    axes.set(xlabel="size of the outliers, in standard deviations (0: Gaussian data)", ylabel="median error (%)")
    return canvas.picture()


def precision(record: Record) -> Shown:
    """Errors with a result in fp32, where no rounding hides them."""
    races = of_study(record, study.PRECISION)
    lines = [
        [name] + [f"{row['errors']['result']['rms']:.2e}" if "errors" in row else row["status"] for row in rows]
        for name in races[0]["rows"]
        for rows in [[race["rows"][name] for race in races]]
    ]
    header = [f"{race['case']['scales']}{' in fp32' * (race['case']['scales'] == GROUPWISE)}" for race in races]
    return text.table(["relative rms error of an fp32 result", *header], lines)
