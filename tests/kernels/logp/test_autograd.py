"""The other ways in: autocast, torch.compile, CUDA graphs, streams."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.kernels.logp.oracle import assert_right, each_workspace, leaves, upstream
from tests.kernels.paths import Path, assert_within, compiled, each_gpu_path, each_path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_casts_as_linear_does(device):
    hidden, weight, target = Path(None, device, torch.float32).head()
    inputs, cast = leaves(hidden.half(), weight), leaves(hidden.half().bfloat16(), weight.bfloat16())
    with torch.autocast(device, torch.bfloat16):
        logp = wb.linear_logp(*inputs, target)
        logp.sum().backward()
    expected = wb.linear_logp(*cast, target)
    expected.sum().backward()
    assert torch.equal(logp, expected)
    assert all(torch.equal(a.grad, b.grad.to(a.dtype)) for a, b in zip(inputs, cast, strict=True))


@pytest.mark.gpu
def test_tf32_follows_torchs_setting():
    hidden, weight, target = Path(None, "cuda", torch.float32).head()
    exact = -F.cross_entropy(hidden.double() @ weight.double().T, target, reduction="none")
    assert_within(wb.linear_logp(hidden, weight, target), exact, 2e-5)
    torch.set_float32_matmul_precision("high")
    try:
        error = (wb.linear_logp(hidden, weight, target) - exact).abs().max()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1e-4 < error < 0.05 or torch.version.hip


@each_path
@each_workspace
@pytest.mark.parametrize("entropy", [False, True], ids=["logp", "entropy"])
def test_compiled_linear_logp(path, workspace, entropy):
    hidden, weight, target = path.head(rows=300)
    target[50:] = -100
    options = {"temperature": 0.8, "entropy": entropy, "workspace": workspace}
    assert_right(path, hidden, weight, target, path.randn(len(weight)), call=compiled(wb.linear_logp, path), **options)


@each_path
def test_compiled_logp(path):
    logits, target = path.logits()
    temperature = torch.rand(len(target), device=path.device) + 0.5
    function = compiled(wb.logp, path)
    assert_right(path, logits, None, target, call=function, temperature=temperature, softcap=20.0, entropy=True)
    assert function(logits, target + 9000, backend=path.backend).isnan().all()


@each_path
def test_a_compiled_graph_serves_every_row_count(path):
    function = compiled(lambda *inputs: wb.linear_logp(*inputs, workspace=1 << 19, backend=path.backend), path)
    hidden, weight, target = path.head(rows=300)
    for rows in 10, 20, 33, 300, 2:  # the second call goes dynamic; only 300 rows outgrow the workspace
        inputs = leaves(hidden[:rows].clone(), weight)
        with torch.compiler.set_stance("default" if rows in (10, 20) else "fail_on_recompile"):
            logp = function(*inputs, target[:rows].clone())
        logp.sum().backward()
        assert torch.equal(logp, wb.linear_logp(*inputs, target[:rows], backend=path.backend))


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_tensors_without_memory_get_shapes(mode):
    with mode():
        hidden, weight = leaves(torch.empty(2, 5, 8), torch.empty(100, 8))
        logp = wb.linear_logp(hidden, weight, torch.zeros(2, 5, dtype=torch.int64))
        logp.sum().backward()
    assert (logp.shape, hidden.grad.shape, weight.grad.shape) == ((2, 5), (2, 5, 8), (100, 8))


@pytest.mark.gpu
def test_compiled_into_cuda_graphs():
    path = Path(None, "cuda", torch.bfloat16)
    function = torch.compile(wb.linear_logp, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # a warm-up, a capture, then replays
        torch.compiler.cudagraph_mark_step_begin()
        assert_right(path, *path.head(), call=function)


@each_path
def test_under_checkpointing_and_inference_mode(path):
    hidden, weight, target = path.head()
    inputs = leaves(hidden, weight)
    plain = wb.linear_logp(*inputs, target, backend=path.backend)
    again = checkpoint(wb.linear_logp, *inputs, target, backend=path.backend, use_reentrant=False)
    assert all(map(torch.equal, torch.autograd.grad(plain.sum(), inputs), torch.autograd.grad(again.sum(), inputs)))
    with torch.inference_mode():
        assert torch.equal(wb.linear_logp(*inputs, target, backend=path.backend), plain)


@each_path
def test_inputs_are_not_modified_and_the_result_may_be(path):
    hidden, weight, target = path.head()
    inputs, copies = leaves(hidden, weight), [t.clone() for t in (hidden, weight, target)]
    expected = torch.autograd.grad(wb.linear_logp(*inputs, target, backend=path.backend).sum() * 2, inputs)
    gradients = torch.autograd.grad(wb.linear_logp(*inputs, target, backend=path.backend).mul_(2).sum(), inputs)
    assert all(map(torch.equal, (hidden, weight, target, *gradients), (*copies, *expected)))


@each_gpu_path
@each_workspace
def test_a_cuda_graph_follows_its_inputs(path, workspace):
    hidden, weight, target = path.head(rows=600)
    grad = upstream(target)

    def step():
        inputs = leaves(hidden, weight)
        logp = wb.linear_logp(*inputs, target, workspace=workspace, backend=path.backend)
        return logp.detach(), wb.logp(hidden, target % 100), *torch.autograd.grad(logp, inputs, grad)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for ignored in slice(0, 0), slice(100, 500), slice(None):
        hidden.normal_()
        target[ignored] = -100
        graph.replay()
        for actual, expected in zip(replayed, step(), strict=True):
            assert_within(actual, expected, expected.abs() / 100 + 1e-3)
    target[3] = 5000
    graph.replay()
    assert replayed[0][3].isnan()


@each_gpu_path
def test_without_checks_the_forward_pass_does_not_wait_and_keeps_to_its_stream(path):
    hidden, weight, target = path.head()
    hidden, weight = leaves(hidden, weight)
    expected = wb.linear_logp(hidden, weight, target, backend=path.backend), wb.logp(hidden, target % 100)
    late, small, stream = torch.zeros_like(hidden, requires_grad=True), target % 100, torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for cycles in 1, 2_000_000_000:  # the first round fills this stream's allocator
            torch.cuda.synchronize()
            late.data.zero_()
            torch.cuda._sleep(cycles)
            late.data.copy_(hidden.data)
            logp = wb.linear_logp(late, weight, target, check=False, backend=path.backend).detach()
            results = logp, wb.logp(late, small, check=False).detach()
        assert not stream.query()
    stream.synchronize()
    assert all(map(torch.equal, results, expected))
