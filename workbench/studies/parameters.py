"""Reads a notebook's parameters as people type them and as papermill passes them on."""

import ast
import difflib
import inspect
import itertools
import math
import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

from workbench.measure.study import Contender

Reader = Callable[[Any], Any]
LARGEST, MOST = 1 << 24, 64  # a size, and the values in a list
THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def _number(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    return number


def whole(low: int, high: int) -> Reader:
    def read(value: Any) -> int:
        if not ((number := _number(value)).is_integer() and low <= number <= high):
            raise ValueError(f"a whole number from {low} to {high:,}")
        return int(number)

    return read


def seconds(value: Any) -> float:
    if not 0 < (number := _number(value)) <= 3600:
        raise ValueError("a number of seconds above 0 and up to 3,600")
    return number


def share(value: Any) -> float:
    if not 0 < (number := _number(value)) <= 1:
        raise ValueError("a number above 0 and up to 1")
    return number


def _items(value: Any) -> list[Any]:
    items = re.findall(r"[^\s,;\[\]()'\"]+", value) if isinstance(value, str) else value
    items = list(items) if isinstance(items, list | tuple | range) else [items]
    if not 1 <= len(items) <= MOST:
        raise ValueError(f"1 to {MOST} values")
    return items


def sizes(value: Any) -> list[int]:
    """One size or several: 4096, 4e3, "4,096", "128,2048", "[128, 256]"."""
    if isinstance(value, str) and THOUSANDS.fullmatch(text := value.strip()):
        if ",0" not in text:
            raise ValueError(f"written {text.replace(',', '')} if it is one number, or [{text}] if it is a list")
        value = text.replace(",", "")
    items = _items(value)
    if any(isinstance(item, str) and re.match(r"0\d", item) for item in items):
        raise ValueError("a list of numbers without thousands separators")
    return list(dict.fromkeys(map(whole(1, LARGEST), items)))


def choice(options: Mapping[str, Any]) -> Reader:
    def read(value: Any) -> Any:
        if (word := str(value).strip().lower().removeprefix("torch.")) not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return options[word]

    return read


flag = choice(dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False))
dtype = choice({name: name for name in DTYPES.values()} | DTYPES)


def line(value: Any) -> str:
    """A name or a path."""
    if (
        isinstance(value, bool)
        or not isinstance(value, str | int | os.PathLike)
        or not str(value).strip().isprintable()
    ):
        raise ValueError("a name or a path")
    return str(value).strip()


def names(value: Any) -> list[str]:
    """Functions, as `module:function` or `folder/module.py:function`."""
    items = [re.sub(r"^\./|\.py(?=:)", "", str(item)).replace("/", ".") for item in _items(value)]
    if not all(re.fullmatch(r"\w+([.:]\w+)+", item) for item in items):
        raise ValueError("module:function, with the module importable from the current folder")
    return items


def functions(found: list[str] | None) -> dict[str, Contender]:
    contenders = {}
    for name in found or []:
        try:
            contenders[name] = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"parameter extra names {name}, which cannot be imported: {error}") from None
        if not callable(contenders[name]):
            raise ValueError(f"parameter extra names {name}, which is no function")
    return contenders


def arity(function: Contender) -> int:
    """How many arguments it must be given, which tells which of a notebook's ops it is."""
    arguments = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return sum(a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD for a in arguments)


SHARED: dict[str, Reader] = {
    "extra": names,
    "seed": whole(0, 2**31),
    "seconds": seconds,
    "load": choice({"sustained": "sustained", "burst": "burst"}),
    "timeout": seconds,
    "isolate": flag,
}


def refuse_unknown(given: list[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name.lower(), known, 1))
            raise ValueError(f"There is no parameter {name}.{hint} The parameters are: {', '.join(known)}.")


def _assigned(cell: str) -> list[str]:
    return [
        node.id for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]


def read(namespace: Mapping[str, Any], readers: Mapping[str, Reader]) -> dict[str, Any]:
    """Takes the values from a notebook's globals. None, or an empty string, leaves a parameter unset."""
    readers = {**readers, **SHARED}
    # papermill only warns of a misspelt name, and assigns it in a cell of its own, which IPython remembers.
    cells = itertools.pairwise(["", *namespace.get("In", [])])
    for declared, injected in [pair for pair in cells if pair[1].startswith("# Parameters\n")][-1:]:
        refuse_unknown(_assigned(injected), list(dict.fromkeys([*readers, *_assigned(declared)])))
    values = {}
    for name, reader in readers.items():
        value = namespace.get(name)
        unset = value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))
        try:
            values[name] = None if unset else reader(value)
        except ValueError as error:
            raise ValueError(f"parameter {name} must be {error}, got {value!r:.200}") from None
    return values
