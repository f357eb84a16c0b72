"""What notebooks/prefill_attention.ipynb reads out of its record: the sentence, the targets, the plots."""

import math
from typing import Any

from workbench.report import plots, text
from workbench.report.record import Record, Row
from workbench.report.tables import Race, of_study, ok_row
from workbench.report.text import Shown, figure
from workbench.studies import prefill_attention as study
from workbench.studies.prefill_attention import FLEX, KINDS, OURS, PORTABLE
from workbench.studies.targets import verdict

FLASH_MLA_MS = 1.47, 1.85, 2.92  # its sparse prefill on an H100, on the model's layers at 19,456 tokens in bf16


def _by_kind(record: Record, name: str, tokens: int | None = None) -> list[Race]:
    """A race a kind of layer, by default at the study's most tokens."""
    races = of_study(record, name)
    tokens = tokens or max(race["case"]["tokens"] for race in races)
    return [race for race in races if race["case"]["tokens"] == tokens]


def _times(record: Record, name: str, contender: str) -> list[float | None]:
    """Of one call, on each kind."""
    rows = [ok_row(race, contender) for race in _by_kind(record, name)]
    return [row["ms"] / row["case"].get("calls", 1) if row else None for row in rows]


def _weighted(times: Any) -> float | None:
    return None if None in times else sum(kind.layers * ms for kind, ms in zip(KINDS.values(), times, strict=True))


def _ratios(slow: list[float | None], fast: list[float | None]) -> list[float | None]:
    return [a / b if a and b else None for a, b in zip(slow, fast, strict=True)]


def headline(record: Record) -> list[dict[str, Any]]:
    return [
        {"title": race["case"]["layer"], "size": "{tokens:,} tokens × {heads} × {head_dim}".format(**race["case"])}
        | {"study": race["study"], "case": race["case"], "contender": OURS}
        for race in _by_kind(record, study.SWEEP)
    ]


def sentence(record: Record) -> Shown:
    race = _by_kind(record, study.SWEEP)[0]
    totals = {name: _weighted(_times(record, study.SWEEP, name)) for name in race["rows"] if name != study.COPY}
    totals["rung 4, in fp32"] = _weighted(_times(record, study.LIBRARY, study.RUNG_4))
    return text.paragraph(
        f"On {record['device']['name']}, attention over {race['case']['tokens']:,} tokens in the model's "
        f"{sum(kind.layers for kind in KINDS.values())} layers takes "
        f"{'; '.join(f'{figure(ms)} ms with {name}' for name, ms in totals.items() if ms)}.",
        bold=True,
    )


def layers(record: Record) -> Shown:
    """Every contender that ran at the most tokens."""
    suffixes = {study.SWEEP: "", study.ALONE: ", back to back", study.LIBRARY: ", in fp32"}
    lines = [
        [contender + suffix, *(figure(ms) or "no figure" for ms in (*times, _weighted(times)))]
        for name, suffix in suffixes.items()
        for contender in _by_kind(record, name)[0]["rows"]
        if any(times := _times(record, name, contender))
    ]
    if _has_targets(record):
        lines.append(["FlashMLA: quoted, not raced", *map(figure, (*FLASH_MLA_MS, _weighted(FLASH_MLA_MS)))])
    return text.table(["ms", *(f"{name} (× {kind.layers})" for name, kind in KINDS.items()), "weighted sum"], lines)


def _has_targets(record: Record) -> bool:
    case = _by_kind(record, study.SWEEP)[-1]["case"]
    return "H100" in record["device"]["name"] and case == case | study.MODEL | {"tokens": study.LONGEST_PROMPT}


def _above_the_output(race: Race, name: str) -> float | None:
    case, row = race["case"], ok_row(race, name)
    return None if row is None else row["mib"] - 2 * case["tokens"] * case["heads"] * case["head_dim"] / 2**20


def targets(record: Record) -> Shown:
    if not _has_targets(record):
        return text.paragraph(
            f"The targets are set for an H100, and the model's shape at {study.LONGEST_PROMPT:,} tokens."
        )
    ours, portable = (_times(record, study.SWEEP, name) for name in (OURS, PORTABLE))
    rung_4 = zip(
        *(_times(record, study.LIBRARY, name) for name in _by_kind(record, study.LIBRARY)[0]["rows"]), strict=True
    )
    best_rung_4 = [min(filter(None, times), default=None) for times in rung_4]
    memory = [_above_the_output(race, name) for name in (OURS, PORTABLE) for race in _by_kind(record, study.SWEEP)]
    checks: list[tuple[str, str, float, list[float | None]]] = [
        ("Hopper kernel, weighted ms", "≤", 88, [_weighted(ours)]),
        ("Hopper kernel, ms on a raw layer", "≤", 1.15, ours[:1]),
        ("Triton over FlexAttention, on each kind", "≥", 2.5, _ratios(_times(record, study.SWEEP, FLEX), portable)),
        ("Triton over the faster rung 4, on each kind", "≥", 20, _ratios(best_rung_4, portable)),
        (
            "MiB above the output, at the most",
            "≤",
            16,
            [None if None in memory else max(filter(None, memory), default=0)],
        ),
    ]
    lines = []
    for what, sign, limit, values in checks:
        met = verdict(values, most=limit) if sign == "≤" else verdict(values, least=limit)
        lines.append([what, f"{sign} {limit:g}", " / ".join(figure(value) or "no figure" for value in values), met])
    return text.table(["", "target", "measured", ""], lines)


