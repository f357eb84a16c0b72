import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from tests.kernels.fp8.oracle import same_bytes, values
from tests.kernels.paths import GPU, bf16, fp16, fp32, param
from workbench.kernels import backends
from workbench.kernels.fp8.formats import halved_in_fnuz
from workbench.kernels.fp8.problem import E4M3, E8M0

GPU_PATHS = [param("triton", "cuda", dtype) for dtype in (bf16, fp16, fp32)]
CPU_PATHS = [param("torch", "cpu", bf16), param("triton", "cpu", fp16), param("triton", "cpu", fp32)]
each_path = pytest.mark.parametrize("path", CPU_PATHS + GPU_PATHS)
each_format = pytest.mark.parametrize(
    "options", [(rows, power) for rows in (1, 128) for power in (False, True)], ids=str
)


def quantize(path, x, options):
    return wb.quantize_fp8(x, (options[0], 128), power_of_two=options[1], backend=path.backend)


def by_the_definition(x, block_rows, power_of_two):
    x = x.float().cpu()
    amax = torch.stack([torch.stack([b.abs().max() for b in rows.split(128, 1)]) for rows in x.split(block_rows)])
    scales = torch.where(amax == 0, 1, amax / 448)
    scales = scales.double().log2().ceil().exp2().float() if power_of_two else scales
    q = (x / values(torch.ones_like(x), scales).float()).to(E4M3)
    return q, scales.to(E8M0) if power_of_two else scales


def assert_defined(path, x, options):
    for actual, expected in zip(quantize(path, x, options), by_the_definition(x, *options), strict=True):
        assert actual.device == x.device and same_bytes(actual.cpu(), expected)


@each_path
@each_format
@pytest.mark.parametrize("shape", [(1, 1), (7, 384), (150, 300), (130, 4304)])
def test_each_byte_is_as_defined(path, options, shape):
    x = path.randn(*shape) * torch.rand(shape, device=path.device).mul(-14).exp2().to(path.dtype)  # to subnormals
    x[-1, -1], x[1:2, :128], x[2:3, :1] = 1e4, 0, -0.0
    assert_defined(path, x, options)


@each_path
def test_ties_go_to_even_and_a_power_of_two_stays(path):
    grid = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    x = torch.cat([(grid[1:] + grid[:-1]) / 2, torch.tensor([448.0, 0])]).to(path.device, path.dtype)
    for options in (1, False), (1, True):
        assert_defined(path, torch.stack([x, -x, x / 8]), options)
        assert quantize(path, x[None], options)[1].float().item() == 1


@each_path
@each_format
def test_zeros_have_the_scale_1(path, options):
    q, scales = quantize(path, path.randn(130, 200) * 0, options)
    assert (scales.float() == 1).all() and (q.float() == 0).all()


@each_path
@each_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_makes_its_block_nan_and_no_other(path, options, bad):
    x = path.randn(130, 300)
    x[129, 200] = bad
    lost = values(*quantize(path, x, options)).isnan()
    assert lost[129, 128:256].all() and lost.sum() == 128 * (2 if options[0] == 128 else 1)


@pytest.mark.parametrize("path", [param("torch", "cpu", fp32), param("triton", "cpu", fp32), GPU_PATHS[2]])
@each_format
@pytest.mark.parametrize("size", [1e-44, 1e-37, 1e-30, 1e38])
def test_the_ends_of_fp32_stay_finite(path, options, size):
    x = torch.rand(3, 128, device=path.device) * size
    assert ((values(*quantize(path, x, options)) - x).abs() <= max(size / 16, 2.0**-136)).all()


@each_path
@each_format
def test_views_and_empty_inputs(path, options):
    x = path.randn(140, 600).requires_grad_()
    for view in x.T, x[::2, 1::2], x[:1].expand(5, -1):
        assert_defined(path, view, options)
    assert not any(result.requires_grad for result in quantize(path, x, options))
    for empty in x[:0], x[:, :0]:
        q, scales = quantize(path, empty, options)
        assert q.shape == empty.shape and scales.shape == (-(-len(q) // options[0]), -(-q.shape[1] // 128))


@pytest.mark.parametrize("path", GPU_PATHS[:1])
@pytest.mark.parametrize("hopper", [False, True], ids=["integer rounding", "the card's own"])
def test_the_last_row_past_2_to_the_31(path, hopper, monkeypatch):
    if not hopper:
        monkeypatch.setattr(backends, "is_hopper", lambda device: False)
    x = path.randn(70_000, 32_768)
    q, scales = quantize(path, x, (1, False))
    expected = by_the_definition(x[-40:], 1, False)
    assert same_bytes(q[-40:].cpu(), expected[0]) and same_bytes(scales[-40:].cpu(), expected[1])


@triton.jit
def _to_fnuz(codes):
    at = codes + tl.arange(0, 256)
    tl.store(at, halved_in_fnuz(tl.load(at)))


def test_every_byte_has_half_its_value_in_the_encoding_of_mi300():
    codes = torch.arange(256, dtype=torch.uint8, device="cuda" if GPU else "cpu")
    expected = codes.cpu().view(E4M3).float() / 2
    _to_fnuz[(1,)](codes)
    torch.testing.assert_close(
        codes.cpu().view(torch.float8_e4m3fnuz).float(), expected, rtol=0, atol=0, equal_nan=True
    )
