"""Functions that were defined in a notebook's cells reach the worker."""

import pytest
import torch

from tests.races import each_device, notebook
from workbench.measure import shipping
from workbench.report.record import read
from workbench.studies.render import render

DEFINE = """
import torch, triton, triton.language as tl, workbench as wb

FACTOR = tl.constexpr(2.0)

@triton.jit
def scale(x):
    return x * FACTOR

@triton.jit(do_not_specialize=["n"])
def double(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, scale(tl.load(x + i, i < n)), i < n)

def launch(kernel, x, **options):
    out = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), **options)
    return out

configs = [triton.Config({"BLOCK": block}) for block in (256, 512)]
tuned = triton.autotune(configs, ["n"], do_bench=None if device == "cuda" else lambda call, quantiles: [1.0])(double)
guessed = triton.heuristics({"BLOCK": lambda arguments: 128})(double)

@torch.compile(fullgraph=True)
def compiled(x):
    return x + x if torch.compiler.is_compiling() else x

class Twice(torch.nn.Module):
    def forward(self, x):
        return x + x if torch.compiler.is_compiling() else x

class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return launch(double, x, BLOCK=64)

contenders = {
    "jit": lambda x: launch(double, x, BLOCK=256),
    "autotuned": lambda x: launch(tuned, x),
    "heuristics": lambda x: launch(guessed, x),
    "function": Doubling.apply,
    "compiled": compiled,
    "calls compiled": lambda x: compiled(x),
    "module": torch.compile(Twice(), backend="aot_eager"),
}
x = torch.randn(1000, device=device)
assert all(torch.equal(contender(x), 2 * x) for contender in contenders.values())  # tried first, as users do
wb.race(contenders, (x,), reference=lambda x: 2 * x, seconds=0.01)
"""
REDEFINE = """
@triton.jit
def scale(x):
    return x * 3

wb.race({"jit": contenders["jit"]}, (x,), reference=lambda x: 2 * x, seconds=0.01)
"""


@each_device
def test_kernels_from_cells(device, tmp_path):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter stands in only where there is no GPU")
    source = notebook(tmp_path / "mine.ipynb", DEFINE, REDEFINE, parameters="device = None")
    *defined, redefined = read(render(source, {"device": device}, tmp_path / "out", html=False))["rows"]
    assert [(row["status"], row.get("reason")) for row in defined] == [("ok", None)] * 7
    assert (redefined["study"], redefined["status"]) == ("race 2", "wrong")


def test_a_compiled_function_keeps_its_settings():
    def breaks(x):
        torch._dynamo.graph_break()
        return x + 1

    assert shipping.loads(shipping.dumps(torch.compile(breaks, backend="eager")))(torch.ones(1)) == 2
    with pytest.raises(torch._dynamo.exc.Unsupported):
        shipping.loads(shipping.dumps(torch.compile(breaks, backend="eager", fullgraph=True)))(torch.ones(1))
    compiled = torch.compile(breaks, options={"max_autotune": True}, dynamic=False)
    assert shipping.loads(shipping.dumps(compiled)).get_compiler_config()["max_autotune"] is True


def test_a_function_may_use_torchs_settings():
    def precision():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.enabled

    assert shipping.loads(shipping.dumps(precision))() == precision()
