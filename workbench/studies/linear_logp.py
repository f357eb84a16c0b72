"""The studies of notebooks/linear_logp.ipynb: their cases, oracle, work counts and peers."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import workbench as wb
from workbench.kernels import sources
from workbench.kernels.backends import is_hopper
from workbench.kernels.logp import reference
from workbench.measure.counts import gemm_flops
from workbench.measure.study import Case, Contender, Study, Unavailable, Work
from workbench.studies import parameters, peers

KERNEL_FILES = *sources.SHARED, "logp/*.py", "csrc/logp_*"
PARAMETERS = dict.fromkeys(("vocab", "hidden", "tokens", "batch", "sequence", "sweep"), parameters.sizes) | {
    "dtype": parameters.dtype
}
TARGET_SHAPES = (4096, 2048, 131_072), (16_384, 2048, 151_936), (8192, 4096, 128_256)  # tokens, hidden, vocab
GPU_PRESET: dict[str, Any] = {
    "shapes": ((4096, 2048, 32_768), (4096, 2048, 50_257), *TARGET_SHAPES),
    "batch": (8, 16, 32),
    "sequence": (128, 512),
    "vocab": (4096, 128_256),
}
CPU_PRESET: dict[str, Any] = {"shapes": ((16, 64, 4096),), "batch": (2,), "sequence": (4, 16), "vocab": (4096,)}
GEMM, ALL_ROWS, KEEPING = "bare GEMM", "workbench, all rows", "workbench, large workspace"
FORWARD, TRAINING = "forward", "forward+backward"
CHUNKED_LIGER = "Liger, chunked path"
REFERENCE_LOGITS = 1 << 27  # that the reference holds at once

Inputs = Callable[[Case, torch.device], tuple[Tensor, Tensor, Tensor]]


def in_chunks(function: Callable[..., Tensor], vocab: int, *by_row: Tensor) -> Tensor:
    """So that the oracle, and the measure of plain PyTorch's error, outlast plain PyTorch."""
    chunks = list(zip(*(tensor.split(max(REFERENCE_LOGITS // vocab, 1)) for tensor in by_row), strict=True))
    if len(chunks) == 1:
        return function(*by_row)
    return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks])


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _plain(logits: Tensor, target: Tensor) -> Tensor:
    return -F.cross_entropy(wide(logits), target, reduction="none")


def logits_reference(logits: Tensor, target: Tensor) -> Tensor:
    return in_chunks(_plain, logits.shape[-1], logits.flatten(0, -2), target.flatten()).view(target.shape)


def head_reference(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    widened = wide(weight)  # the chunks' gradients are then summed in fp32, as one GEMM would sum them
    return in_chunks(lambda h, t: _plain(F.linear(h, widened.to(h.dtype)), t), len(weight), hidden, target)


def entropy_reference(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    widened = wide(weight)

    def both(rows: Tensor, wanted: Tensor) -> Tensor:
        return torch.stack(tuple(reference.linear_logp(rows, widened.to(rows.dtype), wanted, entropy=True)), 1)

    return in_chunks(both, len(weight), hidden, target).unbind(1)


def bare_gemm(hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """Up to 7 tokens are left off: at a vocabulary that 8 does not divide, cuBLAS is far from a floor."""
    return hidden.detach() @ weight.detach()[: len(weight) // 8 * 8 or None].T


def ours(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """`linear_logp` as users call it. On Hopper the tuned path is forced, so that the row cannot be another's."""
    tuned = is_hopper(hidden.device) and hidden.dtype != torch.float32 and hidden.shape[-1] % 8 == 0
    return wb.linear_logp(hidden, weight, target, backend="hopper" if tuned else None)  # type: ignore[no-any-return]


def portable(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    peers.need_gpu(hidden)
    return wb.linear_logp(hidden, weight, target, backend="triton")


def liger(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    """Its Hopper kernel where the CUTLASS DSL is installed, and otherwise its chunked path."""
    peers.need("liger-kernel", hidden)
    from liger_kernel.ops import fused_linear_scaled_cross_entropy as ops

    if (
        is_hopper(hidden.device) and peers.installed("nvidia-cutlass-dsl") is None
    ):  # its own choice would fail to import
        return -ops._FusedLinearPPOFallbackFunction.apply(hidden, weight, target, 1.0, -100, False)
    return -ops.LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, target)


def cut_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    peers.need("cut-cross-entropy", hidden)
    if hidden.dtype == torch.float32:
        raise Unavailable("it takes only bf16 and fp16: set dtype to one of them")
    from cut_cross_entropy import linear_cross_entropy

    return -linear_cross_entropy(hidden, weight, target, reduction="none")


def itemsize(case: Case) -> int:
    return int(getattr(torch, case["dtype"]).itemsize)


def logits_work(case: Case) -> Work:
    """One read forward; one read and one write backward."""
    size = case["batch"] * case["sequence"] * case["vocab"] * itemsize(case)
    return Work(bytes=size * (1 if case["pass"] == "forward" else 2))


def gemms(case: Case) -> int:
    return 1 if case["pass"] == "forward" else 3


def head_work(case: Case) -> Work:
    """What is recomputed does not count."""
    scored = case["tokens"] * (1 - case.get("ignored", 0))
    return Work(flops=gemms(case) * gemm_flops(scored, case["vocab"], case["hidden"]))


def gradient_mib(case: Case) -> float:
    return float((case["tokens"] + case["vocab"]) * case["hidden"] * itemsize(case) / 2**20)


def shape_of(case: Case) -> tuple[int, int, int]:
    return case["tokens"], case["hidden"], case["vocab"]


def shape_title(case: Case) -> str:
    return "{:,} tokens × {:,} × {:,}".format(*shape_of(case))


def head_study(
    name: str, cases: list[Case], inputs: Inputs, baseline: str, yardsticks: Any = None, entropy: bool = False
) -> Study:
    plain, outputs = (entropy_reference, ["logp", "entropy"]) if entropy else (head_reference, ["logp"])
    arguments = "hidden", "weight", "target"
    return Study(name, cases, inputs, plain, baseline, head_work, yardsticks or {}, outputs, arguments)


class Plan:
    """The cases that the parameters ask for. A size that is given replaces that size in every preset."""

    def __init__(self, given: Mapping[str, Any], device: Mapping[str, Any]) -> None:
        self.on_gpu = device["type"] == "cuda"
        preset = GPU_PRESET if self.on_gpu else CPU_PRESET
        self.baseline = "torch.compile" if self.on_gpu else "eager"
        axes = "tokens", "hidden", "vocab"
        shapes = dict.fromkeys(
            shape
            for default in preset["shapes"]
            for shape in itertools.product(*(given[axis] or [size] for axis, size in zip(axes, default, strict=True)))
        )
        dtype = given["dtype"] or ("bfloat16" if self.on_gpu else "float32")
        self.heads: list[Case] = [dict(zip(axes, shape, strict=True), dtype=dtype) for shape in shapes]
        self.main = max(self.heads, key=lambda head: head["tokens"] * head["vocab"])
        self.largest = sorted(self.heads, key=lambda head: math.prod(shape_of(head)))[-3:]
        self.sweep = sorted(given["sweep"] or self._until_eager_fails(device["memory_mib"]))
        self.logits: list[Case] = [
            {"batch": batch, "sequence": sequence, "vocab": vocab, "dtype": given["dtype"] or "float16"}
            for vocab, sequence, batch in itertools.product(
                *(given[k] or preset[k] for k in ("vocab", "sequence", "batch"))
            )
        ]
        extra = parameters.functions(given["extra"])
        self.extra_from_logits = {name: function for name, function in extra.items() if parameters.arity(function) == 2}
        self.extra = {name: function for name, function in extra.items() if name not in self.extra_from_logits}

    def _until_eager_fails(self, memory_mib: int) -> list[int]:
        """Eager holds 12 bytes a logit. The sweep doubles up to the first count at which that cannot fit."""
        if not self.on_gpu:
            return [4, 8, 16]
        last = min(max((memory_mib * 2**20 // (12 * self.main["vocab"])).bit_length(), 4), 18)
        return [1 << power for power in range(last - 4, last + 1)]

    def compiled(self, function: Contender) -> dict[str, Contender]:
        return peers.compiled(function, self.on_gpu)

    @property
    def liger(self) -> dict[str, Contender]:
        """Under a name that tells if its own kernel, which needs the CUTLASS DSL, is missing."""
        return {"Liger" if peers.installed("nvidia-cutlass-dsl") else CHUNKED_LIGER: liger}

    def from_logits(self, inputs: Callable[..., Any]) -> Study:
        largest = {case["vocab"]: case for case in sorted(self.logits, key=lambda c: c["batch"] * c["sequence"])}
        cases = [c | {"pass": "forward"} for c in self.logits] + [c | {"pass": "backward"} for c in largest.values()]
        names = {"outputs": ["logp"], "arguments": ["logits", "target"]}
        return Study("from logits", cases, inputs, logits_reference, self.baseline, logits_work, **names)  # type: ignore[arg-type]

    def head(self, kind: str, inputs: Inputs) -> Study:
        return head_study(kind, [c | {"pass": kind} for c in self.heads], inputs, self.baseline, {GEMM: bare_gemm})

    def half_ignored(self, inputs: Inputs) -> Study:
        cases = [c | {"ignored": 0.5, "pass": kind} for kind in (FORWARD, TRAINING) for c in self.largest]
        return head_study("half ignored", cases, inputs, "workbench", {ALL_ROWS: lambda h, w, t: ours(h, w, t.relu())})

    def token_sweep(self, inputs: Inputs) -> Study:
        cases = [self.main | {"tokens": tokens, "pass": "forward+backward"} for tokens in self.sweep]
        return head_study("sweep", cases, inputs, self.baseline)
