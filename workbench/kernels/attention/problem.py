"""One call's arguments after their checks."""

from typing import NamedTuple

from torch import Tensor

LONGEST = 1 << 29  # the kernels count positions in 32 bits
WIDEST = 512


class Problem(NamedTuple):
    q: Tensor
    kv: Tensor
    sinks: Tensor | None
    compressed: Tensor | None  # never empty
    indices: Tensor | None
    mask: Tensor | None
    window: int  # `LONGEST` for all rows
    ratio: int
    position: int
    scale: float

    @property
    def history(self) -> int:
        """The rows of kv before the first query's."""
        return self.kv.shape[0] - self.q.shape[0]

    @property
    def compressed_rows(self) -> int:
        return 0 if self.compressed is None else self.compressed.shape[0]

    @property
    def listed(self) -> int:
        return 0 if self.indices is None else self.indices.shape[1]

    def visible(self, token: int) -> int:
        """How many compressed rows this query can see."""
        return min((self.position + token + 1) // self.ratio, self.compressed_rows)

    def most_keys(self) -> tuple[int, int]:
        """The raw keys of the last query, and its places for compressed ones."""
        return min(self.window, self.kv.shape[0]), self.listed or self.visible(self.q.shape[0] - 1)


def strides(x: Tensor | None, count: int = 2) -> tuple[int, ...]:
    return (0,) * count if x is None else x.stride()
