"""The sweep's `quantize_fp8` and `fp8_gemm`."""

import functools
from typing import Any

import torch
from torch import Tensor

import workbench as wb
from workbench.kernels.fp8 import reference
from workbench.measure.study import Case, Contender, Unavailable
from workbench.studies import fp8_gemm
from workbench.studies.fp8_operands import BLOCKWISE, E8M0, GROUPWISE, quantised, rounded
from workbench.studies.sweep.cases import DTYPES, Draw, Op, gaussian, in_pytorch, laid_out, products

SCALES = GROUPWISE, E8M0, BLOCKWISE


def _draw_quantiser(draw: Draw, rows: int) -> Case:
    case = {"rows": rows, "k": draw.size(128, 32_768), "dtype": draw.choice(DTYPES), "scales": draw.choice(SCALES)}
    return case | draw.options(layout=["sliced", "transposed"])


def _quantiser_inputs(case: Case, device: torch.device) -> tuple[Any, ...]:
    x = laid_out(case, gaussian(case, device, case["rows"], case["k"]))
    return x, (128 if case["scales"] == BLOCKWISE else 1, 128), case["scales"] == E8M0


def _quantise(case: Case, backend: str | None, x: Tensor, block: tuple[int, int], power_of_two: bool) -> Any:
    return wb.quantize_fp8(x, block, power_of_two=power_of_two, backend=backend)


def _draw(draw: Draw, rows: int) -> Case:
    """Two shapes in three are rounded, so that the libraries take them."""
    sizes = {"rows": (rows, 4), "n": (draw.size(128, 32_768), 128), "k": (draw.size(128, 32_768), 512)}
    odd = draw.random() < 1 / 3
    case: Case = {name: size if odd or size < step else size // step * step for name, (size, step) in sizes.items()}
    case["scales"] = draw.choice(SCALES)
    case |= draw.options(result=["float32"], accumulate=[True], layout=["sliced"], stored=["row-major"])
    return case | (draw.options(scales_in=["bfloat16"]) if case["scales"] != E8M0 else {})


def _dtype(case: Case) -> torch.dtype:
    return torch.float32 if "result" in case else torch.bfloat16


def _inputs(case: Case, device: torch.device) -> tuple[Any, ...]:
    x, weight = (gaussian({"dtype": "bfloat16"}, device, case[rows], case["k"]) for rows in ("rows", "n"))
    a, a_scales, b, b_scales = quantised(x, weight, case["scales"])
    b_scales = b_scales.bfloat16() if "scales_in" in case else b_scales
    out = [torch.randn(len(a), len(b), device=device, dtype=_dtype(case))] if "accumulate" in case else []
    return laid_out(case, a), a_scales, b, b_scales.contiguous() if "stored" in case else b_scales, *out


def _ours(case: Case, backend: str | None, *inputs: Tensor) -> Tensor:
    result: Any = {"out": inputs[4], "accumulate": True} if "accumulate" in case else {"out_dtype": _dtype(case)}
    return wb.fp8_gemm(*inputs[:4], **result, backend=backend)


def _delivered(gemm: Contender, case: Case, *inputs: Tensor) -> Any:
    product = gemm(*inputs[:4], _dtype(case))
    return inputs[4].add_(product) if "accumulate" in case else product


def _in_bf16(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (reference.dequantize(a, a_scales).bfloat16() @ reference.dequantize(b, b_scales).bfloat16().T).to(dtype)


def _for_a_library(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Whatever is not as they take it is copied in the call, as it is in ours."""
    b_scales = b_scales.float()
    return a.contiguous(), a_scales.float(), b, b_scales.T.contiguous().T if len(b_scales) == len(b) else b_scales


def _cublas(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: torch.dtype) -> Tensor:
    return fp8_gemm.cublas(*_for_a_library(a, a_scales, b, b_scales), dtype)


def _deep_gemm(case: Case, *inputs: Tensor) -> Any:
    if case["scales"] == BLOCKWISE and "result" not in case:
        return _delivered(lambda *x: fp8_gemm.deep_gemm(*_for_a_library(*x[:4])), case, *inputs)
    if case["scales"] != BLOCKWISE and case.keys() >= {"result", "accumulate"}:
        return fp8_gemm.deep_gemm(*_for_a_library(*inputs[:4]), *inputs[4:])
    raise Unavailable("it takes blockwise scales into bf16, or groupwise ones onto fp32")


def _peers(case: Case, on_gpu: bool) -> dict[str, Contender]:
    plain, cublas = (functools.partial(_delivered, gemm, case) for gemm in (_in_bf16, _cublas))
    return in_pytorch(plain, on_gpu) | {fp8_gemm.CUBLAS: cublas, "DeepGEMM": functools.partial(_deep_gemm, case)}


def _cost(case: Case) -> float:
    m, n, k = case["rows"], case["n"], case["k"]
    return float(max(m * n, m * k, n * k, products(case, m, n, k)))


QUANTIZE_FP8 = Op(
    _draw_quantiser,
    lambda case: case["rows"] * case["k"],
    {"rows": 4096, "k": 7168, "dtype": "bfloat16", "scales": GROUPWISE},
    _quantiser_inputs,
    _quantise,
    lambda case, on_gpu: in_pytorch(reference.quantize_fp8, on_gpu),
    judge=fp8_gemm.same_quantisation,
)
FP8_GEMM = Op(
    _draw,
    _cost,
    {"rows": 4096, "n": 7168, "k": 2048, "scales": GROUPWISE},
    _inputs,
    _ours,
    _peers,
    functools.partial(_delivered, lambda *arguments: rounded(*arguments[:4])),
    writes=lambda case: [4] if "accumulate" in case else [],
)
