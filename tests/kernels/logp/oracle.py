"""Back ends to test, inputs for them, and the comparison of every element with fp64."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from workbench.kernels.logp import reference
from workbench.kernels.logp.dispatch import is_hopper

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


def _param(backend, device, dtype):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    if backend == "hopper":
        marks.append(pytest.mark.skipif(GPU and not HOPPER, reason="needs Hopper"))
    if (backend, device) == ("triton", "cpu"):
        marks.append(pytest.mark.skipif(GPU, reason="the interpreter stands in only where there is no GPU"))
    return pytest.param(Path(backend, device, dtype), marks=marks, id=f"{backend}-{device}-{str(dtype)[6:]}")


# The interpreter rounds bf16 wrongly, so there fp32 takes the path that keeps the exponentials.
CPU_PATHS = [_param("torch", "cpu", fp32), _param("torch", "cpu", bf16), _param("triton", "cpu", fp32)]
GPU_PATHS = [_param("hopper", "cuda", bf16), _param("triton", "cuda", bf16)]
OTHER_TYPES = [_param("triton", "cpu", fp16), _param("hopper", "cuda", fp16), _param("triton", "cuda", fp32)]
each_path = pytest.mark.parametrize("path", CPU_PATHS + GPU_PATHS)
each_type = pytest.mark.parametrize("path", CPU_PATHS + GPU_PATHS + OTHER_TYPES)
each_gpu_path = pytest.mark.parametrize("path", GPU_PATHS)
# Recomputed in blocks of rows and columns, and kept whole.
each_workspace = pytest.mark.parametrize("workspace", [0, 1 << 30], ids=["recomputed", "kept"])


def upstream(target):
    """Differs by token, with zeros and both signs."""
    return torch.randn(target.shape, device=target.device) * (torch.rand(target.shape, device=target.device) > 0.2)


def leaves(*tensors):
    return [None if t is None else t.detach().requires_grad_() for t in tensors]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_within(actual, expected, bound):
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    excess = ((actual.double() - expected).abs() / bound).masked_fill(same, 0).nan_to_num(torch.inf)
    assert actual.shape == expected.shape
    assert (excess <= 1).all(), f"{int((excess > 1).sum())} elements are off, by up to {excess.max():.3g} of the bound"


def assert_right(path, x, weight, target, bias=None, *, call=None, atol=1e-4, **options):
    """Checks the results and all gradients of `linear_logp`, or of `logp` where weight is None."""
    x, weight, bias = leaves(x, weight, bias)
    if weight is None:
        results = as_tuple((call or wb.logp)(x, target, backend=path.backend, **options))
        z = x.double()
    else:
        results = as_tuple((call or wb.linear_logp)(x, weight, target, bias, backend=path.backend, **options))
        z = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    (z,) = leaves(z)
    exact = as_tuple(reference.logp(z, target, **{k: v for k, v in options.items() if k not in ("workspace", "check")}))
    for result, expected in zip(results, exact, strict=True):
        assert result.dtype == fp32
        assert_within(result, expected, atol + 2e-6 * expected.abs())

    # Each gradient is a sum of terms, each rounded at most four times: the bound is on the sum of their sizes.
    grads = [upstream(target) for _ in results]
    torch.autograd.backward(results, grads)
    terms = [torch.autograd.grad(e, z, g.double(), retain_graph=True)[0] for e, g in zip(exact, grads, strict=True)]
    of_z, size = sum(terms), sum(term.abs() for term in terms)
    if len(terms) == 2:  # log p + entropy can cancel, and then its error is relative to p
        size = size + torch.autograd.grad(exact[0], z, grads[1].double())[0].abs()
    info = torch.finfo(path.dtype)
    error = size * (2 * info.eps + 2 * atol) + max(info.tiny * info.eps, 1e-14)
    if weight is None:
        return assert_within(x.grad, of_z, error)
    of_z, error, rows = of_z.flatten(0, -2), error.flatten(0, -2), x.detach().double().flatten(0, -2)
    floor = info.tiny * info.eps
    assert_within(x.grad.flatten(0, -2), of_z @ weight.double(), error @ weight.double().abs() + floor)
    assert_within(weight.grad, of_z.T @ rows, error.T @ rows.abs() + floor)
    if bias is not None:
        assert_within(bias.grad, of_z.sum(0), error.sum(0) + floor)
