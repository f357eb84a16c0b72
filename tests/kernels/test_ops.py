"""The custom ops keep to what they declare, which nothing checks when they run."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.kernels.test_soak import bits, each_op, kinds
from workbench.kernels import backends
from workbench.measure.trial import tensors
from workbench.studies.sweep.races import OPS


@pytest.fixture(autouse=True)
def as_when_traced(monkeypatch):
    monkeypatch.setattr(backends, "needs_dispatcher", lambda *_: True)


class Declared(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        if op.namespace == "workbench":
            self.calls += 1
            given, new = ([t.untyped_storage()._cdata for t in tensors(each)] for each in (args, results))
            assert len(set(new) - set(given)) == len(new), f"{op} returns an alias"
            with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
                fakes = op(*args, **kwargs or {})
            real, fake = ([(t.shape, t.stride(), t.dtype) for t in tensors(each)] for each in (results, fakes))
            assert real == fake
        return results


@each_op
def test_results_are_new_and_laid_out_as_the_fake_ones(name):
    for kind in kinds(name, 4):
        case = kind | {"rows": 3}
        inputs = OPS[name].inputs(case, torch.device("cpu"))
        with Declared() as mode:
            bits(name, case, "torch", inputs)
        assert mode.calls == 1 + (case.get("pass") == "forward+backward")


def test_an_op_with_no_gradient_records_none():
    x, scales = torch.randn(4, 128, requires_grad=True), torch.ones(4, 1, requires_grad=True)
    q, own_scales = wb.quantize_fp8(x)
    results = q, own_scales, wb.fp8_gemm(q, scales, q, scales), wb.sample(x), wb.linear_sample(x, x)
    assert not any(t.requires_grad for t in tensors(results))


def test_a_second_derivative_is_refused():
    logits = torch.randn(4, 9, requires_grad=True)
    loss = wb.logp(logits, torch.zeros(4, dtype=torch.int64)).exp().sum()
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.square().sum().backward()


def test_autograd_notices_a_saved_tensor_that_a_product_overwrote():
    out, operand = torch.ones(4, 4), wb.quantize_fp8(torch.ones(4, 128))
    loss = (torch.ones(4, requires_grad=True) * out).sum()
    wb.fp8_gemm(*operand, *operand, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_module_that_defines_an_op_can_be_reloaded():
    script = """if True:
        import importlib, torch, workbench as wb
        importlib.reload(wb.kernels.fp8.dispatch)
        print(wb.quantize_fp8(torch.ones(3, 256, device="meta"))[1].shape)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "torch.Size([3, 2])\n"
