"""The studies of notebooks/fp8_gemm.ipynb: their cases, work counts and peers."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import workbench as wb
from workbench.kernels import backends, sources
from workbench.kernels.fp8 import reference
from workbench.kernels.fp8.problem import groups_in
from workbench.measure import accuracy
from workbench.measure.counts import gemm_flops
from workbench.measure.study import Case, Contender, Inputs, Judge, Study, Unavailable, Work
from workbench.studies import fp8_operands, parameters, peers, sampling
from workbench.studies.fp8_operands import BLOCKWISE, E8M0, GROUPWISE, Forms, rounded

KERNEL_FILES = *sources.SHARED, "fp8/*.py", "read.py", "csrc/fp8_*"
PARAMETERS = dict.fromkeys("mnk", parameters.sizes)
FEW, MANY = (64, 128), 4096  # the rows of the targets
WEIGHTS = (2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)  # (n, k)
LAYERS = 8  # in a chain
PRODUCT, CHAIN, ACCUMULATE, PRECISION = "product", "chain", "accumulate", "precision"
QUANTISE, OUTLIERS = "quantise", "outliers"
PLAIN, CUBLAS, READ, COPY = "PyTorch, dequantised", "cuBLAS", "one read of b", "a copy"


def _need_hopper(tensor: Tensor) -> None:
    peers.need_gpu(tensor)
    if not backends.is_hopper(tensor.device):
        raise Unavailable("it takes these scales only on Hopper: use an H100 or H200")


def cublas(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    _need_hopper(a)
    (m, k), n = a.shape, len(b)
    if m % 4 or n % 16 or k % (128 if len(b_scales) == n else 512):
        raise Unavailable("it takes m in fours, n in sixteens, and k in 128s, or blockwise in 512s: round the shape")
    return torch._scaled_mm(a, b.T, a_scales.float(), b_scales.float().T, out_dtype=dtype)


@functools.cache
def _deep_gemm_module() -> Any:
    import deep_gemm

    deep_gemm.set_pdl(True)
    return deep_gemm


def deep_gemm(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, out: Tensor | None = None) -> Tensor:
    """Blockwise into bf16, or groupwise onto `out` in fp32, which is all that it offers. It compiles N and K in."""
    peers.need("sgl-deep-gemm", a)
    _need_hopper(a)
    if len(b) % 8 or a.shape[1] % 16:
        raise Unavailable("it takes n in eights and k in sixteens: round the shape")
    result = a.new_empty((len(a), len(b)), dtype=torch.bfloat16) if out is None else out
    recipe = None if out is None else (1, 1, 128)
    _deep_gemm_module().fp8_gemm_nt((a, a_scales), (b, b_scales), result, c=out, recipe=recipe, compiled_dims="nk")
    return result


def portable(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    peers.need_gpu(a)
    return wb.fp8_gemm(a, a_scales, b, b_scales, backend="triton")


def one_read(forms: Forms) -> Any:
    b = forms[GROUPWISE][2].view(torch.uint8)
    words = b.as_strided((b.numel() // 4 * 4,), (1,)).view(torch.int32)
    return sampling.one_read(words)


def in_a_chain(gemm: Contender) -> Contender:
    """One call a layer, each with its own weights. Returns the last result."""
    return lambda a, a_scales, layers: [gemm(a, a_scales, *layer) for layer in layers][-1]


def product_work(case: Case, result_bytes: int = 2) -> Work:
    """The bytes are those of groupwise operands with fp32 scales."""
    m, n, k, layers = case["m"], case["n"], case["k"], case.get("layers", 1)
    return Work(layers * gemm_flops(m, n, k), layers * ((m + n) * (k + 4 * groups_in(k)) + m * n * result_bytes))


def quantise_work(case: Case) -> Work:
    rows = groups_in(case["m"]) if case["scales"] == BLOCKWISE else case["m"]
    return Work(bytes=3 * case["m"] * case["k"] + rows * groups_in(case["k"]) * (1 if case["scales"] == E8M0 else 4))


def same_quantisation(case: Case, inputs: tuple[Any, ...]) -> Judge:
    """A quantiser is right if what its results stand for is as near to `x` as plain PyTorch's."""
    x = inputs[0].double()
    own = accuracy.error(reference.dequantize(*reference.quantize_fp8(*inputs)), x)
    expected = [accuracy.Expected("q × scales", x, x.dtype, accuracy.Error(own.largest * 1.1, own.rms * 1.01))]
    return lambda _, results: accuracy.judge([reference.dequantize(*results[-1])], expected, None).fields()


