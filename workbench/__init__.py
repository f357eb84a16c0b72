"""Fast kernels for training and serving language models, and the workbench that judges them."""

import importlib
from typing import TYPE_CHECKING, Any

from workbench.kernels.attention import prefill_attention
from workbench.kernels.fp8 import fp8_gemm, quantize_fp8
from workbench.kernels.logp import linear_logp, logp
from workbench.kernels.sampling import Sample, linear_sample, sample

if TYPE_CHECKING:
    from workbench.kernels.causal_lm import token_logp
    from workbench.studies.race import race

__all__ = [
    "Sample",
    "fp8_gemm",
    "linear_logp",
    "linear_sample",
    "logp",
    "prefill_attention",
    "quantize_fp8",
    "race",
    "sample",
    "token_logp",
]


def __getattr__(name: str) -> Any:
    """These load on first use, so that a trainer imports neither pandas nor matplotlib, nor torch's compiler."""
    if name == "token_logp":
        return importlib.import_module("workbench.kernels.causal_lm").token_logp
    if name == "race":
        return importlib.import_module("workbench.studies.race").race
    if name == "testing":
        return importlib.import_module("workbench.testing")
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")
