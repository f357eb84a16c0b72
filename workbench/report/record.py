"""The record of a run: its format, and how it is read back from a notebook or a JSON file."""

import json
import math
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import pandas as pd

FORMAT = 1
MIME = "application/vnd.workbench.run+json"
MAX_BYTES = 256 << 20
FIELDS = {"notebook": str, "complete": bool, "parameters": dict, "device": dict, "rows": list}
ROW_FIELDS = {"case": dict, "contender": str, "status": str}

Record = dict[str, Any]
Row = dict[str, Any]


class RunError(ValueError):
    """A run that cannot be read or used. The message names the file and the cause."""


def strict(value: Any, digits: int = 5) -> Any:
    """Strict JSON has no NaN or infinity, so they become null. Floats keep more digits than any timer has."""
    if isinstance(value, dict):
        return {key: strict(each, 17 if key in ("case", "parameters") else digits) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [strict(each, digits) for each in value]
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if math.isfinite(value) else None
    return value


def race_key(entry: Row) -> Hashable:
    """What a row shares with its race. Saving a notebook sorts the keys, and may turn 1.0 into 1."""
    return entry.get("study", ""), frozenset(
        (k, repr(v) if isinstance(v, list | dict) else v) for k, v in entry["case"].items()
    )


def races(record: Record) -> dict[Hashable, dict[str, Any]]:
    """Each race's conditions, with its rows by contender under "rows"."""
    found = {race_key(race): {**race, "rows": {}} for race in record.get("races", [])}
    for row in record["rows"]:
        race = found.setdefault(race_key(row), {"study": row.get("study", ""), "case": row["case"], "rows": {}})
        race.setdefault("label", label(row["case"]))
        race["rows"][row["contender"]] = row
    return found


def label(case: dict[str, Any]) -> str:
    def part(key: str, value: Any) -> str:
        return value if isinstance(value, str) else f"{key} {value:,}" if type(value) is int else f"{key} {value}"

    return ", ".join(part(*item) for item in case.items())


def frame(record: Record) -> pd.DataFrame:
    """The rows, with a further column for each key of their cases."""
    rows = pd.DataFrame(record["rows"], columns=None if record["rows"] else [*ROW_FIELDS, "ms", "mib"])
    cases = pd.DataFrame([row["case"] for row in record["rows"]])
    return rows.join(cases.drop(columns=rows.columns, errors="ignore")).astype({"ms": float, "mib": float})


def _has(value: Any, fields: dict[str, Any]) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(name), kind) for name, kind in fields.items())


def _checked(record: Any, path: Path) -> Record:
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int | float):
        raise RunError(f"{path} is neither an executed notebook nor a saved record")
    if version > FORMAT:
        raise RunError(
            f"{path} has the newer format {version}, and this release reads {FORMAT}: upgrade kernel-workbench"
        )
    if not (_has(record, FIELDS) and all(_has(row, ROW_FIELDS) for row in record["rows"])):
        raise RunError(
            f"{path} has a damaged record: it needs {', '.join(FIELDS)}, and {', '.join(ROW_FIELDS)} in each row"
        )
    if any(
        row["status"] == "ok" and not (isinstance(row.get("ms"), int | float) and 0 < row["ms"] < math.inf)
        for row in record["rows"]
    ):
        raise RunError(f"{path} has a damaged record: a row is ok but has no time")
    return dict(record)


def _merged(records: list[Record]) -> Record:
    """A user's notebook may hold several races. Those that share a name are told apart by their order."""
    merged: Record = records[0] | {"rows": [], "races": [], "complete": all(r["complete"] for r in records)}
    seen: Counter[str] = Counter()
    for record in records:
        seen.update({row.get("study", "") for row in record["rows"]})
        for field in "rows", "races":
            for entry in record.get(field, []):
                times = seen[entry.get("study", "")]
                merged[field].append(entry | {"study": f"{entry.get('study', '')} {times}"} if times > 1 else entry)
    return merged


def _from_notebook(notebook: dict[str, Any], path: Path) -> Record:
    cells = [cell for cell in notebook["cells"] if cell.get("cell_type") == "code"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    found = [output["data"][MIME] for output in outputs if MIME in output.get("data", {})]
    if not found:
        cause = "its outputs hold no record" if outputs else "it has no outputs: it was stripped or never run"
        raise RunError(f"{path} holds no run, since {cause}")
    records = [_checked(record, path) for i, record in enumerate(found) if record not in found[:i]]
    record = records[0] if len(records) == 1 else _merged(records)
    stopped = any(output.get("output_type") == "error" for output in outputs) or any(
        cell.get("metadata", {}).get("papermill", {}).get("status", "completed") != "completed"
        and not cell.get("metadata", {}).get("papermill", {}).get("exception")
        for cell in cells
    )
    return record | {"complete": record["complete"] and not stopped}


def _number(text: str) -> float:
    """JupyterLab saves 1.0 as 1, and both must read the same."""
    return int(number) if (number := float(text)).is_integer() else number


def read(path: str | Path) -> Record:
    """By its content, not its name."""
    path = Path(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RunError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a run")
        content = json.loads(path.read_bytes(), parse_float=_number)
    except OSError as error:
        raise RunError(f"{path} cannot be read: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        causes = "it is truncated, has merge conflicts, or is no .ipynb or .json file"
        raise RunError(f"{path} is not valid JSON ({error}): {causes}") from None
    if isinstance(content, dict) and isinstance(content.get("cells"), list):
        try:
            return _from_notebook(content, path)
        except (AttributeError, TypeError):
            raise RunError(f"{path} is a damaged notebook") from None
    return _checked(content, path)


def write(record: Record, path: Path) -> None:
    if path.suffix == ".ipynb":
        raise ValueError(f"path must not be a notebook, which this would overwrite: got {path}, expected a .json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1, allow_nan=False), encoding="utf-8")
