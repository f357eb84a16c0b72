"""Graphs, torch.compile, streams, and bad arguments."""

import pytest
import torch

import workbench as wb
from tests.kernels.fp8.oracle import assert_right, each_gpu_path, each_path, operands
from tests.kernels.paths import bf16, compiled, fp16, fp32, param
from workbench.kernels.fp8 import portable


def layer(path, power_of_two=False):
    def forward(x, weight, out=None):
        a, b = (wb.quantize_fp8(t, power_of_two=power_of_two) for t in (x, weight))
        return wb.fp8_gemm(*a, *b, out=out, out_dtype=path.dtype, accumulate=out is not None, backend=path.backend)

    return forward


@each_path
@pytest.mark.parametrize("power_of_two", [False, True])
def test_torch_compile_gives_the_eager_result_for_any_row_count(path, power_of_two):
    eager, weight = layer(path, power_of_two), path.randn(136, 300).requires_grad_()
    fast = compiled(eager, path)
    for rows in 5, 70, 33:
        x, out = path.randn(rows, 300), path.randn(rows, 136)
        assert torch.equal(fast(x, weight), eager(x, weight))
        expected = eager(x, weight, out.clone())
        assert torch.equal(fast(x, weight, out), expected) and torch.equal(out, expected)


def test_inductor_accumulates_with_scales_in_e8m0():
    inputs, out = operands(5, 8, 256, "cpu", dtype=torch.float8_e8m0fnu), torch.ones(5, 8)
    torch.compile(lambda *x: wb.fp8_gemm(*x, out=out, accumulate=True), fullgraph=True)(*inputs)
    assert_right(out, *inputs, before=1)


@each_gpu_path
@pytest.mark.parametrize("rows", [5, 4096])
def test_a_graph_on_another_stream_follows_its_inputs(path, rows):
    forward, x, weight = layer(path, True), path.randn(rows, 2048), path.randn(4096, 2048)
    forward(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = forward(x, weight)
    x.normal_()
    graph.replay()
    assert torch.equal(result, forward(x, weight))


@pytest.mark.parametrize("path", [param("triton", "cuda", fp32)])
@pytest.mark.parametrize("rows", [7, 300])
def test_a_card_without_fp8(path, rows, monkeypatch):
    monkeypatch.setattr(portable, "card", lambda device: ("fp16", 3))
    inputs = operands(rows, 264, 656, "cuda")
    assert_right(wb.fp8_gemm(*inputs, out_dtype=fp32, backend="triton"), *inputs)


def test_autocast_changes_nothing():
    inputs = operands(5, 8, 256, "cpu")
    with torch.autocast("cpu", bf16):
        assert_right(wb.fp8_gemm(*inputs, out_dtype=fp32), *inputs)


def test_meta_tensors_give_shapes():
    a = wb.quantize_fp8(torch.empty(5, 300, device="meta"))
    b = wb.quantize_fp8(torch.empty(200, 300, device="meta"), (128, 128), power_of_two=True)
    assert (a[1].shape, b[1].shape, wb.fp8_gemm(*a, *b).shape) == ((5, 3), (2, 3), (5, 200))


@each_path
def test_a_backward_pass_notices_that_out_was_overwritten(path):
    out, factor = path.randn(5, 8), path.randn(5, 8).requires_grad_()
    product = out * factor
    wb.fp8_gemm(*operands(5, 8, 128, path.device), out=out, backend=path.backend)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.sum().backward()


GOOD = dict(zip(("a", "a_scales", "b", "b_scales"), operands(4, 200, 256, "cpu"), strict=True))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": GOOD["a"].float()}, TypeError, "a must be torch.float8_e4m3fn, got torch.float32"),
        ({"b": GOOD["b"].view(torch.float8_e5m2)}, TypeError, "b must be torch.float8_e4m3fn"),
        ({"a": GOOD["a"][None]}, ValueError, r"a must have shape \(rows, K\), got \(1, 4, 256\)"),
        ({"b": GOOD["b"].T}, ValueError, r"b must have shape \(N, 256\).*got \(256, 200\)"),
        ({"b": GOOD["b"].to("meta")}, ValueError, "b must be on cpu"),
        ({"a_scales": 1.0}, TypeError, "a_scales must be a tensor"),
        ({"a_scales": GOOD["a_scales"].half()}, TypeError, "a_scales must be .*got torch.float16"),
        ({"a_scales": GOOD["a_scales"][:1]}, ValueError, r"a_scales must have shape \(4, 2\)"),
        ({"b_scales": GOOD["b_scales"].T}, ValueError, r"\(200, 2\) \(groupwise\) or \(2, 2\) \(blockwise\)"),
        ({"out_dtype": fp16}, TypeError, "out_dtype must be"),
        ({"out": torch.zeros(4, 200, dtype=fp16)}, TypeError, "out must be"),
        ({"out": torch.zeros(4, 200, dtype=bf16), "out_dtype": fp32}, TypeError, "out must be torch.float32"),
        ({"out": torch.zeros(200, 4)}, ValueError, r"out must have shape \(4, 200\)"),
        ({"out": torch.zeros(200).expand(4, 200)}, ValueError, "out must not overlap"),
        ({"out": torch.zeros(4, 200, requires_grad=True)}, ValueError, "out must not require a gradient"),
        ({"accumulate": True}, ValueError, "out must be a tensor"),
        ({"accumulate": "no"}, TypeError, "accumulate must be True or False"),
        ({"backend": "cuda"}, ValueError, "backend must be"),
        ({"backend": "hopper"}, ValueError, "needs a Hopper GPU"),
    ],
)
def test_fp8_gemm_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        wb.fp8_gemm(**GOOD | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(4, 8).long()}, TypeError, "x must be"),
        ({"x": torch.zeros(8)}, ValueError, r"x must have shape \(rows, K\)"),
        ({"x": torch.zeros(1).expand(1 << 31, 1)}, ValueError, "at most"),
        ({"block": 128}, ValueError, "block must be"),
        ({"block": (128, 1)}, ValueError, r"block must be \(1, 128\) or \(128, 128\), got \(128, 1\)"),
        ({"power_of_two": "false"}, TypeError, "power_of_two must be True or False"),
    ],
)
def test_quantize_fp8_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        wb.quantize_fp8(**{"x": torch.zeros(4, 8)} | change)
