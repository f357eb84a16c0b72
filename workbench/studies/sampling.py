"""The studies of notebooks/sampling.ipynb: their cases, work counts and peers."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import workbench as wb
from workbench.kernels import backends
from workbench.measure.counts import gemm_flops
from workbench.measure.study import Case, Contender, Inputs, Study, Unavailable, Work
from workbench.studies import draws, linear_logp, parameters, peers
from workbench.studies.linear_logp import GEMM, bare_gemm, itemsize

KERNEL_FILES = *linear_logp.KERNEL_FILES, "sampling/*.py", "read.py", "csrc/sample.cu"
KERNEL_FILES += tuple(
    f"csrc/{name}.cuh" for name in ("collectives", "draw", "filters", "keys", "logit_row", "search", "shortlist")
)
PARAMETERS = dict.fromkeys(("batch", "vocab", "hidden", "tokens"), parameters.sizes) | {
    "dtype": parameters.dtype,
    "top_k": parameters.whole(1, parameters.LARGEST),
    "top_p": parameters.share,
}
VOCAB, HIDDEN, TOP_K, TOP_P, TRAINING_SHAPE = 128_256, 4096, 50, 0.9, (16_384, 2048, 151_936)  # those of the targets
GPU_PRESET: dict[str, Any] = {"batch": (1, 32, 64, 128, 256, 1024), "vocab": (VOCAB,), "hidden": (HIDDEN,)}
CPU_PRESET: dict[str, Any] = {"batch": (4, 32), "vocab": (2048,), "hidden": (64,)}
READ, WHOLE_VOCABULARY = "one read", "torch.compile, whole vocabulary"
FILTERED, EAGER, TOP_P_ALONE, UNFILTERED, GREEDY = "top-k and top-p", "eager", "top-p alone", "no filter", "greedy"
FREQUENCIES, FUSED, GAP, SUPPORT = "frequencies", "head and sampler", "gap", "support"
FLASHINFER, CAKE, TOPK = "FlashInfer", "FlashInfer, cake", "PyTorch, topk"


def sample_with(backend: str | None, logits: Tensor, top_k: int, top_p: float, seed: Tensor) -> Any:
    return wb.sample(logits, top_k=top_k, top_p=top_p, seed=seed, backend=backend)


def portable(logits: Tensor, *settings: Any) -> Any:
    peers.need_gpu(logits)
    return sample_with("triton", logits, *settings)


def flashinfer(logits: Tensor, top_k: int, top_p: float, seed: Tensor) -> Any:
    """Its default function for these filters. It returns only tokens, and takes its seed from torch's generator."""
    peers.need("flashinfer-python", logits)
    from flashinfer import sampling

    if top_k:
        return sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p)
    if top_p < 1:
        return sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p)
    return sampling.sampling_from_logits(logits)


def cake(logits: Tensor, top_k: int, top_p: float, seed: Tensor) -> Any:
    peers.need("flashinfer-python", logits)
    from flashinfer import cake_sampling, sampling

    if not 1 <= top_k <= 1024:
        raise Unavailable("it takes a top_k from 1 to 1,024: set top_k to one of those")
    return cake_sampling.top_k_top_p_sampling_from_probs(sampling.softmax(logits), top_k, top_p)


def one_read(logits: Tensor, *settings: Any) -> Any:
    return backends.module("read").read(logits) if logits.is_cuda else logits.amax()


def gathered(hidden: Tensor, weight: Tensor, target: Tensor, support: Tensor) -> Tensor:
    """Plain PyTorch over a support that has no padding."""
    logits = linear_logp.wide((F.embedding(support, weight) @ hidden[..., None])[..., 0])
    return (logits.log_softmax(-1) * (support == target[:, None])).sum(-1)


def support_reference(hidden: Tensor, weight: Tensor, target: Tensor, support: Tensor) -> Tensor:
    row = support.shape[1] * hidden.shape[1]
    return linear_logp.in_chunks(lambda h, t, s: gathered(h, weight, t, s), row, hidden, target, support)


def logits_work(case: Case) -> Work:
    return Work(bytes=case["batch"] * case["vocab"] * itemsize(case))


def head_work(case: Case) -> Work:
    flops = gemm_flops(case["batch"], case["vocab"], case["hidden"])
    return Work(flops, case["vocab"] * case["hidden"] * itemsize(case))


