"""What notebooks/sampling.ipynb reads out of its record: the sentence, the targets, the plots."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.report import plots, text
from workbench.report.record import Record, Row
from workbench.report.tables import Race, of_study, ok_row
from workbench.report.text import Shown, figure
from workbench.studies import sampling as study
from workbench.studies.linear_logp import GEMM
from workbench.studies.targets import IN_GEMMS, relative_to, verdict

OURS = "workbench"
SHORT = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def _microseconds(row: Row) -> float:
    return float(row["ms"] * 1e3)


def _in_a_loop(row: Row) -> float:
    """A loop of eager calls goes at the pace of the slower of host and device."""
    return float(max(row["ms"], row["host_ms"]) * 1e3)


def _over_flashinfer(row: Row, race: Race) -> float | None:
    """The speed-up over the faster of its paths."""
    ratios = [relative_to(name)(row, race) for name in (study.FLASHINFER, study.CAKE)]
    return min((1 / ratio for ratio in ratios if ratio), default=None)


RATES = {"M tokens/s": lambda row, _: row["case"]["batch"] / row["ms"] / 1e3, "reads": relative_to(study.READ)}


def _races(record: Record, name: str, **case: Any) -> list[Race]:
    """At the largest vocabulary and hidden size."""
    races = [race for race in of_study(record, name) if case.items() <= race["case"].items()]
    largest = max(((race["case"]["vocab"], race["case"].get("hidden")) for race in races), default=None)
    return [race for race in races if (race["case"]["vocab"], race["case"].get("hidden")) == largest]


def _middle(races: list[Race]) -> Race:
    return min(races, key=lambda race: abs(race["case"]["batch"] - 256))


def _dtypes(record: Record) -> list[str]:
    return list(dict.fromkeys(race["case"]["dtype"] for race in of_study(record, study.FILTERED)))


def _filters(case: dict[str, Any]) -> str:
    return f"top-k {case['top_k']}, top-p {case['top_p']}"


def headline(record: Record) -> list[dict[str, Any]]:
    picks = [_middle(_races(record, study.FILTERED, dtype=dtype)) for dtype in _dtypes(record)]
    titles = [_filters(race["case"]) for race in picks] + ["top-p alone, flat rows", "head and sampler"]
    picks += [_middle(_races(record, study.TOP_P_ALONE, rows="flat")), _middle(_races(record, study.FUSED))]
    return [
        {
            "title": title,
            "size": " × ".join(f"{case[key]:,}" for key in ("batch", "hidden", "vocab") if key in case)
            + f" in {SHORT[case['dtype']]}",
            "study": race["study"],
            "case": case,
            "contender": OURS,
        }
        for title, race in zip(titles, picks, strict=True)
        for case in [race["case"]]
        if OURS in race["rows"]
    ]


def sentence(record: Record) -> Shown:
    """Ours and the user's own contenders, beside the fastest peer and the floor."""
    race = _middle(_races(record, study.FILTERED, dtype=_dtypes(record)[0]))
    rows, case = race["rows"], race["case"]

    def cost(name: str) -> str:
        row = ok_row(race, name)
        return f"{figure(_microseconds(row))} µs" if row else f"no figure that counts ({rows[name]['status']})"

    peers = [name for name in rows if name.startswith(("PyTorch", study.FLASHINFER))]
    own = [f"{cost(name)} with {name}" for name in rows if name not in (*peers, study.READ, "workbench, portable")]
    fastest = sorted((name for name in peers if ok_row(race, name)), key=lambda name: rows[name]["ms"])[:1]
    against = "".join(f", against {cost(name)} with the fastest peer ({name})" for name in fastest)
    what = f"{case['batch']:,} rows of {case['vocab']:,} {SHORT[case['dtype']]} logits under {_filters(case)}"
    return text.paragraph(
        f"On {record['device']['name']}, sampling {what} takes {', or '.join(own)}{against}; "
        f"one read of the logits takes {cost(study.READ)}.",
        bold=True,
    )


class Target(NamedTuple):
    title: str
    study: str
    case: dict[str, Any]
    batches: range
    measure: Callable[[Row, Race], float | None]
    least: float = -math.inf
    most: float = math.inf

    @property
    def bound(self) -> str:
        return f"≥ {self.least:g}" if self.most == math.inf else f"≤ {self.most:g}"


