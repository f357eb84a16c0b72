"""Output that changes in place. In a notebook it is one display, so no widget or bar stays behind in the file."""

import sys
import time
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class Display:
    """Outside a notebook it shows nothing."""

    def __init__(self) -> None:
        self.handle: Any = None

    def show(self, bundle: dict[str, Any]) -> None:
        if self.handle is not None:
            self.handle.update(bundle, raw=True)
        elif in_notebook():
            from IPython.display import display

            self.handle = display(bundle, raw=True, display_id=True)


def progress(items: Iterator[T], total: int, title: str) -> Generator[T, None, None]:
    if not in_notebook():
        yield from tqdm(items, title, total, leave=False, unit="case")
        return
    display, start, done = Display(), time.monotonic(), 0
    try:
        display.show({"text/plain": tqdm.format_meter(0, total, 0, 90, title, unit="case")})
        for done, item in enumerate(items, 1):
            yield item
            display.show(
                {"text/plain": tqdm.format_meter(done, total, time.monotonic() - start, 90, title, unit="case")}
            )
    finally:
        display.show({"text/plain": f"{title}: {done} of {total} cases in {time.monotonic() - start:.0f} s"})
