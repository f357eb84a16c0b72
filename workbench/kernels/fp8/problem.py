"""The formats, and one product's arguments after their checks."""

from typing import NamedTuple

import torch
from torch import Tensor

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
SCALE_TYPES = torch.float32, torch.bfloat16, E8M0
GROUP = 128  # values of K that share a scale, and rows too in a block
LARGEST = 448.0  # in e4m3
SMALLEST_SCALE = 2.0**-126  # the least normal fp32


class Product(NamedTuple):
    a: Tensor
    a_scales: Tensor
    b: Tensor
    b_scales: Tensor
    out: Tensor
    accumulate: bool

    @property
    def blockwise(self) -> bool:
        return self.b_scales.shape[0] != self.b.shape[0]


def groups_in(size: int) -> int:
    return (size + GROUP - 1) // GROUP


def empty_operand(like: Tensor) -> Tensor:
    """As TMA reads it: each row starts at a multiple of 16 bytes, and may be written up to the next."""
    rows, depth = like.shape
    whole = like.new_empty((rows, (depth + 15) // 16 * 16), dtype=E4M3)
    return whole[:, :depth] if depth % 16 else whole


def empty_scales(beside: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """[rows, groups] as TMA reads them: a group's scales are adjacent, and start at a multiple of 16 bytes."""
    per_16_bytes = 16 // dtype.itemsize
    pitch = (shape[0] + per_16_bytes - 1) // per_16_bytes * per_16_bytes
    return beside.new_empty_strided(shape, (1, pitch), dtype=dtype)


def as_bytes(x: Tensor) -> Tensor:
    """Many of PyTorch's operators, and Triton on many cards, know no 8-bit floats."""
    return x.view(torch.uint8) if x.dtype.itemsize == 1 else x
