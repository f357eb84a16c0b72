"""The matrix job that screening gives a GPU back end: tiles of FP8 logits, each reduced or stored as its gradient.

A logit is `cap(sum * GAIN * the tile's gain + OFFSET + ALONG * term + bias)`, with the fields of its row's record.
- `partials` gets, for each row and tile: the two highest logits, with their columns in their last 8 bits, and the total
  and moment of all against the first. The target stays out, and goes to the record's PICKED.
  `out` then gets the logits of as many tiles as it holds, as saved.py reads them.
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

PARTS, GOLDEN, LARGEST = map(tl.constexpr, (rules.PARTS, rules.GOLDEN, rules.LARGEST))
LINE = 128  # bytes
RECORD = tl.constexpr(16)  # floats a row: `Row` in csrc/screened_tiles.cu
GAIN, OFFSET, ALONG, SCALE, ORIGIN, CONSTANT, SLOPE, TARGET, PICKED = map(tl.constexpr, range(9))
# Beyond the job's: the standard error of a usual logit and of the worst; the factor that the stored gradient lacks,
# and that gradient's sum; the count of heavy tokens.
USUAL, WORST, FACTOR, TAIL, HEAVY = map(tl.constexpr, range(9, 14))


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
    out: Tensor  # [padded rows, tiles * width]
    first_tile: int = 0
    partials: Tensor | None = None  # [padded rows, all tiles, 4]

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, ROWS)

    @property
    def bias(self) -> bool:
        return len(self.head.terms) > 1


class Backend(Protocol):
    WIDTH: int  # tokens a tile

    def run(self, job: Job) -> None: ...

    def multiply(self, p: Product) -> None: ...


def backend_named(name: str) -> Backend:
    return backends.module("logp.screened.hopper" if name == "hopper" else "logp.screened.portable")  # type: ignore[return-value]


def tiles_a_part(vocab: int, width: int) -> int:
    return -(-vocab // (rules.PARTS * width))


def native(x: Tensor) -> bool:
    """Whether its device converts to e4m3."""
    return card(x.device)[0] == "e4m3"


def warps_for(channels: int) -> int:
    """They share a row, 16 channels a thread, so that a sum over rows never leaves the thread."""
    return min(max(channels // 512, 1), 16)


def empty_codes(like: Tensor, rows: int, columns: int) -> Tensor:
    """Bytes, with whole cache lines for each row."""
    return like.new_empty((rows, round_up(columns, LINE)), dtype=torch.uint8)[:, :columns]


@triton.jit
def token_at(tile: Val, column: Val, part_tiles: Val) -> Val:
    """A part's tiles follow one another, and take its tokens in turn. So frequent tokens and runs of similar ones lie
    apart, and a tile's best two cover nearly all that matter."""
    return (column * part_tiles + tile % part_tiles) * PARTS + tile // part_tiles


@triton.jit
def place_of(token: Val, part_tiles: Val) -> tuple[Val, Val]:
    """Its tile and column."""
    return token % PARTS * part_tiles + token // PARTS % part_tiles, token // PARTS // part_tiles


@triton.jit
def saturated(x: Val, NATIVE: tl.constexpr) -> Val:
    """The nearest e4m3's byte. The hardware's conversion saturates by itself."""
    return encode_e4m3(x if NATIVE else tl.minimum(tl.maximum(x, -LARGEST), LARGEST), NATIVE)


@triton.jit
def gain_of(tile: Val) -> Val:
    """What a tile of the head is divided by: between 1 and 2, and far from that of any tile near by."""
    turns = (tile % 4181) * GOLDEN
    return tl.exp2(turns - tl.floor(turns))


@triton.jit
def token_slot(column: Val) -> Val:
    """Where a token lies in its operand, so that WGMMA gives a lane 16 adjacent ones."""
    return column & ~62 | (column & 14) << 2 | (column & 48) >> 3
