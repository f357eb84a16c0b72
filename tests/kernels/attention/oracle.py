"""Attention in fp64, from how often each query counts each key, and every way of computing it."""

import functools
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import workbench as wb
from tests.kernels import paths
from tests.kernels.paths import assert_within, fp32
from workbench.kernels.attention import dispatch, ladder, pipeline
from workbench.kernels.attention.checks import checked


def exact(
    q, kv, sinks=None, *, window=128, compressed=None, ratio=None, indices=None, mask=None, position=None, scale=None
):
    """The result, and the weighted mean of the values' sizes, which rounding errors are relative to."""
    count, _, dim = q.shape
    start = len(kv) - count if position is None else position
    at = torch.arange(start, start + count, device=q.device)[:, None]
    key_at = torch.arange(start + count - len(kv), start + count, device=q.device)
    keys, bias = kv.double(), ((key_at <= at) & (key_at > at - (window or 1 << 40))).double().log()
    if compressed is not None:
        rows = torch.arange(len(compressed), device=q.device)
        times = (rows < (at + 1) // ratio).double()
        if indices is not None:
            times *= torch.stack([(listed[:, None] == rows).sum(0) for listed in indices])
        keys = torch.cat([keys, compressed.double()])
        bias = torch.cat([bias, times.log() + (0 if mask is None else mask.double())], 1)
    scores = q.double() @ keys.T * (dim**-0.5 if scale is None else scale) + bias[:, None]
    total = scores.logsumexp(-1, keepdim=True)
    weights = (scores - (total if sinks is None else total.logaddexp(sinks.double()[:, None]))).exp()
    return weights @ keys, weights @ keys.abs()


def assert_right(out, *inputs, slack=1, **options):
    """In 16 bits, the weights and the result are each rounded once."""
    expected, size = exact(*inputs, **options)
    assert out.dtype == inputs[0].dtype and out.device == inputs[0].device
    kind = torch.finfo(out.dtype)
    assert_within(out, expected, size * (kind.eps + 1e-5 * slack) + kind.tiny / 16)


class Way(NamedTuple):
    """A back end, or a rung of the ladder."""

    attend: object
    device: str
    dtype: torch.dtype

    @property
    def tokens(self):
        """On a GPU, enough for every block to take several."""
        return 700 if self.device == "cuda" else 7

    def randn(self, *shape):
        return torch.randn(*shape, device=self.device).to(self.dtype)

    def inputs(self, tokens=None, history=150, heads=5, dim=64):
        tokens = self.tokens if tokens is None else tokens
        return self.randn(tokens, heads, dim), self.randn(tokens + history, dim), self.randn(heads).float()

    def indices(self, tokens, listed, rows):
        """With some that are negative, beyond the rows, or repeated."""
        return torch.randint(-rows // 8, rows + rows // 8, (tokens, listed), device=self.device, dtype=torch.int32)

    def check(self, *inputs, slack=1, **options):
        out = self.attend(*inputs, **options)
        assert_right(out, *inputs, slack=slack, **options)
        return out


def _backend(param):
    backend, device, dtype = param.values[0]
    way = Way(functools.partial(wb.prefill_attention, backend=backend), device, dtype)
    return pytest.param(way, marks=param.marks, id=param.id)


def _apart(param):
    """With few heads too, a program takes one query."""

    def attend(*inputs, **options):
        with mock.patch.object(dispatch, "_shares_keys", return_value=False):
            return wb.prefill_attention(*inputs, **options, backend="triton")

    return pytest.param(Way(attend, *param.values[0][1:]), marks=param.marks, id=f"{param.id}-apart")


def _rung(attend, device, name):
    way = Way(lambda *inputs, **options: attend(checked(*inputs, **options)), device, fp32)
    return pytest.param(way, marks=[pytest.mark.gpu] * (device == "cuda"), id=name)


BACKENDS = [_backend(param) for param in paths.CPU_PATHS + paths.GPU_PATHS + paths.OTHER_TYPES]
RUNGS = [_rung(functools.partial(ladder.attend, r), "cuda", f"rung{r.number}{'-fp64' * r.fp64}") for r in ladder.RUNGS]
PIPELINES = [
    _rung(functools.partial(pipeline.attend, queries=n), d, f"rung4-{d}") for d, n in (("cpu", 3), ("cuda", 256))
]
APART = [_apart(paths.param("triton", "cpu", paths.fp16)), _apart(paths.param("triton", "cuda", paths.bf16))]
each_way = pytest.mark.parametrize("way", BACKENDS + APART + RUNGS + PIPELINES)
each_kernel = pytest.mark.parametrize("way", BACKENDS + APART + RUNGS)
each_backend = pytest.mark.parametrize("way", BACKENDS)
each_gpu_backend = pytest.mark.parametrize("way", [_backend(param) for param in paths.GPU_PATHS])
