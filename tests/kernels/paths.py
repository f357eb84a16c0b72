"""The back ends to test, inputs for them, and the comparison of every element."""

from typing import NamedTuple

import pytest
import torch

from workbench.kernels.backends import is_hopper

GPU = torch.cuda.is_available()
HOPPER = GPU and is_hopper(torch.device("cuda", 0))
bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32


class Path(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype

    def head(self, rows=150, depth=192, vocab=1100, std=3.0):
        """hidden, weight, target. The first target is the last token, and the second the first."""
        hidden = torch.randn(rows, depth, device=self.device).to(self.dtype)
        weight = torch.empty(vocab, depth, device=self.device, dtype=self.dtype).normal_(0, std / depth**0.5)
        return hidden, weight, self.targets(rows, vocab)

    def logits(self, rows=9, vocab=9000):
        return self.randn(rows, vocab) * 3, self.targets(rows, vocab)

    def targets(self, rows, vocab):
        target = torch.randint(vocab, (rows,), device=self.device)
        target[:1], target[1:2] = vocab - 1, 0
        return target

    def randn(self, *shape):
        return torch.randn(*shape, device=self.device, dtype=self.dtype)


def param(backend, device, dtype):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    if backend == "hopper":
        marks.append(pytest.mark.skipif(GPU and not HOPPER, reason="needs Hopper"))
    if (backend, device) == ("triton", "cpu"):
        marks.append(pytest.mark.skipif(GPU, reason="the interpreter stands in only where there is no GPU"))
    return pytest.param(Path(backend, device, dtype), marks=marks, id=f"{backend}-{device}-{str(dtype)[6:]}")


# The interpreter rounds bf16 wrongly, so there fp32 takes the path that keeps the exponentials.
CPU_PATHS = [param("torch", "cpu", fp32), param("torch", "cpu", bf16), param("triton", "cpu", fp32)]
GPU_PATHS = [param("hopper", "cuda", bf16), param("triton", "cuda", bf16)]
OTHER_TYPES = [param("triton", "cpu", fp16), param("hopper", "cuda", fp16), param("triton", "cuda", fp32)]
each_path = pytest.mark.parametrize("path", CPU_PATHS + GPU_PATHS)
each_type = pytest.mark.parametrize("path", CPU_PATHS + GPU_PATHS + OTHER_TYPES)
each_gpu_path = pytest.mark.parametrize("path", GPU_PATHS)


def compiled(function, path):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="inductor" if path.device == "cuda" else "aot_eager")


def assert_within(actual, expected, bound):
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    excess = ((actual.double() - expected).abs() / bound).masked_fill(same, 0).nan_to_num(torch.inf)
    assert actual.shape == expected.shape
    assert (excess <= 1).all(), f"{int((excess > 1).sum())} elements are off, by up to {excess.max():.3g} of the bound"
