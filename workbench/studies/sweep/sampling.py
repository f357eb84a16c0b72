"""The sweep's `sample` and `linear_sample`. Their inputs are those that `draws.Draws` judges."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import workbench as wb
from workbench.measure.study import Case, Contender, Unavailable
from workbench.studies import draws, peers, sampling
from workbench.studies.sweep.cases import DTYPES, Draw, Op, gaussian, in_pytorch, laid_out, products

USUAL = {"rows": 256, "vocab": 128_256, "dtype": "bfloat16", "top_k": 50, "top_p": 0.9, "deviation": 3}


def _draw(draw: Draw, rows: int) -> Case:
    case = {"rows": rows, "vocab": draw.size(1000, 262_144), "dtype": draw.choice(DTYPES)}
    case |= {"top_k": draw.choice([0, 0, 1, 20, 50, 300, 999]), "top_p": draw.choice([1, 0.5, 0.9, 0.99])}
    case |= {"deviation": draw.choice([1, 3, 8])}
    case |= draw.options(temperature=[0.6, 1.3], min_p=[0.05], settings=["by row"], layout=["sliced", "transposed"])
    return case | (draw.options(support=[True]) if case["top_k"] else {})


def _draw_head(draw: Draw, rows: int) -> Case:
    return {"rows": rows, "hidden": draw.size(64, 8192)} | _draw(draw, rows) | draw.options(bias=[True], softcap=[30.0])


def _inputs(case: Case, device: torch.device) -> tuple[Any, ...]:
    rows, vocab, deviation = case["rows"], case["vocab"], case["deviation"]
    if hidden := case.get("hidden"):
        weight = gaussian(case, device, vocab, hidden, deviation=deviation / hidden**0.5)
        source = [laid_out(case, gaussian(case, device, rows, hidden)), weight]
        source += [gaussian(case, device, vocab)] * case.get("bias", 0)
    else:
        source = [laid_out(case, gaussian(case, device, rows, vocab, deviation=deviation))]
    filters = case["top_k"], case["top_p"]
    if "settings" in case:
        filters = torch.full((rows,), filters[0], device=device), torch.full((rows,), filters[1] * 1.0, device=device)
    return *source, *filters, torch.randint(2**62, (rows,), device=device)


def _ours(case: Case, backend: str | None, *inputs: Any) -> Any:
    *source, top_k, top_p, seed = inputs
    options: dict[str, Any] = {name: case[name] for name in ("temperature", "min_p", "softcap") if name in case}
    options |= {"top_k": top_k, "top_p": top_p, "seed": seed, "support": "support" in case and case["top_k"]}
    return (wb.linear_sample if "hidden" in case else wb.sample)(*source, **options, backend=backend)


def _logits(case: Case, *source: Tensor) -> Tensor:
    z = F.linear(*source) if "hidden" in case else source[0]
    return case["softcap"] * torch.tanh(z.float() / case["softcap"]) if "softcap" in case else z


def _plain(case: Case, *inputs: Any) -> Tensor:
    z, top_k, top_p, ids = _logits(case, *inputs[:-3]), case["top_k"], case["top_p"], None
    if top_k == 1:
        return z.argmax(-1)
    if top_k or top_p < 1:
        z, ids = z.topk(top_k) if top_k else z.sort(descending=True)
    probs = (z.float() / case["temperature"] if "temperature" in case else z).softmax(-1, dtype=torch.float32)
    if top_p < 1:
        probs = probs.masked_fill(probs.cumsum(-1) - probs >= top_p, 0)
    if "min_p" in case:
        probs = probs.masked_fill(probs < case["min_p"] * probs.amax(-1, keepdim=True), 0)
    place = (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True)
    return (place if ids is None else ids.gather(1, place))[:, 0]


def _flashinfer(sampler: Contender, case: Case, *inputs: Any) -> Any:
    peers.need("flashinfer-python", inputs[0])
    if "min_p" in case:
        raise Unavailable("it has no sampler that takes min_p beside the other filters")
    z = _logits(case, *inputs[:-3]).contiguous()
    return sampler(z.float() / case["temperature"] if "temperature" in case else z, case["top_k"], case["top_p"], None)


def _peers(case: Case, on_gpu: bool) -> dict[str, Contender]:
    libraries = {sampling.FLASHINFER: sampling.flashinfer, sampling.CAKE: sampling.cake}
    entered = {name: functools.partial(_flashinfer, sampler, case) for name, sampler in libraries.items()}
    return in_pytorch(functools.partial(_plain, case), on_gpu) | entered


def _cost(case: Case) -> float:
    """The judge sorts the logits several times."""
    sizes = case["rows"], case["vocab"], case.get("hidden", 1)
    return max(2 * math.prod(sizes[:2]), max(sizes[:2]) * sizes[2] / 4, products(case, *sizes))


SAMPLE = Op(_draw, _cost, USUAL, _inputs, _ours, _peers, judge=draws.Draws)
LINEAR_SAMPLE = SAMPLE._replace(draw=_draw_head, usual=USUAL | {"hidden": 4096})
