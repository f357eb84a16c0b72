"""The one plot style, and the kinds of plot that notebooks draw. A wrong result is hollow, and says so."""

import base64
import io
import itertools
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from PIL import Image

from workbench.report.record import Record, Row
from workbench.report.tables import Race, of_study, ok_row
from workbench.report.text import figure

OURS = ("#0b5cad", "#8fb4e3", "#0d8fa0", "#27336e", "#7fd0c8", "#3d9bff", "#054d52")
OTHERS = ("#6b6b6b", "#e07b00", "#3b9a4a", "#c03a7c", "#8a5ac2", "#b59a00", "#8c564b", "#d62728")
BLANK = {"facecolor": "white", "edgecolor": "none", "pad": 0}  # behind a label that a line may cross
MARKERS = "osD^vPXh"
STYLE: Any = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
PLAIN = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}")


@dataclass(frozen=True)
class Picture:
    png: bytes
    title: str
    headline: bool = False  # the dashboard copies this one out

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, str], dict[str, Any]]:
        data = {"image/png": base64.b64encode(self.png).decode(), "text/plain": self.title}
        return data, {"headline": True} if self.headline else {}


class Canvas:
    """Panels that share a legend. A contender's look follows from its place in the record, so it never changes."""

    def __init__(self, record: Record, title: str, rows: int = 1, columns: int = 1, height: float = 3.4) -> None:
        names = dict.fromkeys(row["contender"] for row in record["rows"] if not row.get("yardstick"))
        ours, others = itertools.cycle(OURS), itertools.cycle(OTHERS)
        self.looks: dict[str, dict[str, Any]] = {
            name: {"color": next(ours if name.startswith("workbench") else others), "marker": marker}
            for name, marker in zip(names, itertools.cycle(MARKERS))
        }
        self.title, self.drawn = f"{title} ({record['device']['name']})", set[str]()
        self.any_wrong = False
        with matplotlib.rc_context(STYLE):
            self.figure = Figure((10, height * rows + 0.9), dpi=100, layout="constrained", facecolor="white")
            self.panels: list[Axes] = list(self.figure.subplots(rows, columns, squeeze=False).flat)

    def draw(self, axes: Axes, name: str, x: Any, y: Any, **style: Any) -> None:
        self.drawn.add(name)
        axes.plot(x, y, **{"linestyle": "", "markersize": 8, "markeredgecolor": "white", **self.looks[name], **style})

    def point(self, axes: Axes, row: Row, x: float, y: float, **style: Any) -> None:
        if row["status"] == "wrong":
            self.any_wrong = True
            style |= {"markerfacecolor": "white", "markeredgecolor": self.looks[row["contender"]]["color"]}
        self.draw(axes, row["contender"], x, y, **style)

    def picture(self, headline: bool = False) -> Picture:
        names = [name for name in self.looks if name in self.drawn]
        with matplotlib.rc_context(STYLE):
            self.figure.suptitle(self.title, fontweight="bold")
            handles = [Line2D([], [], linestyle="", markersize=7, **self.looks[name]) for name in names]
            if self.any_wrong:
                handles.append(Line2D([], [], linestyle="", marker="o", markerfacecolor="white", color="#333"))
                names.append("hollow: wrong result")
            if names:
                self.figure.legend(
                    handles, names, loc="outside lower center", ncols=len(names) if len(names) < 6 else 4
                )
            for text in self.figure.findobj(matplotlib.text.Text):
                text.set_parse_math(False)  # a contender's name is no formula
            for axes in self.panels:
                axes.title.set_fontsize(10)
            self.figure.savefig(full := io.BytesIO(), format="png")
        # A palette makes it a third of the size.
        Image.open(full).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(
            small := io.BytesIO(), "png", optimize=True
        )
        return Picture(small.getvalue(), self.title, headline)


def timed_rows(race: Race) -> dict[str, Row]:
    return {name: row for name, row in race["rows"].items() if row.get("ms") and not row.get("yardstick")}


def logarithmic(axes: Axes, which: str, ticks: Sequence[float] = (1,)) -> None:
    getattr(axes, f"set_{which}scale")("log")
    axis = getattr(axes, f"{which}axis")
    axis.set(major_locator=LogLocator(subs=ticks), major_formatter=PLAIN, minor_formatter=NullFormatter())


def error_axis(axes: Axes) -> None:
    logarithmic(axes, "x")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.0e}"))
    axes.set_xlim(axes.get_xlim()[0] / 3, axes.get_xlim()[1] * 3)


