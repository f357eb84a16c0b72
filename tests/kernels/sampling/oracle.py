"""The comparison of a whole Sample with fp64: the kept set, the token that its seed must give, and its scores."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.kernels.paths import Path, assert_within, bf16, fp16, fp32, param
from workbench.kernels.sampling import philox, reference


class ByTiles(Path):
    """Triton takes even a narrow row as it takes a wide one: see conftest.py."""


def by_tiles(device, dtype):
    plain = param("triton", device, dtype)
    return pytest.param(ByTiles(*plain.values[0]), marks=plain.marks, id=f"{plain.id}-by-tiles")


GPU_PATHS = [param("hopper", "cuda", fp32), param("hopper", "cuda", bf16), param("triton", "cuda", bf16)]
GPU_PATHS += [by_tiles("cuda", bf16)]
PATHS = [param("torch", "cpu", bf16), param("triton", "cpu", fp32), by_tiles("cpu", fp32), *GPU_PATHS]
OTHER_TYPES = [param("torch", "cpu", fp32), param("triton", "cpu", fp16), param("hopper", "cuda", fp16)]
OTHER_TYPES += [param("triton", "cuda", fp32), param("torch", "cuda", fp16), by_tiles("cpu", fp16)]
each_path = pytest.mark.parametrize("path", PATHS)
each_type = pytest.mark.parametrize("path", PATHS + OTHER_TYPES)
each_gpu_path = pytest.mark.parametrize("path", GPU_PATHS)
# The interpreter is too slow for many draws. It takes the same uniform numbers, and `assert_sample` holds it to them.
each_fast_path = pytest.mark.parametrize("path", [PATHS[0], *GPU_PATHS])


def seeds(logits):
    return torch.randint(-(2**63), 2**63 - 1, logits.shape[:-1], device=logits.device)


def same(a, b):
    return all(x is y or torch.equal(x.nan_to_num(), y.nan_to_num()) for x, y in zip(a, b, strict=True))


def assert_sample(result, logits, seed, offset=0, slack=1e-6, atol=5e-6, **settings):
    """`slack` is how far rounding may move a share of the mass."""
    z = logits.double()

    def count(change):
        """Of the kept tokens, with the filters so much wider."""
        top_p, min_p = (torch.as_tensor(settings.get(*each)).double() for each in (("top_p", 1), ("min_p", 0)))
        wider = {"top_p": torch.where((top_p < 1) & (top_p > 0), top_p + change, top_p).clamp(0, 1)}
        wider["min_p"] = (min_p * (1 - 10 * change)).clamp(max=1)
        return reference.log_probabilities(z, **settings | wider)[0].isfinite().sum(-1)

    assert ((count(-slack) <= result.kept) & (result.kept <= count(slack))).all(), (result.kept, count(0))
    sampled, full = reference.log_probabilities(z, temperature=settings.get("temperature", 1), top_k=result.kept)
    token = result.token[..., None]
    for actual, expected in (result.logp, sampled.gather(-1, token)), (result.full_logp, full.gather(-1, token)):
        assert actual.dtype == fp32 and expected.isfinite().all()
        assert_within(actual, expected[..., 0], atol + 1e-6 * expected[..., 0].abs())

    shape = result.token.shape
    stream = (
        np.zeros(shape, int) if torch.is_tensor(seed) and seed.ndim else np.arange(shape.numel()).reshape(shape) + 1
    )
    given = (torch.as_tensor(each).expand(shape).numpy(force=True).reshape(-1) for each in (seed, offset))
    chance = torch.from_numpy(philox.uniform(*given, stream.reshape(-1))).to(z.device).view(token.shape)
    after = sampled.exp().cumsum(-1).gather(-1, token)
    assert ((after - sampled.exp().gather(-1, token) - slack <= chance) & (chance <= after + slack)).all()

    if result.support is not None:
        vocab, size = z.shape[-1], result.support.shape[-1]
        ids = torch.arange(vocab, device=z.device).where(sampled.isfinite(), vocab).sort().values
        ids = torch.nn.functional.pad(ids, (0, size - vocab), value=vocab)
        assert torch.equal(result.support, ids.masked_fill(ids == vocab, -1))


def checked_sample(path, logits, support=70, seed=None, offset=0, **settings):
    seed = seeds(logits) if seed is None else seed
    result = wb.sample(logits, seed=seed, offset=offset, support=support, backend=path.backend, **settings)
    assert_sample(result, logits, seed, offset, **settings)
    return result
