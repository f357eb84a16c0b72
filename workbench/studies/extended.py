"""A text's hidden states, repeated up to any token count, and one checked call of a contender on them."""

import functools
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import Tensor

from workbench.measure import accuracy, memory, timers
from workbench.measure.race import Row, failure
from workbench.measure.study import Contender
from workbench.studies import models
from workbench.studies.linear_logp import head_reference

OUTPUTS = "logp", "gradient of hidden", "gradient of weight"
TIMED_MS, MOST_CALLS = 200, 5


def repeated(rows: Tensor, count: int) -> Tensor:
    """In one allocation."""
    out, (whole, rest) = rows.new_empty(count, *rows.shape[1:]), divmod(count, len(rows))
    out[: count - rest].view(whole, *rows.shape).copy_(rows)
    out[count - rest :] = rows[:rest]
    return out


def _step(function: Contender, hidden: Tensor, weight: Tensor, target: Tensor, upstream: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in (hidden, weight)]
    logp = function(*leaves, target)
    return [logp.detach(), *torch.autograd.grad(logp, leaves, upstream.to(logp.dtype))]


def _extremes(rows: Tensor, period: int) -> tuple[Tensor, Tensor]:
    """Over the repeats of each row. Both are right only if every repeat is."""
    low, high = rows[:period].clone(), rows[:period].clone()
    for part in rows.split(period):
        for out, pick in (low, torch.minimum), (high, torch.maximum):
            pick(out[: len(part)], part, out=out[: len(part)])
    return low, high


def _judged(results: list[list[Tensor]], text: models.States, upstream: Tensor, count: int) -> Row:
    """The oracle takes each row once, weighted by its repeats, so that its cost does not grow with the count."""
    size = min(count, len(text.target))
    repeats = count // size + (torch.arange(size, device=upstream.device) < count % size)

    def reference(dtype: torch.dtype) -> list[Tensor]:
        inputs = text.hidden[:size].to(dtype), text.weight.to(dtype), text.target[:size]
        logp, of_hidden, of_weight = _step(head_reference, *inputs, upstream[:size] * repeats)
        return [logp, of_hidden / repeats[:, None], of_weight]

    expected = list(map(accuracy.expect, OUTPUTS, reference(torch.float64), reference(text.weight.dtype)))
    judgements = [accuracy.judge(list(each), expected, None) for each in results]
    return next((each for each in judgements if each.reason), judgements[0]).fields()


def _timed(call: Callable[[], Any], device: torch.device) -> tuple[Any, float, float]:
    """The last call's results, the median time, and the peak memory. A first call compiles, and is not counted."""
    call()
    samples = list[float]()

    def once() -> Any:
        timers.synchronize(device)
        start, results = time.perf_counter(), call()
        timers.synchronize(device)
        samples.append((time.perf_counter() - start) * 1e3)
        return results

    while True:
        results, mib = memory.peak_mib(once, device)
        if len(samples) == MOST_CALLS or sum(samples) > TIMED_MS:
            return results, median(samples), mib
        del results


def _trial(text: models.States, upstream: Tensor, contender: Contender, count: int) -> tuple[Row, list[list[Tensor]]]:
    hidden, target, upstream = (repeated(rows, count) for rows in (text.hidden, text.target, upstream))
    call = functools.partial(_step, contender, hidden, text.weight, target, upstream)
    (logp, of_hidden, of_weight), ms, mib = _timed(call, hidden.device)
    if logp.shape != target.shape:
        raise ValueError(f"logp has shape {tuple(logp.shape)}, and not {tuple(target.shape)}")
    extremes = zip(*(_extremes(rows, len(text.target)) for rows in (logp, of_hidden)), strict=True)
    return {"ms": ms, "mib": mib, "total_mib": mib + hidden.nbytes / 2**20}, [[*each, of_weight] for each in extremes]


def trial(reading: models.Reading, contender: Contender, count: int) -> Row:
    """Forward and backward, with nothing else on the device but the model."""
    text = models.states(reading)
    generator = torch.Generator().manual_seed(reading.model.seed)
    upstream = torch.randn(len(text.target), generator=generator).mul(32).round().div(32).to(text.target.device)
    torch.compiler.reset()
    with memory.released(text.hidden.device):
        try:
            row, results = _trial(text, upstream, contender, count)
        except Exception as error:
            timers.synchronize(text.hidden.device)
            return failure(error)
        row |= _judged(results, text, upstream, count)
        del results
    return {"status": "wrong" if "reason" in row else "ok"} | row
