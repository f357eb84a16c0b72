"""Judges results against the oracle's.

A result is wrong if its largest or its rms error is over 3 times plain PyTorch's. Plain PyTorch counts as no better
than one rounding to its result's type, so that a lucky or exact reference does not fail every other order of sums.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

FACTOR = 3
CHUNK = 1 << 25  # elements compared at once


class Error(NamedTuple):
    largest: float  # absolute
    rms: float  # relative to the rms of the oracle's finite values


class Expected(NamedTuple):
    name: str
    values: Tensor
    dtype: torch.dtype  # of plain PyTorch's result
    limit: Error


class Judgement(NamedTuple):
    errors: dict[str, Error]
    error: float  # the figure that came nearest to its limit, or went furthest past it
    limit: float
    reason: str | None  # why it is wrong, if it is

    def fields(self) -> dict[str, Any]:
        """For a row."""
        errors = {output: each._asdict() for output, each in self.errors.items()}
        wrong = {"reason": self.reason} if self.reason else {}
        return {"errors": errors, "error": self.error, "limit": self.limit} | wrong


def _pairs(actual: Tensor, exact: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the absolute errors and the oracle's finite sizes. An inf or NaN is right only where the oracle has it."""
    for a, e in zip(actual.detach().flatten().split(CHUNK), exact.flatten().split(CHUNK), strict=True):
        wide = torch.complex128 if a.is_complex() or e.is_complex() else torch.float64
        same = a == e if a.dtype == e.dtype == torch.int64 else None  # fp64 cannot tell large integers apart
        a, e = a.to(e.device, wide), e.to(wide)
        difference = (a - e).abs().nan_to_num_(math.inf, math.inf).masked_fill_((a == e) | (a.isnan() & e.isnan()), 0)
        if a.numel():
            yield difference if same is None else difference.maximum(~same), e.abs().nan_to_num_(0, 0)


def _error(actual: Tensor, exact: Tensor) -> tuple[Error, float]:
    """Also returns the oracle's largest finite size."""
    parts = [torch.stack([d.max(), size.max(), d.dot(d), size.dot(size)]) for d, size in _pairs(actual, exact)]
    if not parts:
        return Error(0, 0), 0
    (largest, top), (square, norm) = (
        torch.stack(parts)[:, :2].amax(0).tolist(),
        torch.stack(parts)[:, 2:].sum(0).tolist(),
    )
    return Error(largest, math.sqrt(square / (norm or exact.numel()))), top


def error(actual: Tensor, exact: Tensor) -> Error:
    return _error(actual, exact)[0]


def expect(name: str, exact: Tensor, plain: Tensor) -> Expected:
    """Where `exact` is no more precise than `plain`, the limit is a few roundings."""
    own, top = _error(plain, exact)
    if not (plain.is_floating_point() or plain.is_complex()):
        return Expected(name, plain, plain.dtype, Error(0, 0))
    if not math.isfinite(own.largest):  # plain PyTorch overflowed, which excuses nobody else
        finite = plain.isfinite()
        own = error(torch.where(finite & exact.isfinite(), plain, exact), exact)
    eps = torch.finfo(plain.dtype).eps
    if exact.dtype.itemsize > plain.dtype.itemsize:
        rounding = eps if plain.dtype.itemsize >= 4 else eps / 2  # fp32 has no wider type to work in
        limit = Error(FACTOR * max(own.largest, rounding * top), FACTOR * max(own.rms, rounding / 2))
    else:
        relative = 2 * eps if plain.dtype.itemsize < 4 else 100 * eps
        limit = Error(relative * top, relative)
    # fp32 is oracle enough for a 16-bit result, and leaves the contenders more memory.
    values = exact.float() if plain.dtype.itemsize <= 2 else exact
    return Expected(name, values, plain.dtype, limit)


def _worst_element(actual: Tensor, exact: Tensor, atol: float, rtol: float) -> tuple[float, float]:
    worst = [(0.0, atol)]
    for difference, size in _pairs(actual, exact):
        bound = atol + rtol * size
        at = (difference / bound).nan_to_num(0, math.inf).argmax()
        worst.append((difference[at].item(), bound[at].item()))
    return max(worst, key=lambda pair: _share(*pair))


def _share(error: float, limit: float) -> float:
    return error / limit if limit else math.inf if error else 0


def judge(results: list[Tensor | None], expected: list[Expected], tolerance: tuple[float, float] | None) -> Judgement:
    if len(results) != len(expected):
        return Judgement({}, math.nan, math.nan, f"gave {len(results)} results, and the reference {len(expected)}")
    errors, figures = {}, []
    for actual, e in zip(results, expected, strict=True):
        if actual is None or actual.shape != e.values.shape:
            found = "is missing" if actual is None else f"has shape {tuple(actual.shape)}"
            return Judgement({}, math.nan, math.nan, f"{e.name} {found}; expected shape {tuple(e.values.shape)}")
        errors[e.name] = error(actual, e.values)
        if tolerance is None:
            figures.append((errors[e.name].largest, e.limit.largest, f"largest error of {e.name}"))
            figures.append((errors[e.name].rms, e.limit.rms, f"relative rms error of {e.name}"))
        else:
            figures.append((*_worst_element(actual, e.values, *tolerance), f"error of an element of {e.name}"))
    worst, limit, what = max(figures, key=lambda figure: _share(*figure[:2]))
    return Judgement(
        errors, worst, limit, f"{what} is {worst:.3g}; the limit is {limit:.3g}" if worst > limit else None
    )
