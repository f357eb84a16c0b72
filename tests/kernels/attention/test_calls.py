"""Graphs, torch.compile, autograd, autocast, and bad arguments."""

import pytest
import torch

import workbench as wb
from tests.kernels.attention.oracle import assert_right, each_backend, each_gpu_backend
from tests.kernels.paths import bf16, compiled


@each_backend
def test_torch_compile_gives_the_eager_result_for_any_length(way):
    def eager(q, kv, sinks, rows, indices, position):
        return way.attend(q, kv, sinks, compressed=rows, ratio=4, indices=indices, position=position)

    fast = compiled(eager, way)
    for step, tokens in enumerate([5, 9, 3, 6]):
        q, kv, sinks = way.inputs(tokens, history=20 + tokens)
        arguments = q, kv, sinks.requires_grad_(), way.randn(30 + tokens, 64), way.indices(tokens, 8, 30), 90 + step
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            assert torch.equal(fast(*arguments), eager(*arguments))


@each_gpu_backend
def test_a_graph_on_another_stream_follows_its_inputs(way):
    inputs = way.inputs()
    options = {
        "compressed": way.randn(200, 64),
        "ratio": 4,
        "position": 150,
        "indices": way.indices(way.tokens, 90, 200),
    }
    way.attend(*inputs, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = way.attend(*inputs, **options)
    inputs[0].normal_(), options["indices"].random_(200)
    graph.replay()
    assert_right(out, *inputs, **options)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(f, fullgraph=True)], ids=["eager", "compiled"])
@pytest.mark.parametrize("trained", range(3))
def test_a_backward_pass_raises(wrap, trained):
    inputs = [torch.randn(3, 2, 8), torch.randn(3, 8), torch.randn(2)]
    inputs[trained].requires_grad_()
    out = wrap(wb.prefill_attention)(*inputs)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


def test_autocast_casts_the_queries_and_keys():
    q, kv, rows, sinks = torch.randn(9, 2, 8), torch.randn(9, 8).bfloat16(), torch.randn(2, 8), torch.randn(2)
    with torch.autocast("cpu", bf16):
        out = wb.prefill_attention(q, kv, sinks, compressed=rows, ratio=4)
    assert torch.equal(out, wb.prefill_attention(q.bfloat16(), kv, sinks, compressed=rows.bfloat16(), ratio=4))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 64), (bf16, 100), (bf16, 3)])
def test_what_the_hopper_kernel_cannot_take_goes_to_triton(dtype, dim):
    inputs = [torch.randn(*shape, dim, device="cuda", dtype=dtype) for shape in ((200, 3), (200,))]
    assert_right(wb.prefill_attention(*inputs), *inputs)
    with pytest.raises(ValueError, match="backend 'hopper' needs"):
        wb.prefill_attention(*inputs, backend="hopper")


ROWS = {"compressed": torch.zeros(2, 8), "ratio": 4}


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"q": torch.zeros(1, 6, 2, 8)}, ValueError, r"q must have shape \(tokens, heads, D\) of one sequence"),
        ({"q": torch.zeros(6, 2, 520)}, ValueError, "D from 1 to 512"),
        ({"q": torch.zeros(6, 2, 8).double()}, TypeError, "q must be"),
        ({"q": None}, TypeError, "q must be a tensor"),
        ({"kv": torch.zeros(5, 8)}, ValueError, r"kv must have shape \(rows, 8\) with 6 to"),
        ({"kv": torch.zeros(6, 1, 8)}, ValueError, "kv must have shape"),
        ({"kv": torch.zeros(6, 8).half()}, TypeError, "kv must be torch.float32"),
        ({"kv": torch.zeros(6, 8, device="meta")}, ValueError, "kv must be on cpu"),
        ({"sinks": torch.zeros(3)}, ValueError, r"sinks must have shape \(2,\)"),
        ({"window": -1}, ValueError, "window must be from 0"),
        ({"window": 1.5}, TypeError, "window must be a whole number"),
        ({"scale": float("nan")}, ValueError, "scale must be"),
        ({"position": -1}, ValueError, "position must be from 0"),
        ({"kv": torch.zeros(9, 8), "position": 2}, ValueError, "position must be from 3"),
        ({"ratio": 4}, ValueError, "ratio applies to compressed rows"),
        ({"indices": torch.zeros(6, 2).int()}, ValueError, "indices applies to compressed rows"),
        ({"compressed": torch.zeros(2, 8)}, ValueError, "ratio must be given"),
        (ROWS | {"ratio": 0}, ValueError, "ratio must be from 1"),
        (ROWS | {"compressed": torch.zeros(2, 7)}, ValueError, "compressed must have shape"),
        (ROWS | {"kv": torch.zeros(9, 8)}, ValueError, "position must be given"),
        (ROWS | {"indices": torch.zeros(6, 2)}, TypeError, "indices must be torch.int64 or torch.int32"),
        (ROWS | {"indices": torch.zeros(5, 2).int()}, ValueError, r"indices must have shape \(6, K\)"),
        (ROWS | {"mask": torch.zeros(6, 2).bool()}, TypeError, "mask must be"),
        (ROWS | {"mask": torch.zeros(6, 3)}, ValueError, r"mask must have shape \(6, 2\)"),
        ({"backend": "flash"}, ValueError, "backend must be"),
        ({"backend": "hopper"}, ValueError, "needs a Hopper GPU"),
    ],
)
def test_bad_arguments(change, error, cause):
    with pytest.raises(error, match=cause):
        wb.prefill_attention(**{"q": torch.zeros(6, 2, 8), "kv": torch.zeros(6, 8)} | change)
