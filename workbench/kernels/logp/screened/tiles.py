"""The matrix job that screening gives a GPU back end: tiles of FP8 logits, each reduced or stored as its gradient.

A logit is `cap(sum * GAIN * the tile's gain + OFFSET + ALONG * term + bias)`, with the fields of its row's record.
- `partials` gets, for each row and tile: the two highest logits, with their columns in their last 8 bits, and the total
  and moment of all against the first. The target stays out, and goes to the record's PICKED.
  `out` and `tops` then get the logits of as many tiles as they hold, as saved.py reads them.
- Otherwise, with x = (z - ORIGIN) * SCALE, `out` gets 2^x (CONSTANT + SLOPE x) times the cap's slope and the gain.
Every buffer is padded to whole tiles and blocks of ROWS, and what lies in the padding may be anything.
"""

from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels import backends
from workbench.kernels.fp8.formats import encode_e4m3
from workbench.kernels.fp8.portable import card
from workbench.kernels.launch import Val
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened.product import Product
from workbench.kernels.logp.workspace import ROWS, round_up

LARGEST = tl.constexpr(rules.LARGEST)
RECORD = tl.constexpr(rules.RECORD)  # `Row` in csrc/screened_tiles.cu
GAIN, OFFSET, ALONG, SCALE, ORIGIN, CONSTANT, SLOPE, TARGET, PICKED = map(tl.constexpr, range(9))
# Beyond the job's: the standard error of a usual logit and of the worst; the sum of the stored gradient; and the
# row's packed position in the forward pass, as an integer.
USUAL, WORST, TAIL, SOURCE = map(tl.constexpr, range(9, 13))


class Head(NamedTuple):
    """Some tiles of the head, by slot."""

    codes: Tensor  # [tiles * width, H], e4m3
    terms: Tensor  # [1, or 2 with a bias; tiles * width]
    tiles: Tensor  # [tiles, 2]: the gain, and the count of tokens


class Job(NamedTuple):
    hidden: Tensor  # [parts * padded rows, H], e4m3
    head: Head
    records: Tensor  # [padded rows, RECORD]. TARGET holds the integer `tile * 256 + column`
    scored: Tensor  # [1]: the count of rows, of which this job's start at `first`
    first: int
    rows: int
    tiles: int
    part_tiles: int  # that meet one copy of the hidden states
    softcap: float | None
    entropy: bool
    out: Tensor  # [padded rows, tiles * width], or `Kept.codes`
    first_tile: int = 0
    partials: Tensor | None = None  # [padded rows, all tiles, 4]
    tops: Tensor | None = None

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, ROWS)

    @property
    def reduced_tiles(self) -> tuple[int, int]:
        """Those of `partials`, and of `tops`."""
        return (0, 0) if self.partials is None or self.tops is None else (self.partials.shape[1], self.tops.shape[1])

    @property
    def pitch(self) -> int:
        """Of the gradient."""
        return self.out.stride(0) if self.partials is None else 0

    @property
    def bias(self) -> bool:
        return len(self.head.terms) > 1


class Backend(Protocol):
    WIDTH: int  # tokens a tile

    def run(self, job: Job) -> None: ...

    def multiply(self, p: Product) -> None: ...


def backend_named(name: str) -> Backend:
    return backends.module("logp.screened.hopper" if name == "hopper" else "logp.screened.portable")  # type: ignore[return-value]


def pieces(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def native(x: Tensor) -> bool:
    """Whether its device converts to e4m3."""
    return card(x.device)[0] == "e4m3"


def empty_codes(like: Tensor, rows: int, columns: int) -> Tensor:
    """Bytes, with whole cache lines for each row."""
    return like.new_empty((rows, round_up(columns, rules.CODE_LINE)), dtype=torch.uint8)[:, :columns]


@triton.jit
def saturated(x: Val, NATIVE: tl.constexpr) -> Val:
    """The nearest e4m3's byte. The hardware's conversion saturates by itself."""
    return encode_e4m3(x if NATIVE else tl.minimum(tl.maximum(x, -LARGEST), LARGEST), NATIVE)
