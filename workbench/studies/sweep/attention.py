"""The sweep's `prefill_attention`. Its inputs are q, kv, the sinks and a dict of the options."""

import functools
from typing import Any

import torch
from torch import Tensor

import workbench as wb
from workbench.kernels.attention.problem import LONGEST, Problem
from workbench.measure.study import Case, Contender
from workbench.studies.attention_contenders import Flex, plain, sdpa
from workbench.studies.prefill_attention import FLEX, LONGEST_PROMPT, MODEL, SDPA
from workbench.studies.sweep.cases import DTYPES, Draw, Op, gaussian, laid_out, products


def _draw(draw: Draw, rows: int) -> Case:
    case: Case = {"rows": rows, "heads": draw.choice([1, 3, 8, 16, 32, 64, 64, 128]), "head_dim": draw.size(32, 512)}
    case |= {"dtype": draw.choice(DTYPES), "window": draw.choice([0, 77, 128, 128, 1024])}
    case |= draw.options(history=[1, 500, 30_000], sinks=[False], layout=["sliced", "transposed"])
    kind = draw.choice([{}, {"ratio": 128}, {"ratio": 4}, {"ratio": 4, "top_k": draw.choice([100, 512, 1024])}])
    return case | kind | (draw.options(mask=[True]) if kind else {})


def _cost(case: Case) -> float:
    """The oracle gathers each query's keys, and SDPA scores those of 512 queries together."""
    rows, heads, dim, length = case["rows"], case["heads"], case["head_dim"], case["rows"] + case.get("history", 0)
    compressed = length // case["ratio"] if "ratio" in case else 0
    keys = min(case["window"] or length, length) + compressed
    whole = products(case, 2 * rows, heads, dim, keys)
    return float(max(2 * rows * heads * dim, rows * keys * dim / 32, rows * compressed, 512 * heads * keys, whole))


def _indices(visible: Tensor, count: int) -> Tensor:
    """Spread evenly over the rows that a query sees, from a random one on. None is repeated."""
    places, seen = torch.arange(count, device=visible.device), visible[:, None]
    start = (torch.rand(seen.shape, device=visible.device) * seen).long()
    return ((start + places * seen.clamp(min=count) // count) % seen.clamp(min=1)).masked_fill(places >= seen, -1).int()


def _inputs(case: Case, device: torch.device) -> tuple[Any, ...]:
    rows, dim, history = case["rows"], case["head_dim"], case.get("history", 0)
    options = {"window": case["window"], "position": history}
    if ratio := case.get("ratio"):
        options |= {"compressed": gaussian(case, device, (history + rows) // ratio, dim), "ratio": ratio}
    if "top_k" in case:
        options["indices"] = _indices((history + torch.arange(1, rows + 1, device=device)) // ratio, case["top_k"])
    if "mask" in case:
        options["mask"] = gaussian(case, device, rows, len(options["compressed"]))
    sinks = torch.randn(case["heads"], device=device) if case.get("sinks", True) else None
    q, kv = gaussian(case, device, rows, case["heads"], dim), gaussian(case, device, history + rows, dim)
    return laid_out(case, q), kv, sinks, options


def _problem(q: Tensor, kv: Tensor, sinks: Tensor | None, options: dict[str, Any]) -> Problem:
    """Without the checks, which refuse the oracle's fp64."""
    given = options if len(options.get("compressed", ())) else {}
    tensors = given.get("compressed"), given.get("indices"), given.get("mask")
    settings = options["window"] or LONGEST, options.get("ratio", 1), options["position"], q.shape[2] ** -0.5
    return Problem(q, kv, sinks, *tensors, *settings)


def _called(function: Contender, q: Tensor, kv: Tensor, sinks: Tensor | None, options: dict[str, Any]) -> Any:
    return function(q, kv, sinks, **options)


def _peers(case: Case, on_gpu: bool) -> dict[str, Contender]:
    functions = {SDPA: sdpa} | ({FLEX: Flex()} if on_gpu else {})
    return {name: functools.partial(_called, function) for name, function in functions.items()}


PREFILL_ATTENTION = Op(
    _draw,
    _cost,
    # The history gives the first query its top-k too, so that ten times the rows are ten times the work.
    {"rows": LONGEST_PROMPT // 2, "ratio": 4, "history": 2048} | MODEL,
    _inputs,
    lambda case, backend, q, kv, sinks, options: wb.prefill_attention(q, kv, sinks, **options, backend=backend),
    _peers,
    lambda case, q, kv, sinks, options: plain(*_problem(q, kv, sinks, options)),
)
