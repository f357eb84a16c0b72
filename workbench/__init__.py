"""Fast kernels for training and serving language models, and the workbench that judges them."""

from workbench.kernels.logp import linear_logp, logp

__all__ = ["linear_logp", "logp"]
