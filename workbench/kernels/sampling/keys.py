"""A row's tokens as keys and masses, in Triton.

A token's key orders it by logit, and then by lowest id, and every filter keeps the keys from some cut upwards. Masses
are integers, so neither a layout nor the route to the cut can change it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from workbench.kernels.launch import Int, Ptr, Val
from workbench.kernels.logp.softmax import LARGEST, exponential, log_probability
from workbench.kernels.sampling import problem

ID_BITS = tl.constexpr(32)
LAST_ID = tl.constexpr((1 << 24) - 1)  # below the logit, a key has this less its id
UNIT = tl.constexpr(2.0**38)  # the top token's mass
TOP_P_SLACK = tl.constexpr(problem.TOP_P_SLACK)


class Row(NamedTuple):
    logits: Ptr
    step: Int
    vocab: Int
    top: Val
    scale: Val


class Filters(NamedTuple):
    """One that is off for all rows is a constant, so that its code is left out."""

    top_k: Val  # 0 if it is off
    top_p: Val
    min_p: Val


@triton.jit
def key_of(z: Val, token: Val) -> Val:
    bits = tl.where(z == 0, 0.0, z).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << ID_BITS | tl.cast(-token + LAST_ID, tl.uint32).to(
        tl.int64
    )


@triton.jit
def logit_of(key: Val) -> Val:
    bits = (key >> ID_BITS).to(tl.int32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def token_of(key: Val) -> Val:
    return (~key & LAST_ID).to(tl.int32)


@triton.jit
def with_its_ties(key: Val) -> Val:
    """The lowest key with this one's logit."""
    return key >> ID_BITS << ID_BITS


@triton.jit
def mass_of(z: Val, row: Row) -> Val:
    return (exponential(z, row.top, row.scale)[0] * UNIT).to(tl.int64)


@triton.jit
def lowest_key(row: Row, share: Val) -> Val:
    """Of the finite logits that have at least this share of the top token's mass."""
    below = tl.log2(share) / row.scale
    z = tl.maximum(row.top + below, -LARGEST)
    return key_of(z, LAST_ID) + ((z - row.top < below).to(tl.int64) << ID_BITS)


@triton.jit
def goal_of(top_p: Val, mass: Val) -> Val:
    return tl.maximum(tl.ceil(top_p.to(tl.float64) * TOP_P_SLACK * mass.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def logp_of(key: Val, row: Row, mass: Val) -> Val:
    z = logit_of(key)
    return log_probability(z, row.top, tl.maximum(mass - mass_of(z, row), 0).to(tl.float32) / UNIT, row.scale)[0]


@triton.jit
def load_tiles(row: Row, tile: Val, mask: Val, WIDTH: tl.constexpr) -> tuple[Val, Val]:
    """Returns the logits and keys of these tiles."""
    token = tile[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = mask[:, None] & (token < row.vocab)
    z = tl.load(row.logits + token.to(tl.int64) * row.step, inside, float("-inf")).to(tl.float32)
    return z, key_of(z, token & LAST_ID)
