"""The FP8 product of the screened backward pass, against fp64."""

import pytest
import torch

from tests.kernels.paths import GPU_PATHS, assert_within, bf16, each_gpu_path, fp16, fp32, param
from workbench.kernels.fp8.problem import E4M3
from workbench.kernels.logp.screened.product import Product
from workbench.kernels.logp.screened.tiles import backend_named, empty_codes

SIZES = (3, 1, 7, 7, 8), (1200, 1, 136, 136, 264), (700, 3, 192, 500, 264)


def operand(values):
    """Its codes, with NaN from the next multiple of 16 on, and its values."""
    rows, columns = values.shape
    codes = empty_codes(values, rows, columns + 128).fill_(0x7F)
    codes[:, : -(-columns // 16) * 16] = 0x38
    return codes[:, :columns].copy_(values.to(E4M3).view(torch.uint8)), values.to(E4M3).double()


@pytest.mark.parametrize("path", [param("triton", "cpu", fp32), *GPU_PATHS])
@pytest.mark.parametrize("dtype", [bf16, fp16, fp32, "transposed"], ids=str)
@pytest.mark.parametrize(("depth", "tiles", "width", "rows", "columns"), SIZES)
def test_it_adds_each_tiles_columns_to_their_rows(path, dtype, depth, tiles, width, rows, columns):
    def randn(*shape):
        return torch.randn(shape, device=path.device)

    (a, x), (b, y) = operand(randn(depth, tiles * width)), operand(randn(columns, depth))
    row_scales, column_scales = randn(rows), randn(512)
    around = randn(columns + 8, rows + 2).T if dtype == "transposed" else randn(rows + 1, columns + 8).to(dtype)
    x = x.view(depth, tiles, width).mT.flatten(1)[:, :rows] * row_scales
    y *= column_scales[:columns, None]
    expected, bound = around.double(), torch.zeros_like(around, dtype=torch.float64)
    rounding = 2 * torch.finfo(around.dtype).eps * (1 + expected[:rows, :columns].abs() + (x.T @ y.T).abs())
    bound[:rows, :columns] = 1.5e-3 * x.abs().T @ y.abs().T + rounding
    expected[:rows, :columns] += x.T @ y.T
    backend_named(path.backend).multiply(Product(a, b, width, row_scales, column_scales, around[:rows, :columns]))
    assert_within(around, expected, bound)


@each_gpu_path
@pytest.mark.parametrize("top", [1, 448])
def test_a_long_sum_of_one_sign_neither_shrinks_nor_overflows(path, top):
    (a, x), (b, y) = (operand(top * torch.rand(s, device="cuda") ** (8 / top)) for s in ((40_000, 256), (64, 40_000)))
    ones, out = torch.ones(256, device="cuda"), torch.zeros(256, 64, device="cuda")
    backend_named(path.backend).multiply(Product(a, b, 256, ones, ones, out, one_sign=True))
    assert_within(out, x.T @ y.T, 0.015 * x.T @ y.T)
