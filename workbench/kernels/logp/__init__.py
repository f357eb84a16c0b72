"""Log-probabilities of chosen tokens, from logits or straight from hidden states."""

from workbench.kernels.logp.api import linear_logp, logp

__all__ = ["linear_logp", "logp"]
