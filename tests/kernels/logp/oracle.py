"""The comparison of log-probabilities and their gradients with fp64."""

import math

import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from tests.kernels.paths import assert_within, bf16, fp32
from workbench.kernels.logp import reference
from workbench.studies import softmaxes

fp64 = torch.float64
# Recomputed in blocks of rows and columns, and kept whole.
each_workspace = pytest.mark.parametrize("workspace", [0, 1 << 30], ids=["recomputed", "kept"])


def upstream(target):
    """Differs by token, with zeros and both signs."""
    return torch.randn(target.shape, device=target.device) * (torch.rand(target.shape, device=target.device) > 0.2)


def leaves(*tensors):
    return [None if t is None else t.detach().requires_grad_() for t in tensors]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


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


def shaped(path, softmax=softmaxes.PEAKED, rows=None, depth=None, vocab=None):
    """hidden, weight and target, with values that bf16 holds. The interpreter gets small ones."""
    sizes = (
        (300, 512, 32_771) if path.device == "cuda" else (64, 256, 8195) if path.backend == "torch" else (8, 64, 3001)
    )
    tokens, hidden, vocab = (given or size for given, size in zip((rows, depth, vocab), sizes, strict=True))
    case = {"tokens": tokens, "hidden": hidden, "vocab": vocab, "dtype": "bfloat16", "softmax": softmax}
    hidden, weight, target = softmaxes.inputs(case, torch.device(path.device))
    return hidden.to(path.dtype), weight.to(path.dtype), target


def assert_screened(path, share, hidden, weight, target, bias=None, *, call=wb.linear_logp, workspace=None, **options):
    """Each screened result and gradient has at most this share of eager bf16's rms error, beside its own rounding."""
    grads = [upstream(target) for _ in range(1 + options.get("entropy", False))]

    def results(function, *head, **more):
        inputs = leaves(*head)
        scores = as_tuple(function(*inputs[:2], target, inputs[2], **options, **more))
        torch.autograd.backward(scores, [grad.to(score.dtype) for grad, score in zip(grads, scores, strict=True)])
        return *(score.detach() for score in scores), *(x.grad for x in inputs if x is not None)

    ours = results(call, hidden, weight, bias, precision="screened", workspace=workspace, backend=path.backend)
    head = hidden.masked_fill(target[..., None] == -100, 0), weight, bias
    exact, eager = (results(reference.linear_logp, *(x if x is None else x.to(t) for x in head)) for t in (fp64, bf16))
    errors = [
        [float((x - truth).norm()) for x in (a, b, truth.to(a.dtype))]
        for a, b, truth in zip(ours, eager, exact, strict=True)
    ]
    assert all(a <= math.hypot(share * b, 1.5 * rounding) + 1e-5 for a, b, rounding in errors), errors
