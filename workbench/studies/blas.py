"""Runs a contender's products on a named library: cuBLAS or cuBLASLt, which on ROCm are hipBLAS and hipBLASLt."""

import warnings
from typing import Any

import torch

from workbench.measure.study import Contender, note
from workbench.studies import peers

BLAS, BLASLT = "cublas", "cublaslt"
FELL_BACK = "fell back to BLAS"


def on(library: str, function: Contender) -> Contender:
    """torch falls back to BLAS on a card where it does not trust BLASLt, and, with a warning, where a call fails."""

    def contender(*arguments: Any, **options: Any) -> Any:
        if library == BLASLT:
            peers.need_gpu(arguments[0])
        if not arguments[0].is_cuda:
            return function(*arguments, **options)
        prefer = torch.backends.cuda.preferred_blas_library
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            before = prefer()
            try:
                granted = str(prefer(library)).lower()
                result = function(*arguments, **options)
            finally:
                prefer(before)
        if not granted.endswith(library):
            note(f"{FELL_BACK}: torch does not use BLASLt on this card")
        elif any("cublaslt error" in str(warning.message) for warning in caught):
            note(f"{FELL_BACK} where BLASLt failed")
        return result

    return contender
