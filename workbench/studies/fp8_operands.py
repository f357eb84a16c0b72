"""Lets contenders with different scales share one race, and judges each against fp64 on its own operands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import workbench as wb
from workbench.kernels.fp8 import reference
from workbench.measure import accuracy
from workbench.measure.study import Case, Contender

FORMS = GROUPWISE, E8M0, BLOCKWISE, BF16, UNQUANTISED = "groupwise", "e8m0", "blockwise", "bf16", "a in bf16"
Forms = dict[str, tuple[Tensor, ...]]


def quantised(x: Tensor, weight: Tensor, scales: str) -> tuple[Tensor, ...]:
    power_of_two, block = scales == E8M0, (128 if scales == BLOCKWISE else 1, 128)
    return *wb.quantize_fp8(x, power_of_two=power_of_two), *wb.quantize_fp8(weight, block, power_of_two=power_of_two)


def every_form(x: Tensor, weight: Tensor) -> Forms:
    forms = {scales: quantised(x, weight, scales) for scales in (GROUPWISE, E8M0, BLOCKWISE)}
    return forms | {BF16: (x, weight), UNQUANTISED: (x, *forms[GROUPWISE][2:])}


@dataclass(frozen=True)
class On:
    """A contender that takes one form of the operands, and tells the judge which."""

    form: str
    function: Contender

    def __post_init__(self) -> None:
        if self.form not in FORMS:
            raise ValueError(f"form must be one of {FORMS}, got {self.form!r}")

    def __call__(self, forms: Forms) -> tuple[Any, int]:
        return self.function(*forms[self.form]), FORMS.index(self.form)


def entered(contenders: Mapping[str, Contender]) -> dict[str, Contender]:
    """A plain function takes the groupwise form."""
    return {name: f if isinstance(f, On) else On(GROUPWISE, f) for name, f in contenders.items()}


def rounded(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    """Plain PyTorch. Tensor cores truncate FP8 sums, so even a result in fp32 is held only to bf16's standard."""
    if a.dtype == torch.float64:
        return reference.fp8_gemm(a, a_scales, b, b_scales, torch.float64)
    return reference.fp8_gemm(a, a_scales, b, b_scales).bfloat16()


class ByForm:
    def __init__(self, case: Case, inputs: tuple[Forms]) -> None:
        (self.forms,) = inputs

    def exact(self, form: str) -> Tensor:
        if form == BF16:
            return self.forms[BF16][0].double() @ self.forms[BF16][1].double().T
        a, a_scales, b, b_scales = self.forms[GROUPWISE if form == UNQUANTISED else form]
        return reference.fp8_gemm(a, a_scales, b, b_scales, torch.float64)

    def __call__(self, contender: Any, results: list[list[Any]]) -> dict[str, Any]:
        exact = self.exact(FORMS[results[0][-1]])
        expected = [accuracy.expect("result", exact, exact.bfloat16())]
        judgements = [accuracy.judge(result[:-1], expected, None) for result in results]
        return next((each for each in judgements if each.reason), judgements[0]).fields()


def typical_error(case: Case, inputs: tuple[Tensor, Tensor]) -> Callable[[Any, list[list[Any]]], dict[str, Any]]:
    """Against the product before quantisation. By medians, since a mean would see only the outliers' own rows."""
    exact = inputs[0].double() @ inputs[1].double().T

    def judge(contender: Any, results: list[list[Any]]) -> dict[str, Any]:
        (result,) = results[-1]
        if result.shape != exact.shape or not result.isfinite().all():
            return {"reason": "its result has the wrong shape, or is not finite"}
        return {"typical_error": ((result - exact).abs().median() / exact.abs().median()).item()}

    return judge
