"""A record's rows as CSV."""

import json
from typing import Any

import pandas as pd

from workbench.report.record import Record


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value


def _flat(entry: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    parts = [_flat(v, f"{prefix}{k}.") if isinstance(v, dict) else {prefix + k: _cell(v)} for k, v in entry.items()]
    return {name: value for part in parts for name, value in part.items()}


def csv(record: Record) -> str:
    """Nested fields become columns such as `case.tokens`. The order is fixed, however the file was saved."""
    rows = pd.DataFrame([_flat(row) for row in record["rows"]], dtype=object)  # or a gap would turn 4096 into 4096.0
    first = ["study", "case", "contender", "status", "ms", "mib"]
    place = {
        column: first.index(head) if (head := str(column).split(".")[0]) in first else len(first) for column in rows
    }
    return str(rows[sorted(rows, key=lambda column: (place[column], column))].to_csv(index=False, lineterminator="\n"))
