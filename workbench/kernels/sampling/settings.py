"""How a Triton kernel gets a setting that is a number or a tensor."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Int, Ptr, Val


def setting_arguments(value: Any) -> tuple[Tensor | None, int, Any]:
    """Its tensor, that tensor's stride by row, and its number."""
    if isinstance(value, Tensor):
        return value, int(value.ndim > 0), 0.0 if value.is_floating_point() else 0
    return None, 0, value


@triton.jit
def setting(values: Ptr | None, stride: Int, number: Val, row: Val) -> Val:
    if values is not None:
        value = tl.load(values + row * stride)
    else:
        value = tl.zeros_like(row) + number
    return value
