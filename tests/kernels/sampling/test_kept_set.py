"""Which tokens the filters keep, and the scores and the token that follow."""

import hypothesis
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import workbench as wb
from tests.kernels.paths import Path
from tests.kernels.sampling.oracle import checked_sample, each_gpu_path, each_path, each_type, same, seeds

# temperature, top_k, top_p, min_p
MIXED = [
    (1, 0, 1, 0),
    (0, 0, 1, 0),
    (0.7, 50, 0.9, 0),
    (1, 50, 1, 0),
    (1, 0, 0.9, 0),
    (1.3, 0, 1, 0.05),
    (1, 200, 0.95, 0.02),
    (2, 3000, 0.7, 0),
    (1, 3000, 1, 1e-3),
    (0.3, 0, 0.5, 0.3),
    (1, 1, 0.2, 0),
    (1, 10**9, 0.999, 0),
    (1, 0, 1, 1),
]


def by_row(rows, device):
    t, k, p, least = zip(*rows, strict=True)
    values = {"temperature": t, "top_k": k, "top_p": p, "min_p": least}
    return {name: torch.tensor(each, device=device) for name, each in values.items()}


@each_type
@pytest.mark.parametrize(("vocab", "std"), [(5003, 1), (9216, 4)])
def test_different_settings_in_each_row(path, vocab, std):
    checked_sample(path, path.randn(len(MIXED), vocab) * std, **by_row(MIXED, path.device))


@each_path
@pytest.mark.parametrize("row", MIXED, ids=str)
def test_settings_as_numbers(path, row):
    settings = dict(zip(("temperature", "top_k", "top_p", "min_p"), row, strict=True))
    std = torch.tensor([[0.5], [5]], dtype=path.dtype, device=path.device)
    checked_sample(path, path.randn(2, 40_000 if path.backend == "hopper" else 4000) * std, **settings)


@each_path
@hypothesis.settings(max_examples=12)
@given(
    st.integers(3, 20_000),
    st.sampled_from([1e-3, 0.3, 2, 30]),
    st.sampled_from([-100, 0, 17]),
    st.sampled_from([None, 0.25, 1]),
    st.sampled_from([0, 0.5, 0.995]),
)
def test_random_rows_and_settings(path, vocab, std, mean, grid, masked):
    logits = torch.randn(4, vocab, device=path.device) * std + mean
    logits = logits if grid is None else (logits / grid).round() * grid
    logits[:, 1:][torch.rand(4, vocab - 1, device=path.device) < masked] = -torch.inf
    shares, on = torch.rand(4, 4, device=path.device), torch.rand(3, 4, device=path.device) < 0.6
    filters = {"top_k": (vocab ** shares[0]).long() * on[0], "top_p": 1 - shares[1] ** 3 * on[1]}
    checked_sample(path, logits.to(path.dtype), **filters, min_p=shares[2] ** 6 * on[2], temperature=shares[3] + 0.3)


@each_path
@pytest.mark.parametrize("vocab", [1, 2, 127, 129])
def test_tiny_vocabularies(path, vocab):
    checked_sample(path, path.randn(len(MIXED), vocab), **by_row(MIXED, path.device))