def limit_line(axes: Axes, value: float, text: str, vertical: bool = False) -> None:
    style: dict[str, Any] = {"textcoords": "offset points", "fontsize": 8.5, "color": "#333"}
    (axes.axvline if vertical else axes.axhline)(value, color="#333", linestyle="--", linewidth=1, zorder=1)
    if vertical:
        axes.annotate(text, (value, 1), (-3, -2), xycoords=axes.get_xaxis_transform(), ha="right", va="top", **style)
    else:
        axes.annotate(text, (0, value), (3, 3), xycoords=axes.get_yaxis_transform(), **style)


def _left_out(race: Race) -> str:
    return "".join(
        f"\n{name}: {row['status']}"
        for name, row in race["rows"].items()
        if not row.get("ms") and row["status"] != "unavailable"
    )


def time_against_memory(canvas: Canvas, axes: Axes, race: Race, title: str, floor: tuple[float, str] | None) -> None:
    rows = timed_rows(race)
    for row in rows.values():
        canvas.point(axes, row, max(row["mib"], 0.01), row["ms"], markersize=10)
    if floor is not None:
        limit_line(axes, floor[0], "")
        axes.text(1, 0.02, f"dashed: {floor[1]}", transform=axes.transAxes, ha="right", fontsize=8.5, color="#333")
    axes.set(title=title, xlabel="peak memory above the inputs (MiB)", ylabel="latency (ms)")
    axes.text(0.02, 1.05, _left_out(race), transform=axes.transAxes, va="top", fontsize=8, color="#777")
    if rows:
        memory = [max(row["mib"], 0.01) for row in rows.values()]
        logarithmic(axes, "x", (1,) if max(memory) > 30 * min(memory) else (1, 3))
        times = [row["ms"] for row in rows.values()] + ([floor[0]] if floor else [])
        logarithmic(axes, "y", (1, 1.5, 2, 3, 5, 7) if max(times) < 20 * min(times) else (1, 3))
        axes.set(xlim=(min(memory) / 4, max(memory) * 2), ylim=(min(times) / 1.7, max(times) * 1.25))


def name_point(canvas: Canvas, axes: Axes, race: Race, name: str, label: str, below: bool) -> None:
    """Names a point of `time_against_memory`, below it or to its left."""
    if row := timed_rows(race).get(name):
        style = {"color": canvas.looks[name]["color"], "fontsize": 8.5, "fontweight": "bold"}
        style |= {"xytext": (0, -7), "ha": "center", "va": "top"} if below else {"xytext": (-6, -2), "ha": "right"}
        axes.annotate(label, (max(row["mib"], 0.01), row["ms"]), textcoords="offset points", **style)


def last_point(canvas: Canvas, axes: Axes, name: str, x: float, y: float, label: str) -> None:
    """Marks where a curve runs out of memory."""
    canvas.draw(axes, name, x, y, marker="X", markersize=13)
    style: dict[str, Any] = {"color": canvas.looks[name]["color"], "fontweight": "bold", "ha": "center"}
    axes.annotate(label, (x, y), (0, 12), textcoords="offset points", bbox=BLANK, **style)


def by_case(
    canvas: Canvas, axes: Axes, races: Sequence[Race], labels: Sequence[str], value: Callable[[Row], float]
) -> None:
    """Horizontal bars, in a group a case."""
    for place, race in enumerate(races):
        rows = {name: row for name, row in race["rows"].items() if not row.get("yardstick")}
        for i, (name, row) in enumerate(rows.items()):
            y = place + (i - (len(rows) - 1) / 2) * 0.8 / len(rows)
            if row["status"] == "ok":
                canvas.drawn.add(name)
                bar = axes.barh(y, value(row), 0.74 / len(rows), color=canvas.looks[name]["color"])
                axes.bar_label(bar, [figure(value(row))], padding=2, fontsize=7.5, color="#333", bbox=BLANK)
            else:
                axes.text(0, y, f" {name}: {row['status']}", va="center", fontsize=8, color="#777")
    axes.margins(x=0.12)
    axes.set_yticks(range(len(races)), labels)
    axes.set_ylim(len(races) - 0.5, -0.9)
    axes.xaxis.set_major_formatter(PLAIN)
    axes.grid(False, axis="y")


