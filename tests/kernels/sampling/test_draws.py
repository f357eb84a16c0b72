"""The draws: their distribution, and what they depend on."""

import numpy as np
import pytest
import torch
from scipy import stats

import workbench as wb
from tests.kernels.sampling.oracle import checked_sample, each_fast_path, each_gpu_path, each_path, same, seeds
from tests.kernels.sampling.test_kept_set import MIXED, by_row
from workbench.kernels.sampling import philox, reference


def fit(tokens, logp):
    """The chi-square test's p-value, with the tokens that are expected under 10 times pooled."""
    counts, expected = torch.bincount(tokens, minlength=len(logp)), logp.exp() * len(tokens)
    assert counts[expected == 0].sum() == 0
    cell = torch.where(expected < 10, expected.argmax(), torch.arange(len(logp), device=logp.device))
    counts, expected = (torch.bincount(cell, each.double()).cpu() for each in (counts, expected))
    return stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue


def test_philox_gives_its_authors_known_answer():
    zero = np.zeros(1, np.int64)
    assert philox.uniform(zero, zero, zero)[0] == (0x6627E8D5E169C58D >> 11) * 2.0**-53


@each_fast_path
@pytest.mark.parametrize("varied", ["seed", "offset", "row", "generator"])
@pytest.mark.parametrize("settings", [{}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.8, "temperature": 1.5}], ids=str)
def test_identical_rows_draw_independently_from_the_distribution(path, settings, varied):
    logits, count = path.randn(300) * 2, torch.arange(20_000, device=path.device)
    draw = {"seed": {"seed": count}, "offset": {"seed": count * 0, "offset": count}, "row": {"seed": 7}}.get(varied, {})
    tokens = wb.sample(logits.expand(len(count), -1), **settings, **draw, backend=path.backend).token
    exact = reference.log_probabilities(logits.double(), **settings)[0]
    assert fit(tokens, exact) > 1e-4 > fit(tokens, (exact * 1.1).log_softmax(0))
    repeats = int((tokens[1::2] == tokens[::2]).sum())
    assert stats.binomtest(repeats, len(tokens) // 2, float((2 * exact).exp().sum())).pvalue > 1e-4


@each_fast_path
def test_a_tail_of_tiny_probabilities_gets_its_share(path):
    vocab, draws = 151_936, 200_000 if path.device == "cuda" else 3000
    logits = torch.zeros(vocab, dtype=path.dtype, device=path.device)
    logits[[5, 90_000]] = 16.5
    exact = logits.double().softmax(0)
    tail = float(1 - 2 * exact[5])
    assert exact[0] < 2**-24 and 0.004 < tail < 0.006
    tokens = wb.sample(logits.expand(draws, -1), seed=1, backend=path.backend).token
    rare = tokens[(tokens != 5) & (tokens != 90_000)]
    assert stats.binomtest(len(rare), draws, tail).pvalue > 1e-3
    assert stats.kstest(rare.cpu() / vocab, "uniform").pvalue > 1e-3


@each_path
def test_seeds_and_offsets_of_every_kind(path):
    logits = path.randn(3, 2000)
    rows = torch.tensor([-5, 0, 2**31 - 1], dtype=torch.int32, device=path.device)
    for seed, offset in (-1, 2**40 + 3), (0, -1), (rows, rows), (rows[2], rows.long()[0]), (2**63 - 1, 1):
        checked_sample(path, logits, seed=seed, offset=offset)
    assert same(*(wb.sample(logits, seed=seed, backend=path.backend) for seed in (2**64 - 1, -1)))


@each_path
def test_without_a_seed_the_draw_follows_torchs_generator(path):
    logits = path.randn(4, 2000)

    def two_draws(seed):
        torch.manual_seed(seed)
        return [wb.sample(logits, backend=path.backend).token.tolist() for _ in range(2)]

    first, second = two_draws(1)
    assert two_draws(1) == [first, second] and first != second and two_draws(2)[0] != first


@each_gpu_path
def test_a_row_has_the_same_bits_in_any_batch_and_with_numbers_or_tensors(path):
    batch = path.randn(1100, 50_257) * 2  # the odd length puts rows at every alignment
    settings = by_row([MIXED[i % len(MIXED)] for i in range(len(batch))], path.device) | {"seed": seeds(batch)}
    options = {"offset": 9, "support": 64, "backend": path.backend}
    whole = wb.sample(batch, **settings, **options)
    for rows in slice(3, 10), slice(500, 540), slice(800, 900):
        part = wb.sample(batch[rows], **{name: each[rows] for name, each in settings.items()}, **options)
        assert same(part, [each[rows] for each in whole])
    for i, (t, k, p, least) in enumerate(MIXED):
        numbers = {"temperature": t, "top_k": k, "top_p": p, "min_p": least, "seed": settings["seed"][i : i + 1]}
        assert same(wb.sample(batch[i : i + 1].clone(), **numbers, **options), [each[i : i + 1] for each in whole])