KP = {"top_k": study.TOP_K, "top_p": study.TOP_P}
ANY, FROM_32, FROM_128 = range(1, 1025), range(32, 1025), range(128, 1025)
TARGETS = (
    Target(
        "top-k 50 and top-p 0.9 in fp32, over FlashInfer",
        study.FILTERED,
        KP | {"dtype": "float32"},
        ANY,
        _over_flashinfer,
        least=2,
    ),
    Target("the same in bf16", study.FILTERED, KP | {"dtype": "bfloat16"}, FROM_32, _over_flashinfer, least=2.5),
    *(
        Target(
            f"top-p alone on {rows} rows, over FlashInfer",
            study.TOP_P_ALONE,
            {"rows": rows},
            FROM_32,
            _over_flashinfer,
            least=1.5,
        )
        for rows in ("flat", "peaked")
    ),
    *(
        Target(f"{name} in {SHORT[dtype]}, reads", name, {"dtype": dtype}, FROM_128, RATES["reads"], most=1.3)
        for name in (study.UNFILTERED, study.GREEDY)
        for dtype in ("float32", "bfloat16")
    ),
    Target(
        "linear_sample, G",
        study.FUSED,
        {"hidden": study.HIDDEN, "dtype": "bfloat16"},
        range(1, 257),
        IN_GEMMS["G"],
        most=1.15,
    ),
)


def _by_batch(record: Record) -> Shown:
    measured = {
        target.title: {
            race["case"]["batch"]: target.measure(row, race) if (row := ok_row(race, OURS)) else None
            for race in _races(record, target.study, vocab=study.VOCAB, **target.case)
            if race["case"]["batch"] in target.batches
        }
        for target in TARGETS
    }
    batches = sorted({batch for values in measured.values() for batch in values})
    lines = [
        [target.title, target.bound]
        + [figure(values[batch]) or "no figure" if batch in values else "" for batch in batches]
        + [verdict(list(values.values()), target.least, target.most)]
        for target in TARGETS
        if (values := measured[target.title])
    ]
    return text.table(["by batch size", "target", *(f"{b:,}" for b in batches), ""], lines) if lines else Shown("", "")


def _for_the_trainer(record: Record) -> Shown:
    shape = dict(zip(("tokens", "hidden", "vocab"), study.TRAINING_SHAPE, strict=True))
    found = [
        ("linear_logp with a support of 50, forward+backward, G", 0.5, IN_GEMMS["G"](row, race) if row else None)
        for race in _races(record, study.SUPPORT, support=study.TOP_K, dtype="bfloat16", **shape)
        for row in [ok_row(race, OURS)]
    ]
    found += [
        (f"largest gap to the trainer: {name}", 1e-4, row["gap"]["largest"] if row else None)
        for race in of_study(record, study.GAP)
        for name in race["rows"]
        for row in [ok_row(race, name)]
        if name.startswith(OURS)
    ]
    lines = [
        [title, f"≤ {most:g}", figure(value) or "no figure", verdict([value], most=most)]
        for title, most, value in found
    ]
    return text.table(["for the trainer", "target", "measured", ""], lines)


def targets(record: Record) -> Shown:
    if "H100" not in record["device"]["name"]:
        return text.paragraph("The targets are set for an H100.")
    return _by_batch(record) + _for_the_trainer(record)


def _panels(record: Record, title: str, panels: dict[str, list[Race]], rows: int = 1) -> plots.Canvas:
    canvas = plots.Canvas(
        record, f"{title}: lower is better", rows, len(panels) // rows, height=3.2 if rows == 1 else 2.6
    )
    for axes, (name, races) in zip(canvas.panels, panels.items(), strict=True):
        value = _in_a_loop if races[0]["study"] == study.EAGER else _microseconds
        plots.curves(canvas, axes, races, "batch", value, study.READ)
        axes.set(title=name, ylabel="latency (µs)")
    return canvas


