"""The FP8 product of the screened backward pass, against fp64."""

import pytest
import torch

from tests.kernels.paths import GPU_PATHS, assert_within, bf16, each_gpu_path, fp16, fp32, param
from workbench.kernels.fp8.problem import E4M3
from workbench.kernels.logp.screened.product import Product
from workbench.kernels.logp.screened.tiles import backend_named, empty_codes

FIRST = 256
each_kernel = pytest.mark.parametrize("path", [param("triton", "cpu", fp32), *GPU_PATHS])
added_and_stored = pytest.mark.parametrize("add", [True, False])


def operand(values):
    """Its codes, with NaN from the next multiple of 16 on, and its values."""
    rows, columns = values.shape
    codes = empty_codes(values, rows, columns + 128).fill_(0x7F)
    codes[:, : -(-columns // 16) * 16] = 0x38
    return codes[:, :columns].copy_(values.to(E4M3).view(torch.uint8)), values.to(E4M3).double()


def multiply(path, a, b, scales, out, add, count, dealt=None):
    scored = torch.tensor([FIRST + count], dtype=torch.int32, device=path.device)
    backend_named(path.backend).multiply(Product(a, b, *scales, out, add, scored, FIRST, dealt))


def expectation(around, add, x, y):
    """For x.T @ y.T in the corner of `around`: the values and their bounds."""
    expected, bound = around.double(), torch.zeros_like(around, dtype=torch.float64)
    corner = slice(x.shape[1]), slice(len(y))
    rounding = 2 * torch.finfo(around.dtype).eps * (1 + expected[corner].abs() + (x.T @ y.T).abs())
    bound[corner], expected[corner] = 1.5e-3 * x.abs().T @ y.abs().T + rounding, add * expected[corner] + x.T @ y.T
    return expected, bound


@each_kernel
@added_and_stored
@pytest.mark.parametrize("dtype", [bf16, fp16, fp32], ids=str)
@pytest.mark.parametrize(
    ("depth", "count", "dealt", "tiles", "rows", "columns"),
    [(3, 9, (7, 1, 1), 1, 7, 8), (1200, 700, (136, 1, 1), 1, 136, 264), (300, -5, (64, 1, 1), 1, 50, 16),
     (300, 300, (64, 3, 8), 6, 1400, 264)],
)  # fmt: skip
def test_a_weight_gradient_sums_the_counted_rows(path, add, dtype, depth, count, dealt, tiles, rows, columns):
    def randn(*shape):
        return torch.randn(shape, device=path.device)

    (width, part_tiles, parts), live = dealt, max(count, 0)
    states = randn(columns, depth) * (torch.arange(depth, device=path.device) < live)
    (a, x), (b, y), scales = operand(randn(depth, tiles * width)), operand(states), (randn(tiles * width), randn(512))
    a[-(-live // 128) * 128 :] = 0x7F
    by_part = torch.nn.functional.pad(x * scales[0], (0, (part_tiles * parts - tiles) * width), value=torch.nan)
    by_token = by_part.view(depth, parts, part_tiles, width).permute(0, 3, 2, 1).flatten(1)[:, :rows]
    around = randn(rows + 1, columns + 8).to(dtype)
    expected, bound = expectation(around, add, by_token, y * scales[1][:columns, None])
    expected, bound = expected.where(~expected.isnan(), around), bound.nan_to_num()  # the other parts' tokens
    multiply(path, a, b, scales, around[:rows, :columns], add, count, dealt)
    assert_within(around, expected, bound)


@each_kernel
@added_and_stored
@pytest.mark.parametrize(
    ("depth", "channels", "rows", "count"), [(3, 7, 8, 20), (1200, 136, 600, 259), (700, 500, 263, 263), (16, 8, 9, -3)]
)
def test_a_hidden_gradient_fills_the_counted_rows(path, add, depth, channels, rows, count):
    def randn(*shape):
        return torch.randn(shape, device=path.device)

    (a, x), (b, y), scales = operand(randn(depth, channels)), operand(randn(rows, depth)), (randn(channels), randn(768))
    around, live = randn(rows + 8, channels + 2).T, min(max(count, 0), rows)
    expected, bound = expectation(around, add, x * scales[0], (y * scales[1][:rows, None])[:live])
    b[live:] = 0x7F
    multiply(path, a, b, scales, around[:channels, :rows], add, count)
    assert_within(around, expected, bound)


@each_gpu_path
@pytest.mark.parametrize("top", [1, 448])
def test_a_long_sum_of_one_sign_neither_shrinks_nor_overflows(path, top):
    (a, x), (b, y) = (operand(top * torch.rand(s, device="cuda") ** (8 / top)) for s in ((40_000, 256), (64, 40_000)))
    ones, out = torch.ones(256, device="cuda"), torch.empty(256, 64, device="cuda")
    multiply(path, a, b, (ones, ones), out, False, 40_000, (256, 1, 1))
    assert_within(out, x.T @ y.T, 0.015 * x.T @ y.T)
