"""One checked call of `sample` or `linear_sample`, and its result."""

from typing import Any, NamedTuple

from torch import Tensor

# A goal for top-p is smaller by the rounding of top_p to fp32, so that 3 of 10 equal tokens reach 0.3.
TOP_P_SLACK = 1 - 2**-23
SLAB_ROWS = 2048  # at most, where each has scratch memory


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


def always_greedy(s: Settings) -> bool:
    t, k, p = [None if isinstance(value, Tensor) else value for value in s[:3]]
    return t == 0 or k == 1 or p == 0


def kinds_of_row(s: Settings, vocab: int) -> tuple[bool, ...]:
    """Whether a row can be greedy, have top-k, top-p or min-p, or be unfiltered. The code for the rest is left out."""
    t, k, p, least = [value if type(value) in (int, float) else None for value in s[:4]]
    if always_greedy(s):
        return True, False, False, False, True
    on = None if k is None else 0 < k < vocab, None if p is None else p < 1, None if least is None else least > 0
    return None in (t, k, p), on[0] is not False, on[1] is not False, on[2] is not False, not any(on)