@each_gpu_path
@pytest.mark.parametrize("vocab", [50_257, 128_256, 151_936, 262_208, 524_287])
def test_real_vocabularies(path, vocab):
    settings = by_row([*MIXED, (1, vocab - 1, 1, 0), (1, vocab // 2, 0.8, 0), (1, 1000, 0.99, 0)], path.device)
    for std, mean in (0.01, 0), (1, 0), (1, 12), (3, -40), (8, 0):
        checked_sample(path, path.randn(len(MIXED) + 3, vocab) * std + mean, **settings)


@pytest.mark.gpu
def test_a_vocabulary_past_the_tuned_kernels_limit():
    logits, settings = torch.randn(len(MIXED), 600_000, device="cuda") * 3, by_row(MIXED, "cuda")
    checked_sample(Path(None, "cuda", torch.float32), logits, **settings)
    with pytest.raises(ValueError, match="backend 'hopper' needs"):
        wb.sample(logits, backend="hopper")


@each_path
@pytest.mark.parametrize("settings", MIXED[2:9], ids=str)
def test_the_kept_set_is_that_of_transformers(path, settings):
    t, k, p, least = settings
    logits = (torch.randn(2, 4000, device=path.device) * 3).float()  # no ties, which transformers would all keep
    scores = TemperatureLogitsWarper(float(t))(None, logits.double())
    for warper in *[TopKLogitsWarper(k or 1)][: k > 0], TopPLogitsWarper(p), MinPLogitsWarper(least):
        scores = warper(None, scores)
    result = wb.sample(logits, temperature=t, top_k=k, top_p=p, min_p=least, support=4000, backend=path.backend)
    for ids, count, row in zip(result.support, result.kept, scores, strict=True):
        assert ids[:count].tolist() == row.isfinite().nonzero()[:, 0].tolist() and (ids[count:] == -1).all()
    assert torch.allclose(
        result.logp.double(), scores.log_softmax(-1).gather(1, result.token[:, None])[:, 0], atol=1e-5
    )


@each_path
@pytest.mark.parametrize("level", [0.0, 2.5])
def test_ties_across_the_kth_place_go_to_the_lowest_ids(path, level):
    logits = torch.full((4, 9000), level, dtype=path.dtype, device=path.device)
    logits[:, ::7] *= -1  # at level 0, a negative zero ties too
    logits[:, 8000:8010] = 5
    k = torch.tensor([50, 11, 2500, 7000], device=path.device)
    result = checked_sample(path, logits, top_k=k, support=7000)
    assert torch.equal(result.kept, k)
    assert result.support[1, :11].tolist() == [0 if level == 0 else 1, *range(8000, 8010)]
    checked_sample(path, logits, top_p=torch.tensor([0.1, 0.3, 0.5, 0.99], device=path.device), support=9000)


@each_path
def test_top_p_stops_where_the_mass_just_reaches_it(path):
    top_p = torch.tensor([0.1, 0.3, 0.5, 0.6, 0.9, 0.91], device=path.device)
    assert wb.sample(path.randn(6, 10) * 0, top_p=top_p, backend=path.backend).kept.tolist() == [1, 3, 5, 6, 9, 10]


@each_path
def test_top_p_that_ends_in_a_tail_of_tiny_probabilities(path):
    logits = path.randn(2, 100_000) / 16 - 22.5  # under 2^-32 each, and 2e-5 together
    logits[:, 777] = 0
    result = checked_sample(path, logits, top_p=torch.tensor([1 - 1e-5, 1 - 5e-6], device=path.device))
    assert 30_000 < result.kept[0] < result.kept[1] < 80_000


@each_path
def test_likely_tokens_crowded_into_a_few_tiles(path):
    logits = path.randn(len(MIXED), 20_000) - 3 * torch.arange(1, 20_001, device=path.device).log().to(path.dtype)
    checked_sample(path, logits, **by_row(MIXED, path.device))


@each_path
@pytest.mark.parametrize("mask", [-torch.inf, -1e4, "lowest"])
def test_masked_tokens(path, mask):
    logits = torch.full((len(MIXED), 6000), torch.finfo(path.dtype).min if mask == "lowest" else mask).to(path.device)
    logits[:, 700::190] = torch.randn(len(MIXED), 28, device=path.device) * 2
    settings = by_row(MIXED, path.device)
    settings["temperature"][:] = 1  # so that the lowest number stays finite in the oracle
    result = checked_sample(path, logits.to(path.dtype), **settings)
    assert (result.token % 190 == 700 % 190).all()
    assert result.kept[[0, 3]].tolist() == ([28, 28] if mask == -torch.inf else [6000, 50])


@each_path
def test_all_logits_masked_but_one(path):
    logits = path.randn(len(MIXED), 3000).fill_(-torch.inf)
    logits[:, 2999] = -7
    result = checked_sample(path, logits, **by_row(MIXED, path.device))
    assert (result.token == 2999).all() and (result.kept == 1).all() and (result.logp == 0).all()


@each_path
def test_logits_of_every_magnitude(path):
    logits = path.randn(4, 6000) * (10 ** (torch.rand(4, 6000, device=path.device) * 70 - 36)).to(path.dtype)
    result = checked_sample(path, logits, top_k=torch.tensor([5, 2900, 3100, 5999], device=path.device))
    assert torch.equal(result.token, logits.argmax(1))


@each_path
def test_ways_to_the_arg_max(path):
    logits = path.randn(6, 5000) * 3
    logits[:, 4321] = logits[:4, 4500] = 20
    rows = [(0, 0, 1, 0), (0, 50, 0.9, 0.1), (1, 1, 1, 0), (1, 0, 0, 0), (1e-6, 0, 1, 0), (1e-30, 50, 0.9, 0)]
    result = checked_sample(path, logits, **by_row(rows, path.device))
    assert (result.token == 4321).all() and (result.logp == 0).all()
    assert torch.allclose(result.full_logp[:4], logits[:4].float().log_softmax(1)[:, 4321], atol=1e-5)


@each_path
@pytest.mark.parametrize("settings", [{}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}, {"temperature": 0}], ids=str)
def test_a_bad_row_costs_only_itself(path, settings):
    logits = path.randn(6, 3000) * 3
    options = {"seed": seeds(logits), "support": 8, "backend": path.backend, **settings}
    clean = wb.sample(logits, **options)
    logits[1, 2999], logits[2], logits[3, 5], logits[4] = torch.nan, -torch.inf, torch.inf, torch.nan
    result = wb.sample(logits, **options)
    assert same([each[::5] for each in result], [each[::5] for each in clean])
    assert (result.token[1:5] == -1).all() and (result.support[1:5] == -1).all() and (result.kept[1:5] == 0).all()
    assert result.logp[1:5].isnan().all() and result.full_logp[1:5].isnan().all()


@each_path
def test_a_bad_value_in_a_settings_tensor_costs_its_row(path):
    nan, inf = torch.nan, torch.inf
    rows = [(-1, 0, 1, 0), (nan, 0, 1, 0), (inf, 0, 1, 0), (1, -1, 1, 0), (1, 0, 1.5, 0), (1, 0, -0.1, 0)]
    rows += [(1, 0, nan, 0), (1, 0, 1, 2), (1, 0, 1, nan), (1, 5, 0.9, 0.1)]
    result = wb.sample(path.randn(10, 300), **by_row(rows, path.device), backend=path.backend)
    assert (result.token[:9] == -1).all() and result.logp[:9].isnan().all() and result.token[9] >= 0
