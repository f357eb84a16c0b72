"""One checked call of `sample` or `linear_sample`, and its result."""

from typing import Any, NamedTuple

from torch import Tensor

# A goal for top-p is smaller by the rounding of top_p to fp32, so that 3 of 10 equal tokens reach 0.3.
TOP_P_SLACK = 1 - 2**-23
SLAB_ROWS = 2048  # at most, since each has scratch memory


class Sample(NamedTuple):
    """A row that cannot be sampled has token -1, NaN log-probabilities and nothing kept."""

    token: Tensor  # [...], int64
    logp: Tensor  # fp32, under the distribution that was sampled
    full_logp: Tensor  # fp32, under softmax(logits / temperature)
    kept: Tensor  # int64: how many tokens the filters left
    support: Tensor | None  # [..., K], int64: the lowest K of their ids, ascending, and then -1


class Settings(NamedTuple):
    """Each is a number, or a contiguous tensor: of no dimensions, or with one value a row. Real ones are fp32."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    seed: Any
    offset: Any


class Problem(NamedTuple):
    x: Tensor  # logits [..., V], or hidden [..., H] where there is a weight
    weight: Tensor | None
    bias: Tensor | None
    softcap: float | None
    settings: Settings
    support: int  # K, or 0
    backend: str | None  # None picks among the GPU back ends

    @property
    def vocab(self) -> int:
        return self.x.shape[-1] if self.weight is None else self.weight.shape[0]

    @property
    def rows(self) -> int:
        return self.x.numel() // self.x.shape[-1]


class Slab(NamedTuple):
    """Rows `first` onwards of a problem, as logits whose tiles are summed up."""

    first: int
    logits: Tensor
    summaries: Tensor  # [rows, tiles, 4]: the top, the total, the count of finite logits, and padding
    width: int  # of a tile


def by_row(setting: Any) -> bool:
    return isinstance(setting, Tensor) and setting.ndim > 0