def fits_amd(row: dict[str, Any]) -> bool:
    """The ladder is in fp32, so only the Triton kernel must use the matrix units."""
    on_matrix_units = row["matrix_instructions"] > 0 or not row["kernel"].startswith("Triton")
    return bool(on_matrix_units and row["spills"] == row["scratch_bytes"] == 0 and row["lds_bytes"] <= 64 << 10)


def compiled(record: Record) -> Shown:
    lines = []
    for target in dict.fromkeys(row["target"] for row in record["compiled"]):
        lines.append([f"{target}: compiled, not measured"])
        for row in (row for row in record["compiled"] if row["target"] == target):
            if "reason" in row:
                lines.append([row["kernel"], f"unavailable: {row['reason']}"])
            else:
                counts = [
                    f"{row[key]:,}" for key in ("wave", "registers", "spills", "lds_bytes", "matrix_instructions")
                ]
                lines.append([row["kernel"], *counts, "met" if fits_amd(row) else "MISSED"])
    return text.table(["kernel", "wave", "vector registers", "spills", "LDS bytes", "WMMA or MFMA", "target"], lines)


def _floor_ms(record: Record, case: dict[str, Any]) -> float:
    (flops, size), ceilings = study.work(case), record["ceilings"]
    return float(max((flops or 0) / ceilings["tflops"] / 1e9, (size or 0) / ceilings["gb_per_s"] / 1e6))


def ladder(record: Record) -> plots.Picture:
    """The rungs, and below them our kernels in 16 bits, if the sweep has the same length."""
    races = _by_kind(record, study.LADDER)
    tokens = races[0]["case"]["tokens"]
    past = [race for race in _by_kind(record, study.SWEEP, tokens) if race["case"]["dtype"] != "float32"]
    canvas = plots.Canvas(record, f"The ladder in fp32 at {tokens:,} tokens: shorter is better", columns=len(races))
    for nth, (axes, race) in enumerate(zip(canvas.panels, races, strict=True)):
        rows: dict[str, Row] = dict(race["rows"])
        for other in past[nth : nth + 1]:
            rows |= {f"{name}, in {other['case']['dtype']}": other["rows"][name] for name in (PORTABLE, OURS)}
        floor = _floor_ms(record, (past[nth] if past else race)["case"])
        for place, row in enumerate(rows.values()):
            if row["status"] == "ok":
                bar = axes.barh(place, row["ms"], 0.7, color=canvas.looks[row["contender"]]["color"])
                axes.bar_label(bar, [figure(row["ms"])], padding=3, fontsize=8.5, bbox=plots.BLANK)
            else:
                axes.text(floor * 1.1, place, row["status"], va="center", fontsize=8, color="#777")
        plots.limit_line(axes, floor, "ceiling", vertical=True)
        plots.logarithmic(axes, "x")
        slowest = max(row["ms"] or floor for row in rows.values())
        axes.set_yticks(range(len(rows)), [name * (nth == 0) for name in rows])
        axes.set(title=race["case"]["layer"], xlabel="latency (ms)", xlim=(floor / 6, slowest * 4))
        axes.set_ylim(len(rows) - 0.5, -1.3)
        axes.grid(False, axis="y")
    return canvas.picture(headline=True)


def sweep(record: Record) -> plots.Picture:
    canvas = plots.Canvas(record, "One layer by prompt length: lower is better", columns=len(KINDS), height=2.8)
    for axes, layer in zip(canvas.panels, KINDS, strict=True):
        races = [race for race in of_study(record, study.SWEEP) if race["case"]["layer"] == layer]
        plots.curves(canvas, axes, races, "tokens", lambda row: row["ms"], study.COPY)
        axes.set_title(layer)
    canvas.panels[0].set_ylabel("latency (ms)")
    return canvas.picture()


def rates(record: Record) -> plots.Picture:
    races, ceilings = _by_kind(record, study.SWEEP), record["ceilings"]
    canvas = plots.Canvas(record, f"Rates at {races[0]['case']['tokens']:,} tokens", columns=2, height=2.8)
    panels = ("tflops", 1, "TFLOP/s", f"a {ceilings['dtype']} GEMM"), ("gb_per_s", 1e3, "TB/s", "a copy")
    for axes, (field, per, unit, ceiling) in zip(canvas.panels, panels, strict=True):
        labels = [race["case"]["layer"] for race in races]
        plots.by_case(canvas, axes, races, labels, lambda row, field=field, per=per: row.get(field, math.nan) / per)  # type: ignore[misc]
        plots.limit_line(axes, ceilings[field] / per, ceiling, vertical=True)
        axes.set_xlabel(unit)
    return canvas.picture()


def fp64_corrections(record: Record, single: str, double: str) -> Shown:
    lines = []
    for race in _by_kind(record, study.LADDER):
        if (a := ok_row(race, single)) and (b := ok_row(race, double)):
            errors = [f"{row['errors']['result']['rms']:.2e}" for row in (a, b)]
            lines.append([race["case"]["layer"], f"{b['ms'] / a['ms']:.2f}×", *errors])
    header = ["layer", "time in fp64 over fp32", "relative rms error, fp32", "fp64"]
    return text.table(header, lines) if lines else text.paragraph("Rung 6 has no figures on this device.")
