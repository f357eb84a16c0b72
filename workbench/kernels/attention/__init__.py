"""DeepSeek-V4's prefill attention: many heads over one shared head of keys and values."""

from workbench.kernels.attention.api import prefill_attention

__all__ = ["prefill_attention"]
