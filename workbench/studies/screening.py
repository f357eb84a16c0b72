"""The studies of `precision="screened"`, which the linear_logp and Qwen3 notebooks share.

They are in bf16 whatever the notebook's type, since its error is set against that of bf16 logits.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

import workbench as wb
from workbench.kernels.logp.workspace import DEFAULT, ROWS, round_up
from workbench.measure.study import Case, Study
from workbench.studies import linear_logp, softmaxes
from workbench.studies.linear_logp import FORWARD, TRAINING

KERNEL_FILES = "logp/screened/*.py", "csrc/screened_*", "fp8/formats.py", "fp8/portable.py"  # and the exact kernels'
SCREENED, SAVING = "workbench, screened", "workbench, screened, large workspace"
WITHIN_GIB = "workbench, screened, 960 MiB"
SPEED, ERROR = "screening", "screening's error"
HARD_TOKENS = 1024


def screened(hidden: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Any:
    return wb.linear_logp(hidden, weight, target, precision="screened", **options)


def saving(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    """With room for all that the forward pass can save, so that the backward pass recomputes nothing."""
    rows = round_up(len(hidden), ROWS)
    return screened(hidden, weight, target, workspace=DEFAULT + (rows + 2 * hidden.shape[1]) * len(weight))


def speed(heads: Sequence[Case], inputs: linear_logp.Inputs, baseline: str) -> Study:
    cases = [head | {"dtype": "bfloat16", "pass": kind} for kind in (FORWARD, TRAINING) for head in heads]
    return linear_logp.head_study(SPEED, cases, inputs, baseline)


def error(heads: Sequence[Case], inputs: linear_logp.Inputs) -> Study:
    cases = [head | {"dtype": "bfloat16", "pass": TRAINING} for head in heads]
    return dataclasses.replace(linear_logp.head_study(ERROR, cases, inputs, "eager", entropy=True), timed=False)


def peaked(plan: linear_logp.Plan) -> Study:
    return speed([head | {"softmax": softmaxes.PEAKED} for head in plan.largest], softmaxes.inputs, plan.baseline)


def hard(plan: linear_logp.Plan) -> Study:
    head = plan.main | {"tokens": min(plan.main["tokens"], HARD_TOKENS)}
    return error([head | {"softmax": name} for name in (softmaxes.PEAKED, *softmaxes.HARD)], softmaxes.inputs)