class Plan:
    """The cases that the parameters ask for. A size that is given replaces that size in every preset."""

    def __init__(self, given: Mapping[str, Any], device: Mapping[str, Any]) -> None:
        self.on_gpu = device["type"] == "cuda"
        rows, weights = ((*FEW, MANY), WEIGHTS) if self.on_gpu else ((8, 256), ((256, 512), (384, 256)))
        pairs = [pair for n, k in weights for pair in itertools.product(given["n"] or [n], given["k"] or [k])]
        self.shapes = [{"m": m, "n": n, "k": k} for m in sorted(given["m"] or rows) for n, k in dict.fromkeys(pairs)]
        most = self.shapes[-1]["m"]
        self.typical = min((s for s in self.shapes if s["m"] == most), key=lambda s: abs(s["n"] - 4096))
        on_hopper = self.on_gpu and device.get("architecture") == "sm_90"
        self.baseline = CUBLAS if on_hopper else PLAIN
        self.extra = parameters.functions(given["extra"])

    def compiled(self, function: Contender) -> dict[str, Contender]:
        return peers.compiled(function, self.on_gpu)

    def plain(self, function: Contender) -> dict[str, Contender]:
        """The baseline, where cuBLAS cannot be."""
        return {PLAIN: function} if self.baseline == PLAIN else {}

    def product(self, inputs: Inputs) -> Study:
        more: dict[str, Any] = {"judge": fp8_operands.ByForm, "timer": "graph"}
        return Study(PRODUCT, self.shapes, inputs, None, self.baseline, product_work, {READ: one_read}, **more)

    def chain(self, inputs: Inputs) -> Study:
        few = max(FEW[-1], self.shapes[0]["m"])
        cases = [shape | {"layers": LAYERS} for shape in self.shapes if shape["m"] <= few]

        def last(a: Tensor, a_scales: Tensor, layers: list[Any]) -> Tensor:
            return rounded(a, a_scales, *layers[-1])

        return Study(CHAIN, cases, inputs, last, self.baseline, product_work, timer="graph")

    def accumulate(self, inputs: Inputs) -> Study:
        work = functools.partial(product_work, result_bytes=8)
        more: dict[str, Any] = {"writes": [4], "timer": "graph"}
        return Study(
            ACCUMULATE, self.shapes, inputs, lambda *x: x[4].add_(rounded(*x[:4])), self.baseline, work, **more
        )

    def precision(self, inputs: Inputs) -> Study:
        cases = [self.typical | {"scales": scales} for scales in (GROUPWISE, E8M0, BLOCKWISE)]

        def wide(*operands: Tensor) -> Tensor:  # so that the oracle stays in fp64
            result = rounded(*operands)
            return result.to(torch.promote_types(result.dtype, torch.float32))

        return Study(PRECISION, cases, inputs, wide, self.baseline)

    def quantise(self, inputs: Inputs) -> Study:
        size = {"m": self.typical["m"], "k": self.typical["k"]}
        cases = [size | {"scales": scales} for scales in (GROUPWISE, E8M0, BLOCKWISE)]
        more: dict[str, Any] = {"judge": same_quantisation, "timer": "graph"}
        baseline = "torch.compile" if self.on_gpu else "PyTorch"
        return Study(QUANTISE, cases, inputs, None, baseline, quantise_work, {COPY: lambda x, *_: x.clone()}, **more)

    def outliers(self, inputs: Inputs, baseline: str) -> Study:
        shape = {name: min(size, 1024) for name, size in self.typical.items()}
        cases = [shape | {"outlier": size} for size in (0, 10**4, 10**5, 10**6)]
        return Study(OUTLIERS, cases, inputs, None, baseline, judge=fp8_operands.typical_error)
