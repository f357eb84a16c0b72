"""How `linear_logp` spends its scratch budget.

The backward pass needs the gradient of the logits, one block at a time, and recomputes each block into at most
DEFAULT bytes. A budget beyond that keeps the forward pass's exponentials for the first columns of the vocabulary.
A budget that holds all of them needs no block at all.
"""

import math
from typing import cast

import torch

from workbench.kernels.logp.problem import Problem

DEFAULT = 384 << 20
FORWARD = 112 << 20  # for one slab of packed rows and their partial sums
ROWS, COLUMNS = 256, 768  # slabs and blocks are multiples of these, which every kernel's tile divides
LINE = 64  # elements; pitches are multiples of this, so that rows start on cache lines
NARROW = 4096  # with fewer columns a block, adding to the hidden gradient costs more than the product


def round_up(n: int, step: int) -> int:
    return (n + step - 1) // step * step


def even_parts(total: int, most: int, step: int) -> int:
    """The smallest multiple of `step` that cuts `total` into as few parts as `most` allows."""
    parts = math.ceil(total / max(most // step * step, step))
    return round_up(math.ceil(total / parts), step)


def kept_elements(p: Problem) -> int | None:
    """The size of the buffer that the forward pass keeps. It has no branch on the rows, which would be a guard."""
    if p.support is not None and p.weight is not None and p.backend != "torch":
        return p.support.numel() + LINE  # the support's logits, in fp32
    # fp16 lacks the range for exponentials that share one reference value a row.
    if p.weight is None or not p.differentiable or p.backend == "torch" or p.x.dtype == torch.float16:
        return None
    budget, block = p.workspace // p.x.dtype.itemsize, DEFAULT // p.x.dtype.itemsize
    logits = p.rows * p.vocab
    # The entropy's gradient is no row factor times the exponentials, so it needs a block even when all are kept.
    # So does a split head.
    need = logits + torch.sym_min(logits, block) if p.entropy or p.group is not None else logits
    fits = torch.sym_min(1, budget // torch.sym_max(need, 1))
    size = fits * p.rows * round_up(p.vocab, LINE) + (1 - fits) * torch.sym_max(budget - block, 0)
    return cast(int, size + LINE)  # never 0 or 1, which torch.compile treats as shapes of their own


def kept_matrix(p: Problem, kept: torch.Tensor) -> torch.Tensor:
    """Views the buffer as [rows, the columns that it holds], which may be none."""
    pitch = max(kept.numel() - LINE, 0) // p.rows
    columns = p.vocab if pitch >= round_up(p.vocab, LINE) else pitch // COLUMNS * COLUMNS
    return kept.as_strided((p.rows, columns), (round_up(columns, LINE), 1))


def forward_slab(p: Problem, row_bytes: int) -> int:
    """Rows a launch of the forward pass."""
    return min(p.rows, even_parts(p.rows, min(p.workspace, FORWARD) // row_bytes, ROWS))


def backward_block(p: Problem, rows: int, columns: int, kept_bytes: int) -> tuple[int, int]:
    """Rows and columns of a block. All rows where possible, so that a slice of the weight gradient is written once."""
    budget = max(min(p.workspace - kept_bytes, DEFAULT), 0) * 31 // 32  # the rest is for vectors, and for rounding
    cells = budget // p.x.dtype.itemsize
    if cells // rows >= min(columns, NARROW):
        return rows, even_parts(columns, cells // rows, COLUMNS)
    # Otherwise that slice is summed over slabs of rows in fp32, which takes up to a quarter of the budget.
    width = even_parts(columns, min(math.isqrt(cells), budget // 16 // p.x.shape[-1]), COLUMNS)
    return min(rows, even_parts(rows, cells * 3 // 4 // width, ROWS)), width
