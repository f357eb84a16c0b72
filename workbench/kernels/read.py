"""One read of a tensor and next to nothing else: the floor for a kernel that memory bounds."""

import triton.language as tl
from torch import Tensor

from workbench.kernels.launch import Ptr, kernel

BLOCK = tl.constexpr(8192)


@kernel()
def _read(x: Ptr, out: Ptr) -> None:
    block = tl.program_id(0).to(tl.int64)
    tl.store(out + block, tl.max(tl.load(x + block * BLOCK + tl.arange(0, BLOCK)), 0))


def read(x: Tensor) -> Tensor:
    """The maximum of each whole block of a contiguous tensor. What is left over goes unread, so this stays a floor."""
    blocks = x.numel() // BLOCK.value
    out = x.new_empty(blocks)
    _read[(blocks,)](x, out, num_warps=8)
    return out
