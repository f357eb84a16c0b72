"""What an op gives the sweep, and how its cases are drawn."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.measure.study import Case, Contender, Inputs, Judge
from workbench.studies import peers

DTYPES = "bfloat16", "bfloat16", "float16", "float32"
PRODUCTS = 4096  # multiplications in 16 bits that cost as much as one element


class Limits(NamedTuple):
    rows: int
    elements: int  # of the largest matrix that the oracle builds


ON_GPU, ON_CPU = Limits(131_072, 1 << 28), Limits(48, 1 << 18)


class Draw(random.Random):
    def size(self, low: int, high: int) -> int:
        """Uniform in its logarithm. Two in three are multiples of 64, as a model's are."""
        size = round(math.exp(self.uniform(math.log(low), math.log(high))))
        return size if self.random() < 1 / 3 else max(round(size / 64), 1) * 64

    def options(self, **choices: Sequence[Any]) -> Case:
        """Each is set in one case of four."""
        return {name: self.choice(values) for name, values in choices.items() if self.random() < 1 / 4}


class Op(NamedTuple):
    draw: Callable[[Draw, int], Case]  # a case with so many rows
    cost: Callable[[Case], float]  # in elements
    usual: Case
    inputs: Inputs
    ours: Callable[..., Any]  # takes the case, the back end and the inputs
    peers: Callable[[Case, bool], Mapping[str, Contender]]  # on a GPU or not. The first is the baseline
    reference: Callable[..., Any] | None = None  # takes the case and the inputs
    judge: Callable[[Case, tuple[Any, ...]], Judge] | None = None
    writes: Callable[[Case], Sequence[int]] = lambda case: ()  # as a study's


def drawn(name: str, op: Op, count: int, seed: int, limits: Limits) -> list[Case]:
    """Their rows rise evenly in the logarithm, from 1 to the limit."""
    draw, cases = Draw(f"{name} {seed}"), list[Case]()
    for index in range(count):
        share = (index + draw.uniform(-0.5, 0.5) * (0 < index < count - 1)) / max(count - 1, 1)
        while op.cost(case := op.draw(draw, round(limits.rows**share))) > limits.elements:
            pass
        cases.append(case)
    return cases


def products(case: Case, *sizes: int) -> float:
    return math.prod(sizes) / PRODUCTS * (16 if case.get("dtype") == "float32" else 1)


def gaussian(case: Case, device: torch.device, *shape: int, deviation: float = 1) -> Tensor:
    return torch.empty(shape, device=device, dtype=getattr(torch, case["dtype"])).normal_(0, deviation)


def laid_out(case: Case, x: Tensor) -> Tensor:
    """As a slice of longer rows, or transposed, if the case says so."""
    if case.get("layout") == "transposed":
        return x.transpose(0, 1).contiguous().transpose(0, 1)
    if case.get("layout") == "sliced":
        return x.new_empty((*x.shape[:-1], x.shape[-1] + 48))[..., : x.shape[-1]].copy_(x)
    return x


def in_pytorch(plain: Contender, on_gpu: bool) -> dict[str, Contender]:
    return {"eager": plain} | peers.compiled(plain, on_gpu)