def memory_sweep(record: Record, races: Sequence[Race], along: str, title: str) -> Picture:
    canvas = Canvas(record, title)
    (axes,), limit = canvas.panels, record["device"]["memory_mib"]
    curves(canvas, axes, races, along, lambda row: row["mib"], None)
    for place, race in enumerate(races):
        for name in (name for name, row in race["rows"].items() if row["status"] == "oom" and name in canvas.drawn):
            canvas.draw(axes, name, place, limit, marker="X", markersize=12)
            axes.annotate("out of memory", (place, limit), (0, 8), textcoords="offset points", ha="right")
    limit_line(axes, limit, f"the device's memory, {limit:,} MiB")
    axes.set(ylabel="peak memory above the inputs (MiB)", ylim=(None, limit * 2))
    return canvas.picture()


def curves(
    canvas: Canvas, axes: Axes, races: Sequence[Race], along: str, value: Callable[[Row], float], floor: str | None
) -> None:
    """A line a contender, with the cases evenly spaced. The yardstick named `floor` is dashed."""
    for name in dict.fromkeys(name for race in races for name in timed_rows(race)):
        rows = {place: timed_rows(race)[name] for place, race in enumerate(races) if name in timed_rows(race)}
        canvas.draw(axes, name, list(rows), list(map(value, rows.values())), linestyle="-", marker="")
        for place, row in rows.items():
            canvas.point(axes, row, place, value(row))
    if floors := {place: value(found) for place, race in enumerate(races) if (found := ok_row(race, floor))}:
        axes.plot(list(floors), list(floors.values()), "_--", color="#333", linewidth=1, zorder=1)
        axes.text(1, 0.02, f"dashed: {floor}", transform=axes.transAxes, ha="right", fontsize=8.5, color="#333")
    low, high = axes.dataLim.intervaly
    logarithmic(axes, "y", (1,) if high > 300 * low else (1, 3) if high > 20 * low else (1, 2, 5))
    axes.set_xticks(range(len(races)), [f"{race['case'][along]:,}" for race in races])
    axes.set_xlabel(along)


def errors(record: Record, races: Sequence[Race], measures: dict[str, str], title: str) -> Picture:
    """A panel an output, and in it a point for each case and contender. `measures` picks "largest" or "rms"."""
    canvas = Canvas(record, title, columns=len(measures), height=2.6)
    names = list(dict.fromkeys(name for race in races for name, row in race["rows"].items() if row.get("errors")))
    for axes, (output, kind) in zip(canvas.panels, measures.items(), strict=True):
        for race in races:
            for name, row in race["rows"].items():
                if error := row.get("errors", {}).get(output, {}).get(kind):
                    canvas.point(axes, row, error, names.index(name))
        if limits := [race["limits"][output][kind] for race in races if output in race.get("limits", {})]:
            limit_line(axes, max(limits), "limit", vertical=True)
            error_axis(axes)
        axes.set_yticks(range(len(names)), names if axes is canvas.panels[0] else [""] * len(names))
        axes.set(title=output, xlabel="largest absolute error" if kind == "largest" else "relative rms error")
        axes.set_ylim(len(names) - 0.5, -1)
    canvas.drawn.clear()  # the axis names them
    return canvas.picture()


def speed_against_error(canvas: Canvas, axes: Axes, races: Sequence[Race], output: str) -> None:
    for race in races:
        if baseline := ok_row(race, race["baseline"]):
            for row in timed_rows(race).values():
                if error := row.get("errors", {}).get(output, {}).get("rms"):
                    canvas.point(axes, row, error, row.get("speedup", baseline["ms"] / row["ms"]))
    limit_line(axes, 1, "")
    error_axis(axes)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)


def latency(record: Record) -> Picture:
    """For any record. Cases may differ in size a thousandfold, so each has its own panel."""
    shown = of_study(record)[:12]
    columns = min(len(shown), 3)
    canvas = Canvas(record, f"{record['notebook']}: shorter is better", -(-len(shown) // columns), columns, 1.9)
    ceilings = record.get("ceilings", {})
    for axes, race in zip(canvas.panels, shown, strict=False):
        by_case(canvas, axes, [race], [""], lambda row: row["ms"])
        rates = [(row, rate) for row in race["rows"].values() for rate in ("tflops", "gb_per_s") if rate in row]
        if floors := [row["ms"] * row[rate] / ceilings[rate] for row, rate in rates if rate in ceilings]:
            limit_line(axes, max(floors), "ceiling", vertical=True)
        axes.set(title=textwrap.fill(race["label"], 110 // columns), xlabel="latency (ms)", yticks=[])
    for axes in canvas.panels[len(shown) :]:
        axes.set_visible(False)
    return canvas.picture()
