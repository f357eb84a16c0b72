"""The family's argument checks: shapes, types and settings at once; values through a copy on the host."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.kernels import backends, expect
from workbench.kernels.logp import spans
from workbench.kernels.logp import workspace as budget
from workbench.kernels.logp.problem import UNSORTED, Problem
from workbench.kernels.logp.screened import rules

PRECISIONS = "exact", "screened"


def _support(support: Tensor, target: Tensor) -> Tensor:
    expect.tensor("support", support, expect.INTEGERS, target)
    if support.ndim == 0 or support.shape[:-1] != target.shape or support.shape[-1] == 0:
        expected = f"({''.join(f'{size}, ' for size in target.shape)}K) with K > 0, to match target"
        raise ValueError(f"support must have shape {expected}, got {tuple(support.shape)}")
    return (support.sort(-1).values if support.shape[-1] > UNSORTED else support).contiguous()


def _fits_screening(weight: Tensor | None, backend: str | None) -> bool:
    """PyTorch screens a small head too, since it is there to show the error."""
    if weight is None:
        return False
    (vocab, depth), least = weight.shape, (0, 0) if backend == "torch" else rules.SMALLEST_HEAD
    return least[0] <= vocab <= rules.LARGEST_HEAD[0] and least[1] <= depth <= rules.LARGEST_HEAD[1]


def checked(
    x: Tensor,
    head: tuple[Tensor, Tensor | None] | None,
    target: Tensor,
    temperature: float | Tensor,
    softcap: float | None,
    ignore_index: int,
    entropy: bool,
    support: Tensor | None,
    workspace: int | None,
    backend: str | None,
    group: Any = None,
    vocab_start: int | None = None,
    precision: str = "exact",
) -> Problem:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, got {precision!r}")
    if group is None and vocab_start is not None:
        raise ValueError("vocab_start applies to a head that is split over ranks: pass group too")
    own_rows, head = head, head if head is None or group is None else spans.never_empty(*head)
    name = expect.logits_or_head(x, head)
    weight, bias = head or (None, None)
    expect.tensor("target", target, expect.INTEGERS, x)
    expect.shape("target", target, x.shape[:-1], f"one token a row of {name}")

    grad = torch.is_grad_enabled()
    temperatures = None
    if isinstance(temperature, Tensor):
        expect.tensor("temperature", temperature, expect.REALS, x)
        if temperature.ndim:
            expect.shape("temperature", temperature, target.shape, "like target")
        if grad and temperature.requires_grad:
            raise ValueError("temperature gets no gradient, but requires one: pass temperature.detach()")
        temperatures, temperature = temperature.detach().float().expand(target.shape).contiguous(), 1.0

    workspace = budget.DEFAULT if workspace is None else expect.whole("workspace", workspace)
    if workspace < 0:
        raise ValueError(f"workspace must be 0 bytes or more, got {workspace}")
    if not isinstance(entropy, (bool, np.bool_)):
        raise TypeError(f"entropy must be True or False, got {entropy!r}")
    table, backend = None, backends.named(backend, x)
    if group is not None and own_rows is not None:
        table = spans.exchange(group, vocab_start, own_rows[0].shape[0], target)
    return Problem(
        x,
        weight,
        bias,
        target.contiguous(),
        temperatures,
        None if support is None else _support(support, target),
        table,
        expect.number("temperature", temperature, zero=True),
        None if softcap is None else expect.number("softcap", softcap, zero=False),
        expect.whole("ignore_index", ignore_index),
        bool(entropy),
        workspace,
        precision == "screened" and support is None and _fits_screening(weight, backend),
        grad and any(t is not None and t.requires_grad for t in (x, weight, bias)),
        backend,
        None if group is None else group.group_name,
    )


class Copies:
    """Tensors on their way to the host. Waiting for them waits for no later kernel."""

    def __init__(self, first: Tensor, *others: Tensor | None) -> None:
        on_gpu = first.is_cuda
        self.tensors: list[Any] = [None if t is None else t.to("cpu", non_blocking=on_gpu) for t in (first, *others)]
        self.copied = torch.Event(first.device) if on_gpu else None
        if self.copied is not None:
            self.copied.record(torch.accelerator.current_stream(first.device.index))

    def wait(self) -> None:
        if self.copied is not None:
            self.copied.synchronize()

    def integers(self) -> list[int]:
        """Those of the first."""
        self.wait()
        return list(self.tensors[0].tolist())


class HostCopy(Copies):
    """The values to check, copied ahead of the kernels."""

    def __init__(self, p: Problem) -> None:
        ends = None if p.support is None else torch.stack(p.support.aminmax(dim=-1), -1)
        super().__init__(p.target, p.temperatures, ends, p.spans)
        self.target, self.temperatures, self.ends, self.spans = self.tensors
        self.vocab, self.ignore_index = p.vocab, p.ignore_index

    @functools.cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Which rows are wanted, which of those have a bad target, and which a bad temperature."""
        target, temperatures = self.target.numpy(), None if self.temperatures is None else self.temperatures.numpy()
        unsigned = target.view(f"u{target.itemsize}")  # a negative target is then a large one
        self.wait()  # late, since the device may idle from here until the call returns
        if self.spans is not None:
            self.vocab = int(self.spans[0, spans.VOCAB])
        wanted = target != self.ignore_index
        bad_temperature = None if temperatures is None else wanted & ~((temperatures >= 0) & (temperatures < math.inf))
        return wanted, wanted & (unsigned >= self.vocab), bad_temperature

    def live_rows(self) -> int:
        wanted, bad_target, bad_temperature = self._rows
        return int(np.count_nonzero(wanted ^ (bad_target if bad_temperature is None else bad_target | bad_temperature)))

    def check(self) -> None:
        wanted, bad_target, bad_temperature = self._rows
        if self.spans is not None and self.vocab == 0:
            spans.refuse(self.spans)
        if np.count_nonzero(bad_target):
            expected = f"in [0, {self.vocab}) or ignore_index ({self.ignore_index})"
            raise ValueError(f"target must be {expected}, got {_first(self.target, bad_target)}")
        if self.temperatures is not None and bad_temperature is not None and bad_temperature.any():
            found = _first(self.temperatures, bad_temperature)
            raise ValueError(f"temperature must be 0 or positive and finite, got {found}")
        if self.ends is not None:
            ends = self.ends.numpy()
            if (bad := wanted[..., None] & ((ends < -1) | (ends >= self.vocab))).any():
                found = f"{ends[bad][0]} in the row at {np.argwhere(bad)[0, :-1].tolist()}"
                raise ValueError(f"support must hold ids in [0, {self.vocab}) or the padding -1, got {found}")


def _first(values: Tensor, bad: np.ndarray) -> str:
    index = np.argwhere(bad)[0].tolist()
    return f"{values[tuple(index)].item()} at {index}"