class Plan:
    """The cases that the parameters ask for. A size that is given replaces that size in every preset."""

    def __init__(self, given: Mapping[str, Any], device: Mapping[str, Any]) -> None:
        self.on_gpu = device["type"] == "cuda"
        sizes = {
            name: sorted(given[name] or preset) for name, preset in (GPU_PRESET if self.on_gpu else CPU_PRESET).items()
        }
        self.batches, self.vocabs, self.hiddens = sizes["batch"], sizes["vocab"], sizes["hidden"]
        self.decoding = given["batch"] or [batch for batch in self.batches if batch <= 256]
        self.large = given["batch"] or self.batches[-3:]
        self.dtypes = [given["dtype"]] if given["dtype"] else ["float32", "bfloat16"]
        self.head_dtype = given["dtype"] or ("bfloat16" if self.on_gpu else "float32")
        self.filters = {"top_k": min(given["top_k"] or TOP_K, self.vocabs[0]), "top_p": given["top_p"] or TOP_P}
        training = TRAINING_SHAPE if self.on_gpu else (64, 64, 2048)
        self.training = [
            given[name] or [size] for name, size in zip(("tokens", "hidden", "vocab"), training, strict=True)
        ]
        self.baseline = FLASHINFER if self.on_gpu and peers.installed("flashinfer-python") else TOPK
        extra = parameters.functions(given["extra"])
        self.extra_fused = {name: function for name, function in extra.items() if parameters.arity(function) == 5}
        self.extra = {name: function for name, function in extra.items() if name not in self.extra_fused}

    def compiled(self, function: Contender) -> dict[str, Contender]:
        return peers.compiled(function, self.on_gpu)

    def _logits(self, name: str, inputs: Inputs, variants: list[Case], batches: list[int], **more: Any) -> Study:
        sizes = [{"vocab": vocab, "batch": batch} for vocab, batch in itertools.product(self.vocabs, batches)]
        cases = [size | variant for variant in variants for size in sizes]
        options: dict[str, Any] = {"yardsticks": {READ: one_read}, "judge": draws.Draws, "timer": "graph"} | more
        return Study(name, cases, inputs, None, self.baseline, logits_work, **options)

    def _each_dtype(self, **filters: Any) -> list[Case]:
        return [{"dtype": dtype, **filters} for dtype in self.dtypes]

    def filtered(self, inputs: Inputs) -> Study:
        return self._logits(FILTERED, inputs, self._each_dtype(**self.filters), self.batches)

    def eager(self, inputs: Inputs) -> Study:
        return self._logits(EAGER, inputs, self._each_dtype(**self.filters)[:1], self.batches, timer="events")

    def top_p_alone(self, inputs: Inputs) -> Study:
        variant = self._each_dtype(top_k=0, top_p=self.filters["top_p"])[0]
        return self._logits(
            TOP_P_ALONE, inputs, [variant | {"rows": rows} for rows in ("flat", "peaked")], self.batches
        )

    def unfiltered(self, inputs: Inputs) -> Study:
        return self._logits(UNFILTERED, inputs, self._each_dtype(top_k=0, top_p=1), self.large)

    def greedy(self, inputs: Inputs) -> Study:
        return self._logits(GREEDY, inputs, self._each_dtype(top_k=1, top_p=1), self.large)

    def frequencies(self, inputs: Inputs) -> Study:
        variant = self._each_dtype(**self.filters, rows="identical")[:1]
        return self._logits(FREQUENCIES, inputs, variant, self.batches[-1:], yardsticks={})

    def _heads(self, batches: list[int]) -> list[Case]:
        sizes = itertools.product(self.vocabs, self.hiddens, batches)
        return [{"vocab": v, "hidden": h, "batch": b, "dtype": self.head_dtype, **self.filters} for v, h, b in sizes]

    def fused(self, inputs: Inputs) -> Study:
        cases = self._heads(self.decoding)
        return Study(
            FUSED, cases, inputs, None, self.baseline, head_work, {GEMM: bare_gemm}, judge=draws.Draws, timer="graph"
        )

    def gap(self, inputs: Inputs, baseline: str) -> Study:
        return Study(GAP, self._heads(self.batches[-1:])[-1:], inputs, None, baseline, judge=draws.Gap)

    def support(self, inputs: Inputs, whole_vocabulary: Contender) -> Study:
        settings = {"dtype": self.head_dtype, "support": self.filters["top_k"], "pass": "forward+backward"}
        cases = [{"tokens": t, "hidden": h, "vocab": v} | settings for t, h, v in itertools.product(*self.training)]
        yardsticks = {GEMM: bare_gemm} | peers.compiled(whole_vocabulary, self.on_gpu, WHOLE_VOCABULARY)
        names = {"outputs": ["logp"], "arguments": ["hidden", "weight", "target", "support"]}
        return Study(SUPPORT, cases, inputs, support_reference, "PyTorch, gathered", yardsticks=yardsticks, **names)  # type: ignore[arg-type]
