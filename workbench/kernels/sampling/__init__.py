"""Draws tokens under top-k, top-p and min-p, with the log-probabilities and the kept set that a trainer needs."""

from workbench.kernels.sampling.api import linear_sample, sample
from workbench.kernels.sampling.problem import Sample

__all__ = ["Sample", "linear_sample", "sample"]
