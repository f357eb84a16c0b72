"""The one matrix job that `linear_logp` gives a GPU back end: form logits a tile at a time, and reduce or store them.

With z the capped logits of a tile, -inf at each row's target, and x = (z - origin) * scale:
- `partials` gets the (top, total, moment) of each row and tile, and `picked` each target's logit;
- `out` gets 2^x (constant + slope x), times the soft cap's slope. Beside `partials`, the bracket is 1.
- `logits`, for the sampler, gets z itself, -inf past the last column. No row has a target then, and `partials` is
  [rows, tiles, 4], with the count of finite logits in the moment's place.
Rows past the count are skipped; in a tile that also holds scored rows, they store zeros. A job with no rows or
no columns only compiles its kernel.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from workbench.kernels import backends
from workbench.kernels.logp.rows import Packing
from workbench.kernels.logp.workspace import COLUMNS


class Job(NamedTuple):
    hidden: Tensor  # [rows, H], packed
    weight: Tensor  # [V, H]
    bias: Tensor | None  # from `padded_bias`
    softcap: float | None
    packing: Packing
    first: int  # the packed position of hidden[0]; the vectors below are indexed by packed position
    start: int  # the first token
    columns: int
    partials: Tensor | None = None  # [2, or 3 with the moment; tiles; rows, padded]
    picked: Tensor | None = None
    out: Tensor | None = None  # [rows, as many of the first columns as are wanted]
    origin: Tensor | None = None
    constant: Tensor | None = None
    slope: Tensor | None = None
    logits: Tensor | None = None  # [rows, whole tiles], contiguous fp32

    @property
    def entropy(self) -> bool:
        return self.slope is not None if self.partials is None else len(self.partials) == 3 and self.logits is None

    @property
    def pitch(self) -> int:
        return 0 if self.partials is None or self.logits is not None else self.partials.shape[2]


class Backend(Protocol):
    def tile_columns(self, weight: Tensor) -> int: ...

    def run(self, job: Job) -> None: ...


def lost_share(weight: Tensor) -> float:
    """A logit's sum is multiplied by 1 plus this. How the matrix units of other cards round has not been measured.

    WGMMA truncates where IEEE rounds: each step of 16 pulls a partial sum a fraction of an ulp towards 0. Over
    Gaussian operands that comes to 1.6e-8 of the final sum a step. Giving it back removes most of the error.
    """
    return weight.shape[1] / 16 * 1.6e-8 if weight.itemsize == 2 and backends.is_hopper(weight.device) else 0.0


def head_arguments(weight: Tensor) -> tuple[object, ...]:
    """For a Triton product. Triton itself knows only whether 16 divides a row, and loads the rest a value at a time."""
    token_stride, channel_stride = weight.stride()
    whole = math.gcd(token_stride, weight.shape[1], 8)
    return weight, token_stride, channel_stride, weight.shape[1], whole, lost_share(weight)


def padded_bias(bias: Tensor | None) -> Tensor | None:
    """In fp32, and a tile longer, so that a kernel reads it without a mask. What it reads there is dropped."""
    if bias is None:
        return None
    longer = bias.new_empty(bias.shape[0] + COLUMNS, dtype=torch.float32)
    longer[:-COLUMNS].copy_(bias)
    return longer
