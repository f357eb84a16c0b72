"""`linear_sample`, and what the trainer makes of a sample."""

import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from tests.kernels.paths import Path, assert_within, bf16, each_gpu_path, each_path, each_type
from tests.kernels.sampling import oracle
from tests.kernels.sampling.oracle import assert_sample, same, seeds
from tests.kernels.sampling.test_kept_set import MIXED, by_row
from workbench.kernels.logp import workspace

ROUNDING = {"slack": 2e-5, "atol": 5e-5}


def exact_logits(hidden, weight, bias=None):
    return F.linear(hidden.double(), weight.double(), None if bias is None else bias.double())


@each_type
@pytest.mark.parametrize(("depth", "vocab"), [(192, 3841), (72, 100)])
def test_it_samples_the_logits_of_the_head(path, depth, vocab):
    hidden, weight, _ = path.head(len(MIXED), depth, vocab)
    options = by_row(MIXED, path.device) | {"seed": seeds(hidden)}
    result = wb.linear_sample(hidden, weight, support=60, backend=path.backend, **options)
    assert_sample(result, exact_logits(hidden, weight), **options, **ROUNDING)


@each_path
@pytest.mark.parametrize("softcap", [None, 8.0])
def test_bias_soft_cap_and_views(path, softcap):
    hidden, weight, _ = path.head(30, 128, 1500)
    hidden, bias = hidden.view(2, 15, 128)[:, 1::5], path.randn(3000)[::2]
    if softcap is None:
        bias[:400] = bias[1000::3] = -torch.inf
    z = exact_logits(hidden, weight, bias)
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    for options in {"seed": 3}, {"seed": 3, "offset": 1, "top_k": 20, "top_p": 0.9, "temperature": 0.6}:
        result = wb.linear_sample(hidden, weight, bias, softcap=softcap, support=30, backend=path.backend, **options)
        assert_sample(result, z, **options, **ROUNDING)


@each_path
def test_slabs_of_rows_change_nothing(path, monkeypatch):
    hidden, weight, _ = path.head(len(MIXED), 64, 700)
    options = by_row(MIXED, path.device) | {"seed": 5, "support": 9, "backend": path.backend}
    whole = wb.linear_sample(hidden, weight, **options)
    monkeypatch.setattr(workspace, "DEFAULT", 20_000)
    torch.testing.assert_close(wb.linear_sample(hidden, weight, **options), whole)


@pytest.mark.gpu
def test_a_head_past_the_tuned_kernels_limit():
    hidden, weight, _ = Path(None, "cuda", bf16).head(3, 64, 600_000)
    options = {"top_k": 50, "top_p": 0.9, "seed": 1}
    assert_sample(wb.linear_sample(hidden, weight, **options), exact_logits(hidden, weight), **options, **ROUNDING)


@each_path
def test_a_hidden_state_with_nan_costs_its_row(path):
    hidden, weight, _ = path.head(3)
    hidden[1, 7] = torch.nan
    assert (wb.linear_sample(hidden, weight, top_k=5, backend=path.backend).token >= 0).tolist() == [True, False, True]


@each_gpu_path
def test_a_real_head_and_any_batch(path):
    hidden, weight, _ = path.head(1000, 1024, 151_936)
    options = by_row([MIXED[i % len(MIXED)] for i in range(1000)], path.device) | {"seed": seeds(hidden)}
    whole = wb.linear_sample(hidden, weight, backend=path.backend, **options)
    for rows in slice(0, 1), slice(760, 800), slice(800, 1000):
        own = {name: each[rows] for name, each in options.items()}
        part = wb.linear_sample(hidden[rows], weight, backend=path.backend, **own)
        assert same(part[:4], [each[rows] for each in whole[:4]])
        assert_sample(part, exact_logits(hidden[rows], weight), **own, slack=1e-4, atol=1e-4)


@oracle.each_path
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_logp_reproduces_a_sample(path, temperature):
    logits = path.randn(300 if path.device == "cuda" else 5, 5000) * 3
    options = {"temperature": temperature, "backend": path.backend}
    drawn = wb.sample(logits, top_k=50, top_p=0.9, support=True, **options)
    assert_within(wb.logp(logits, drawn.token, **options), drawn.full_logp, 2e-6)
    scored = wb.logp(logits, drawn.token, support=drawn.support, **options)
    assert torch.equal(scored, drawn.logp) if path.device == "cuda" else torch.allclose(scored, drawn.logp, atol=2e-6)


@each_path
def test_linear_logp_reproduces_a_sample(path):
    hidden, weight, _ = path.head(*((300, 4096, 20_000) if path.device == "cuda" else (5, 128, 2000)))
    bias, options = path.randn(len(weight)), {"temperature": 0.7, "backend": path.backend}
    drawn = wb.linear_sample(hidden, weight, bias, top_k=50, top_p=0.9, support=True, **options)
    assert_within(wb.linear_logp(hidden, weight, drawn.token, bias, **options), drawn.full_logp, 1e-5)
    scored = wb.linear_logp(hidden, weight, drawn.token, bias, support=drawn.support, **options)
    assert torch.equal(scored, drawn.logp) if path.device == "cuda" else torch.allclose(scored, drawn.logp, atol=1e-5)
