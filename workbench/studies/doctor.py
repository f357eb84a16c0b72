"""Which back ends and peers work here. Each is run on a small case and checked, in the worker."""

from typing import Any

import torch
from torch import Tensor

import workbench as wb
from workbench.kernels.attention.checks import checked
from workbench.kernels.backends import is_hopper
from workbench.measure import machine
from workbench.measure.study import Case, Contender, Settings, Study, Unavailable
from workbench.report import tables
from workbench.report.text import Shown, paragraph, table
from workbench.studies import attention_contenders, draws, fp8_gemm, fp8_operands, linear_logp, provenance, sampling
from workbench.studies.run import Run


def _inputs(case: Case, device: torch.device) -> tuple[Tensor, ...]:
    hidden, weight = torch.randn(2, 512, 256, device=device, dtype=torch.bfloat16 if device.type == "cuda" else None)
    return hidden, weight / 8, torch.randint(512, (512,), device=device)


def _hopper(x: Tensor) -> str:
    if not is_hopper(x.device):
        raise Unavailable("it needs an H100 or H200, and a torch built for CUDA")
    return "hopper"


def _sampler_inputs(case: Case, device: torch.device) -> tuple[Any, ...]:
    return torch.randn(256, 4096, device=device) * 3, 50, 0.9, torch.arange(256, device=device)


def _fp8_inputs(case: Case, device: torch.device) -> tuple[Tensor, ...]:
    hidden, weight, _ = _inputs(case, device)
    return fp8_operands.quantised(hidden, weight, fp8_operands.BLOCKWISE)


def _attention_inputs(case: Case, device: torch.device) -> tuple[Any, ...]:
    hidden, weight, _ = _inputs(case, device)
    return checked(hidden.view(64, 8, 256), weight, compressed=hidden[:128], ratio=4, position=448)


def _attention_with(backend: str) -> Contender:
    return lambda *x, **options: wb.prefill_attention(
        *x, **options, backend=_hopper(x[0]) if backend == "hopper" else backend
    )


CHECKS: dict[str, Contender] = {
    "back end torch": lambda *inputs: wb.linear_logp(*inputs, backend="torch"),
    "back end triton": linear_logp.portable,
    "back end hopper": lambda *inputs: wb.linear_logp(*inputs, backend=_hopper(inputs[0])),
    "Liger": linear_logp.liger,
    "Cut Cross-Entropy": linear_logp.cut_cross_entropy,
}
SAMPLERS: dict[str, Contender] = {
    "back end torch, sampling": lambda *inputs: sampling.sample_with("torch", *inputs),
    "back end triton, sampling": sampling.portable,
    "back end hopper, sampling": lambda *inputs: sampling.sample_with(_hopper(inputs[0]), *inputs),
    "FlashInfer": sampling.flashinfer,
}
PRODUCTS: dict[str, Contender] = {
    "back end torch, FP8": lambda *inputs: wb.fp8_gemm(*inputs, backend="torch"),
    "back end triton, FP8": fp8_gemm.portable,
    "back end hopper, FP8": lambda *inputs: wb.fp8_gemm(*inputs, backend=_hopper(inputs[0])),
    "DeepGEMM": fp8_gemm.deep_gemm,
}
ATTENTION: dict[str, Contender] = {
    "back end torch, attention": _attention_with("torch"),
    "back end triton, attention": attention_contenders.portable,
    "back end hopper, attention": _attention_with("hopper"),
}


def examine() -> tuple[Shown, bool]:
    """Also says whether every back end that should work here does."""
    run = Run("doctor", Settings(machine.default_device(), seconds=0.01), True, {}, sampling.KERNEL_FILES)
    run.race(Study("doctor", [{}], _inputs, linear_logp.head_reference, "back end torch"), CHECKS)
    run.race(Study("samplers", [{}], _sampler_inputs, None, next(iter(SAMPLERS)), judge=draws.Draws), SAMPLERS)
    run.race(Study("FP8", [{}], _fp8_inputs, fp8_operands.rounded, next(iter(PRODUCTS))), PRODUCTS)
    attention = Study("attention", [{}], _attention_inputs, attention_contenders.plain, next(iter(ATTENTION)))
    run.race(attention, attention_contenders.entered(ATTENTION))
    rows = run.record["rows"]
    lines = [
        [row["contender"], "works" if row["status"] == "ok" else f"{row['status']}: {row['reason']}"] for row in rows
    ]
    for peer in provenance.PEERS:
        version = provenance.installed(peer)
        lines.append([peer, f"{version} is installed" if version else f"not installed: {provenance.remedy(peer)}"])
    facts = tables.environment(run.record)
    shown = table(["device", facts["device"]], [["software", facts["software"]], *lines])
    if not torch.cuda.is_available():
        for_gpu = torch.version.cuda or torch.version.hip
        built = "a GPU, but finds none: check the driver" if for_gpu else "the CPU alone"
        shown += paragraph(
            f"This torch is built for {built}. On a machine with a GPU, `make install` picks one that fits."
        )
    return shown, all(row["status"] in ("ok", "unavailable") for row in rows if row["contender"].startswith("back end"))
