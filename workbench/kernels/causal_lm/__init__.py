"""`linear_logp` as the head of a transformers causal language model."""

from workbench.kernels.causal_lm.api import token_logp

__all__ = ["token_logp"]
