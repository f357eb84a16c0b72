"""Arguments, layouts, and the other ways in: autocast, torch.compile, CUDA graphs, streams."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import workbench as wb
from tests.kernels.paths import Path, bf16, compiled, fp32
from tests.kernels.sampling.oracle import assert_sample, checked_sample, each_gpu_path, each_path, same, seeds


@pytest.mark.parametrize(
    ("name", "value", "error", "came"),
    [
        ("logits", torch.ones(3, 10).double(), TypeError, "float64"),
        ("logits", torch.ones(3, 0), ValueError, r"\(3, 0\)"),
        ("logits", torch.ones(1).expand(3, 2**24 + 1), ValueError, "16777217"),
        ("temperature", -1, ValueError, "-1"),
        ("temperature", torch.ones(2), ValueError, r"\(2,\)"),
        ("temperature", torch.ones(3, device="meta"), ValueError, "meta"),
        ("top_k", -1, ValueError, "-1"),
        ("top_k", 0.9, TypeError, "0.9"),
        ("top_k", None, TypeError, "None"),
        ("top_k", torch.ones(3), TypeError, "float32"),
        ("top_p", 50, ValueError, "50"),
        ("top_p", float("nan"), ValueError, "nan"),
        ("top_p", "0.9", TypeError, "'0.9'"),
        ("min_p", -0.1, ValueError, "-0.1"),
        ("seed", [1, 2, 3], TypeError, "list"),
        ("seed", 2**64, ValueError, str(2**64)),
        ("seed", torch.Generator(), TypeError, "Generator"),
        ("offset", torch.ones(3, 1).long(), ValueError, r"\(3, 1\)"),
        ("support", True, ValueError, "0"),
        ("support", -3, ValueError, "-3"),
        ("backend", "cuda", ValueError, "'cuda'"),
        ("backend", "hopper", ValueError, "cpu"),
    ],
)
def test_an_error_names_the_argument_and_what_came(name, value, error, came):
    with pytest.raises(error, match=f"^{name}.*{came}"):
        wb.sample(**{"logits": torch.ones(3, 10), name: value})


def test_the_supports_size():
    logits = torch.randn(2, 10)
    assert wb.sample(logits).support is None
    for size, options in (4, {"top_k": 4}), (10, {"top_k": 99}), (1, {"temperature": 0}):
        assert wb.sample(logits, support=True, **options).support.shape == (2, size)
    with pytest.raises(ValueError, match=r"a tensor.*support=64"):
        wb.sample(logits, top_k=torch.tensor([1, 2]), support=True)


@each_path
def test_views_and_shapes(path):
    logits = path.randn(2, 3, 1024) * 3
    before = logits.clone()
    for view in logits, logits[:, -1], logits[:, :-1, :1001], logits[0, 0], logits[..., 1::3], logits[0].T[:5]:
        top_k = torch.randint(1, 40, (*view.shape[:-1], 2), device=path.device, dtype=torch.int32)[..., 0]
        result = checked_sample(path, view, top_k=top_k, top_p=torch.tensor(0.9, device=path.device).double())
        assert all(each.shape == view.shape[:-1] for each in result[:4])
    assert torch.equal(logits, before)
    empty = wb.sample(logits[:, :0], top_k=5, support=True, backend=path.backend)
    assert empty.token.shape == (2, 0) and empty.support.shape == (2, 0, 5)


@each_gpu_path
def test_more_than_2_to_the_31_logits(path):
    logits = torch.zeros(14_200, 151_936, dtype=bf16, device=path.device)
    logits[-2:].normal_(0, 3)
    seed = seeds(logits)
    result = wb.sample(logits, temperature=(seed != 0) * 0.8, seed=seed, support=3, backend=path.backend)
    assert_sample(wb.Sample(*(each[-2:] for each in result)), logits[-2:], seed[-2:], temperature=0.8)


def test_the_default_dtype_does_not_round_a_setting():
    logits = torch.randn(4, 3000)
    torch.set_default_dtype(bf16)
    try:
        result = wb.sample(logits, top_p=0.9, temperature=0.7, seed=0)
    finally:
        torch.set_default_dtype(fp32)
    assert same(result, wb.sample(logits, top_p=0.9, temperature=0.7, seed=0))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_and_weights_that_require_a_gradient(device):
    hidden, weight, _ = Path(None, device, fp32).head(5)
    with torch.autocast(device, bf16):
        result = wb.linear_sample(hidden, weight.requires_grad_(), seed=1)
    assert same(result, wb.linear_sample(hidden.bfloat16(), weight.bfloat16(), seed=1))
    assert not result.logp.requires_grad


@each_path
def test_one_compiled_graph_serves_every_batch_and_offset(path):
    hidden, weight, _ = Path(path.backend, path.device, bf16 if path.device == "cuda" else fp32).head(9, 64, 600)

    def step(hidden, seed, offset):
        options = {"top_k": 20, "top_p": 0.9, "seed": seed, "offset": offset, "support": True, "backend": path.backend}
        return *wb.sample(hidden.to(path.dtype), **options), *wb.linear_sample(hidden, weight, **options)

    weight.requires_grad_()
    function = compiled(step, path)
    for offset, rows in enumerate((3, 4, 9, 2), 2):
        arguments = hidden[:rows].clone(), seeds(hidden[:rows]), offset
        with torch.compiler.set_stance("default" if offset < 4 else "fail_on_recompile"):
            result = function(*arguments)
        assert same(result, step(*arguments)) and not any(each.requires_grad for each in result)


@each_path
def test_a_compiled_call_without_a_seed_draws_afresh(path):
    logits = path.randn(4, 2000)
    function = compiled(lambda: [wb.sample(logits, backend=path.backend).token for _ in range(2)], path)
    assert len({tuple(tokens.tolist()) for tokens in (*function(), *function())}) == 4


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_tensors_without_memory_get_shapes(mode):
    with mode():
        result = wb.linear_sample(torch.empty(2, 5, 8), torch.empty(100, 8), top_k=7, support=True)
    assert (result.token.shape, result.support.shape) == ((2, 5), (2, 5, 7))


@each_gpu_path
def test_a_cuda_graph_follows_its_inputs_and_draws_afresh(path):
    hidden, weight, _ = Path(path.backend, "cuda", bf16).head(16)
    logits, offset = path.randn(16, 40_000), torch.zeros((), dtype=torch.int64, device="cuda")
    options = {"top_p": 0.9, "backend": path.backend}

    def step():
        seeded = options | {"seed": 4, "offset": offset, "support": 5}
        return (
            *wb.sample(logits, **seeded),
            *wb.linear_sample(hidden, weight, **seeded),
            wb.sample(logits, **options).token,
        )

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        *replayed, fresh = step()
    seen = set()
    for _ in range(3):
        offset += 1
        hidden.normal_()
        graph.replay()
        assert same(replayed, step()[:-1])
        seen.add(tuple(fresh.tolist()))
    assert len(seen) == 3


@each_gpu_path
def test_it_does_not_wait_and_keeps_to_its_stream(path):
    hidden, weight, _ = Path(path.backend, "cuda", bf16).head(16)
    options = {"top_k": torch.arange(16, device="cuda"), "top_p": 0.9, "seed": 1, "support": 9, "backend": path.backend}

    def step(x):
        wb.sample(x, backend=path.backend)
        return *wb.sample(x.to(path.dtype), **options), *wb.linear_sample(x, weight, **options)

    expected, late, stream = step(hidden), torch.zeros_like(hidden), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for cycles in 1, 2_000_000_000:  # the first round fills this stream's allocator
            torch.cuda.synchronize()
            late.zero_()
            torch.cuda._sleep(cycles)
            results = step(late.copy_(hidden))
        assert not stream.query()
    stream.synchronize()
    assert same(results, expected)
