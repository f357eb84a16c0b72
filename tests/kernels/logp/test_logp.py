import pytest
import torch

import workbench as wb
from tests.kernels.logp.oracle import assert_right, leaves
from tests.kernels.paths import assert_within, each_gpu_path, each_path, each_type


@each_type
@pytest.mark.parametrize("vocab", [1, 100, 4096, 129_920, 50_257, 100_278])
def test_plain(path, vocab):
    logits, target = path.logits(4, vocab)
    assert_right(path, logits, None, target, atol=1e-5)


@each_type
@pytest.mark.parametrize("softcap", [None, 7.0, 1e4])
def test_every_option(path, softcap):
    logits, target = path.logits()
    target[5::3] = -100
    temperature = torch.rand(len(target), device=path.device) + 0.5
    temperature[::4] = 0
    assert_right(path, logits, None, target.int(), temperature=temperature, softcap=softcap, entropy=True, atol=2e-5)


@each_path
def test_masked_vocabulary(path):
    logits, target = path.logits()
    logits[:, :4200], logits[:, 8000:8100] = -torch.inf, torch.finfo(path.dtype).min
    logits[0, :-1] = -torch.inf
    target[1:] = target[1:] % 3000 + 5000
    assert_right(path, logits, None, target, entropy=True, atol=1e-5)


@each_path
def test_hopeless_and_certain_targets(path):
    logits, target = path.logits()
    logits[0, target[0]], logits[1, target[1]] = -120, 25
    assert_right(path, logits, None, target, entropy=True, atol=1e-5)


VIEWS = {
    "padded": lambda x: x.view(6, -1)[:, :100_278],
    "shifted": lambda x: x[:, :-1],
    "unaligned": lambda x: x[:, 1:, 3:],
    "transposed": lambda x: x.transpose(0, 1),
    "stepped": lambda x: x[..., ::3],
    "expanded": lambda x: x[:1].expand(2, -1, -1),
    "one row": lambda x: x[1, 2],
}


@each_path
@pytest.mark.parametrize("view", VIEWS)
def test_views(path, view):
    logits = VIEWS[view](path.randn(2, 3, 100_288 if view == "padded" else 5008) * 3)
    assert_right(path, logits, None, torch.randint(1000, logits.shape[:-1], device=path.device), atol=1e-5)


@each_gpu_path
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_not_copied(path, view):
    logits = VIEWS[view](path.randn(2, 3, 100_288))
    target = torch.randint(1000, logits.shape[:-1], device="cuda")
    torch.cuda.reset_peak_memory_stats()
    wb.logp(logits, target, backend=path.backend)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 20_000


@each_path
@pytest.mark.parametrize("rows", [0, 5])
def test_nothing_to_score(path, rows):
    logits, target = path.logits(rows)
    (logits,) = leaves(logits.fill_(torch.nan))
    logp, entropy = wb.logp(logits, target.fill_(-100), entropy=True, backend=path.backend)
    (logp + entropy).sum().backward()
    assert logp.tolist() == entropy.tolist() == [0.0] * rows
    assert torch.equal(logits.grad, torch.zeros_like(logits))


@each_path
def test_a_row_with_nan_or_no_token_is_nan(path):
    logits, target = path.logits(4)
    logits[0, 77], logits[1], logits[2, 5] = torch.nan, -torch.inf, torch.inf
    for result in wb.logp(logits, target, entropy=True, backend=path.backend):
        assert result.isnan().tolist() == [True, True, True, False]


@each_gpu_path
@pytest.mark.parametrize("vocab", [50_257, 32_000])
def test_a_row_has_the_same_bits_in_any_batch(path, vocab):
    logits, target = path.logits(4099, vocab)

    def score(logits, target):
        return torch.stack(wb.logp(logits, target, temperature=0.7, softcap=20, entropy=True, backend=path.backend), 1)

    whole = score(logits, target)
    for row in 0, 1, 6, 4098:
        assert torch.equal(score(logits[row : row + 1].clone(), target[row : row + 1])[0], whole[row])
    assert torch.equal(score(logits[5:12], target[5:12]), whole[5:12])
    assert torch.equal(score(torch.nn.functional.pad(logits, (0, 50_304 - vocab))[:, :vocab], target), whole)
    assert torch.equal(score(torch.nn.functional.pad(logits, (1, 0))[:, 1:], target), whole)


@each_gpu_path
def test_more_than_2_to_the_31_logits(path):
    logits, target = path.logits(16_384, 151_936)
    (logits,), (last,) = leaves(logits), leaves(logits[-1].double())
    logp, expected = wb.logp(logits, target, backend=path.backend), last.log_softmax(0)[target[-1]]
    (logp.sum() + expected).backward()
    assert_within(logp[-1], expected, 1e-5)
    assert_within(logits.grad[-1], last.grad, last.grad.abs() * 0.005)
