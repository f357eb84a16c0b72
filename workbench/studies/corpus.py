"""The text that a model reads: the start of the user's file, or of the Python language reference."""

import json
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple, TextIO

CHARACTERS = 100_000  # far more than the few thousand tokens that are used
LONGEST_LINE = 64 << 20
FIELDS = "text", "content", "messages", "prompt", "completion"
TOPICS = "objects", "execmodel", "types"  # those that are mostly prose


class Text(NamedTuple):
    name: str
    content: str


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for part in value if isinstance(value, list) else [value.get(field) for field in FIELDS]:
            yield from _strings(part)


def _json_lines(file: TextIO, name: str) -> str:
    documents, size = list[str](), 0
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
        if len(line) == LONGEST_LINE:
            raise ValueError(f"line {number} of {name} is over {LONGEST_LINE:,} characters, the limit")
        if not line.strip():
            continue
        try:
            strings = list(_strings(json.loads(line)))
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"line {number} of {name} is not JSON ({error}): each line must be one document") from None
        if not strings:
            raise ValueError(f"line {number} of {name} has no text in any of the fields {', '.join(FIELDS)}")
        documents.append("\n".join(strings))
        if (size := size + len(documents[-1])) >= CHARACTERS:
            break
    return "\n\n".join(documents)


def read(path: str | None) -> Text:
    if path is None:
        return Text(
            "the Python language reference, © Python Software Foundation", "\n".join(map(topics.__getitem__, TOPICS))
        )
    name = Path(path).name
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            lines = name.lower().endswith((".jsonl", ".ndjson", ".json"))
            content = _json_lines(file, name) if lines else file.read(CHARACTERS)
    except UnicodeDecodeError:
        raise ValueError(f"parameter text names {name}, which is not UTF-8 text: save it as that") from None
    except OSError as error:
        raise ValueError(f"parameter text names {name}, which cannot be read: {error.strerror}") from None
    if not content.strip():
        raise ValueError(f"parameter text names {name}, which holds no text")
    return Text(name, content[:CHARACTERS])
