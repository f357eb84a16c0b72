"""Figures and tables as text. What users wrote is escaped here, so that it stays text."""

import html
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from workbench.report.record import Row


def figure(value: float | None) -> str:
    """Three significant digits, or all before the point."""
    if value is None:
        return ""
    if abs(value) >= 99.95 or value == 0:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if abs(value) >= 1e-3 else f"{value:.1e}"


def interval(value: float, low: float, high: float) -> str:
    digits = max(2 if value >= 10 or high - low > 0.03 else 3, 1 - math.floor(math.log10(value)))
    return f"{value:.{digits}f}× [{low:.{digits}f}, {high:.{digits}f}]"


def speedup(row: Row) -> str:
    return interval(row["speedup"], row["speedup_low"], row["speedup_high"]) if "speedup" in row else ""


def markdown(text: object) -> str:
    escaped = re.sub(r"([\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(text).split()))
    return html.escape(escaped, quote=False).replace("@", "@&#8203;")  # or GitHub would notify someone


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


@dataclass(frozen=True)
class Shown:
    """HTML that needs no script or style sheet for a notebook, and plain text for a terminal."""

    html: str
    text: str

    def _repr_html_(self) -> str:
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.html}</div>'

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/html": self._repr_html_(), "text/plain": self.text.partition("\n")[0]}

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: "Shown") -> "Shown":
        return Shown(self.html + other.html, f"{self.text}\n{other.text}".strip("\n"))


def paragraph(text: str, bold: bool = False) -> Shown:
    return Shown(f"<p><b>{html.escape(text)}</b></p>" if bold else f"<p>{html.escape(text)}</p>", text)


def heading(text: str) -> Shown:
    return Shown(f"<h1>{html.escape(text)}</h1>", text)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Shown:
    """A row of one cell is a heading. The last cell of a short row spans the rest. Empty columns are left out."""
    full = [row for row in rows if len(row) == len(header)]
    used = [i for i in range(len(header)) if i < 2 or any(row[i] for row in full)]
    lines = [[row[i] for i in used] if len(row) == len(header) else list(row) for row in (header, *rows)]
    widths = [
        max(len(line[i]) for line in lines if len(line) == len(used) or i < len(line) - 1) for i in range(len(used))
    ]

    def cells(line: list[str], tag: str) -> str:
        span = len(used) - len(line) + 1
        last = f' colspan="{span}" align="left" style="text-align:left"' if span > 1 else ""
        return "".join(f"<{tag}{last * (i == len(line) - 1)}>{html.escape(c)}</{tag}>" for i, c in enumerate(line))

    body = "".join(f"<tr>{cells(line, 'th' if len(line) == 1 else 'td')}</tr>" for line in lines[1:])
    plain = ("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=False)).rstrip() for line in lines)
    return Shown(
        f"<table><thead><tr>{cells(lines[0], 'th')}</tr></thead><tbody>{body}</tbody></table>", "\n".join(plain)
    )