def latency(record: Record) -> plots.Picture:
    timed = "in a CUDA graph" if record["device"]["type"] == "cuda" else "on the CPU"
    panels = {f"{SHORT[dtype]}, {timed}": _races(record, study.FILTERED, dtype=dtype) for dtype in _dtypes(record)}
    panels[f"{SHORT[_dtypes(record)[0]]}, a loop of eager calls"] = eager = _races(record, study.EAGER)
    return _panels(record, f"Sampling under {_filters(eager[0]['case'])}", panels).picture(headline=True)


def other_filters(record: Record) -> plots.Picture:
    dtype = _dtypes(record)[-1]
    panels = {f"top-p alone, {rows} rows": _races(record, study.TOP_P_ALONE, rows=rows) for rows in ("flat", "peaked")}
    panels |= {
        f"{name}, {SHORT[dtype]}": _races(record, name, dtype=dtype) for name in (study.UNFILTERED, study.GREEDY)
    }
    return _panels(record, "Other filters", panels, rows=2).picture()


def fused(record: Record) -> plots.Picture:
    canvas, races = plots.Canvas(record, "Head and sampler: lower is better", height=2.8), _races(record, study.FUSED)
    (axes,) = canvas.panels
    plots.curves(canvas, axes, races, "batch", _microseconds, GEMM)
    axes.set(yscale="linear", ylim=(0, None), ylabel="latency (µs)")
    return canvas.picture()


def frequencies(record: Record) -> plots.Picture:
    canvas = plots.Canvas(record, "Drawn against exact frequencies, for one row", columns=2, height=2.8)
    shares, errors = canvas.panels
    rows = [row for race in _races(record, study.FREQUENCIES) for row in race["rows"].values() if "drawn" in row]
    for row in rows:
        for rank, (drawn, exact) in enumerate(zip(row["drawn"], row["exact"], strict=True), 1):
            if 0 < exact < 1:
                canvas.point(shares, row, exact, drawn, markersize=7)
                deviation = (drawn - exact) / (exact * (1 - exact) / row["draws"]) ** 0.5
                canvas.point(errors, row, rank, deviation, markersize=7)
    if exact := [share for row in rows[:1] for share in row["exact"] if 0 < share < 1]:
        shares.plot(*[[min(exact), max(exact)]] * 2, color="#333", linestyle="--", linewidth=1, zorder=1)
        plots.logarithmic(shares, "x", (1, 3))
        plots.logarithmic(shares, "y", (1, 3))
    for limit in -3, 3:
        plots.limit_line(errors, limit, "")
    shares.set(xlabel="exact probability", ylabel="share of the draws")
    errors.set(xlabel="the token's rank", ylabel="drawn less exact (standard errors)")
    return canvas.picture()


def gaps(record: Record) -> Shown:
    lines = [
        [name, figure(gap["largest"]) or "infinite", figure(gap["mean"]) or "infinite", f"{gap['same_bits']:.1%}"]
        if row["status"] == "ok"
        else [name, f"{row['status']}: {row.get('reason', '')}"]
        for race in of_study(record, study.GAP)
        for name, row in race["rows"].items()
        for gap in [row.get("gap", {})]
    ]
    return text.table(["sampler against trainer", "largest gap", "mean gap", "tokens with the same bits"], lines)


def distribution_tests(record: Record) -> Shown:
    """Each contender's worst, over the races that test draws."""
    judged: dict[str, list[Row]] = {}
    for row in record["rows"]:
        if (
            row["study"] not in (study.SUPPORT, study.GAP)
            and row["status"] in ("ok", "wrong")
            and "yardstick" not in row
        ):
            judged.setdefault(row["contender"], []).append(row)

    def worst(rows: list[Row], output: str) -> str:
        errors = [row["errors"][output]["largest"] for row in rows if "errors" in row]
        return "" if not errors else "infinite" if None in errors else figure(max(errors))

    lines = [
        [
            name,
            f"{sum(row.get('draws', 0) for row in rows):,}",
            figure(min((row["p_value"] for row in rows if "p_value" in row), default=None)),
            *(worst(rows, output) for output in ("logp", "full_logp")),
            f"{sum(row['status'] == 'wrong' for row in rows)} of {len(rows)}",
        ]
        for name, rows in judged.items()
    ]
    header = ["contender", "draws", "lowest p-value", "largest error of logp", "of full_logp", "cases wrong"]
    return text.table(header, lines)
