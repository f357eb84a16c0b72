"""The sweep's `logp` and `linear_logp`. Their inputs end in a dict of the options."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import workbench as wb
from workbench.kernels.logp import reference
from workbench.measure.study import Case, Contender
from workbench.studies import linear_logp, softmaxes
from workbench.studies.linear_logp import FORWARD, TRAINING, wide
from workbench.studies.sweep.cases import DTYPES, Draw, Op, gaussian, in_pytorch, laid_out, products

OPTIONS = {
    "temperature": (0.7, "by row"),
    "softcap": (30.0,),
    "entropy": (True,),
    "ignored": (0.1, 0.5, 0.9),
    "support": (5, 50, 300),
    "targets": ("int32",),
    "layout": ("sliced", "sliced", "transposed"),
}


def _draw(draw: Draw, rows: int) -> Case:
    sizes = {"rows": rows, "vocab": draw.size(1000, 262_144), "dtype": draw.choice(DTYPES)}
    return sizes | {"pass": draw.choice([FORWARD, TRAINING])} | draw.options(**OPTIONS)


def _draw_head(draw: Draw, rows: int) -> Case:
    case = {"rows": rows, "hidden": draw.size(64, 8192)} | _draw(draw, rows) | draw.options(bias=[True])
    case |= draw.options(workspace=[16 << 20, 4 << 30])
    return case | (draw.options(precision=["screened"]) if case["dtype"] == "bfloat16" else {})


def _options(case: Case, target: Tensor) -> tuple[Tensor, dict[str, Any]]:
    options: dict[str, Any] = {name: case[name] for name in ("temperature", "softcap", "entropy") if name in case}
    if case.get("temperature") == "by row":
        options["temperature"] = torch.rand(len(target), device=target.device) + 0.5
    if size := case.get("support"):
        steps = torch.randint(1, case["vocab"] // size, (len(target), size), device=target.device).cumsum(1)
        options["support"] = (target[:, None] + steps - steps[:, :1]) % case["vocab"]
    target[1:].masked_fill_(torch.rand(len(target) - 1, device=target.device) < case.get("ignored", 0), -100)
    return target.to(getattr(torch, case.get("targets", "int64"))), options


def _inputs(case: Case, device: torch.device) -> tuple[Any, ...]:
    logits = laid_out(case, gaussian(case, device, case["rows"], case["vocab"], deviation=3))
    return logits.requires_grad_(), *_options(case, torch.randint(case["vocab"], (case["rows"],), device=device))


def _head_inputs(case: Case, device: torch.device) -> tuple[Any, ...]:
    hidden, weight, target = softmaxes.inputs(case | {"tokens": case["rows"], "softmax": softmaxes.PEAKED}, device)
    bias = gaussian(case, device, case["vocab"]).requires_grad_() if case.get("bias") else None
    return laid_out(case, hidden).requires_grad_(), weight.requires_grad_(), bias, *_options(case, target)


def _scores(z: Tensor, target: Tensor, options: dict[str, Any]) -> Any:
    """With a support, `z` has its logits alone, and the target's come first."""
    z, target = wide(z), target.clamp(max=0).long() if "support" in options else target.long()
    if softcap := options.get("softcap"):
        z = softcap * torch.tanh(z / softcap)
    if (temperature := options.get("temperature")) is not None:
        z = z / (temperature[:, None] if isinstance(temperature, Tensor) else temperature)
    log_p = z.log_softmax(-1)
    logp = -F.nll_loss(log_p, target, reduction="none")
    return (logp, -(log_p.exp() * log_p).sum(-1) * (target >= 0)) if options.get("entropy") else logp


def _plain(logits: Tensor, target: Tensor, options: dict[str, Any]) -> Any:
    return _scores(logits.gather(1, options["support"]) if "support" in options else logits, target, options)


def _plain_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: dict[str, Any]) -> Any:
    if (support := options.get("support")) is None:
        return _scores(F.linear(hidden, weight, bias), target, options)
    z = (F.embedding(support, weight) @ hidden[..., None])[..., 0]
    return _scores(z if bias is None else z + bias[support], target, options)


def _library(peer: Contender, hidden: Tensor, weight: Tensor, bias: None, target: Tensor, options: Any) -> Any:
    return peer(hidden.contiguous(), weight, target.long())


def _head_peers(case: Case, on_gpu: bool) -> dict[str, Contender]:
    """The libraries are entered where no option is set."""
    libraries = {"Liger": linear_logp.liger, "Cut Cross-Entropy": linear_logp.cut_cross_entropy}
    bare = case.keys().isdisjoint({"temperature", "softcap", "entropy", "support", "bias"})
    entered = {name: functools.partial(_library, peer) for name, peer in libraries.items() if bare}
    return in_pytorch(_plain_head, on_gpu) | entered


def _ours(case: Case, backend: str | None, logits: Tensor, target: Tensor, options: dict[str, Any]) -> Any:
    return wb.logp(logits, target, **options, check=False, backend=backend)


def _ours_head(
    case: Case, backend: str | None, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Any
) -> Any:
    own = {"workspace": case.get("workspace"), "precision": case.get("precision", "exact")}
    return wb.linear_logp(hidden, weight, target, bias, **options, **own, check=False, backend=backend)


def _head_cost(case: Case) -> float:
    rows, hidden, vocab = case["rows"], case["hidden"], case["vocab"]
    gathered = max(vocab, rows * case.get("support", 1)) * hidden
    return float(max(rows * vocab, gathered / 4, products(case, rows, hidden, vocab)))


LOGP = Op(
    _draw,
    lambda case: case["rows"] * case["vocab"],
    {"rows": 4096, "vocab": 128_256, "dtype": "bfloat16", "pass": TRAINING},
    _inputs,
    _ours,
    lambda case, on_gpu: in_pytorch(_plain, on_gpu),
    lambda case, logits, target, options: reference.logp(logits, target, **options),
)
LINEAR_LOGP = Op(
    _draw_head,
    _head_cost,
    {"rows": 8192, "hidden": 2048, "vocab": 151_936, "dtype": "bfloat16", "pass": TRAINING},
    _head_inputs,
    _ours_head,
    _head_peers,
    lambda case, hidden, weight, bias, target, options: reference.linear_logp(hidden, weight, target, bias, **options),
)
