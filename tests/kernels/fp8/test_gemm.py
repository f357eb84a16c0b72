import pytest
import torch

import workbench as wb
from tests.kernels.fp8.oracle import (
    assert_right,
    each_gpu_path,
    each_kind,
    each_path,
    operands,
    same_bytes,
    values,
)
from tests.kernels.paths import bf16, fp32
from workbench.kernels.fp8.problem import E4M3, E8M0


def gemm(path, *inputs, **options):
    return wb.fp8_gemm(*inputs, out_dtype=path.dtype, backend=path.backend, **options)


@each_path
@each_kind
@pytest.mark.parametrize("k", [16, 100, 128, 384, 640, 4304])
def test_any_count_of_groups(path, blockwise, k):
    inputs = operands(70, 136, k, path.device, blockwise)
    result = gemm(path, *inputs)
    assert result.dtype == path.dtype and result.is_contiguous()
    assert_right(result, *inputs)


@each_path
@each_kind
@pytest.mark.parametrize(("m", "n"), [(1, 576), (7, 2112), (65, 576), (300, 577), (130, 1), (600, 264)])
def test_partial_tiles_write_nothing_outside(path, blockwise, m, n):
    inputs = operands(m, n, 256, path.device, blockwise)
    frame = torch.full((m + 2, n + 16), 7.0, device=path.device, dtype=path.dtype)
    out = frame[1:-1, 8:-8]
    assert gemm(path, *inputs, out=out) is out
    assert_right(out, *inputs)
    out.fill_(7)
    assert (frame == 7).all()


@each_path
@each_kind
@pytest.mark.parametrize("dtype", [fp32, E8M0], ids=str)
def test_scales_that_differ_by_2_to_the_20_between_neighbours(path, blockwise, dtype):
    a, a_scales, b, b_scales = operands(130, 264, 384, path.device, blockwise)
    a_scales, b_scales = ((s * 2.0 ** (20 * torch.randint_like(s, -1, 2))).to(dtype) for s in (a_scales, b_scales))
    assert_right(gemm(path, a, a_scales, b, b_scales), a, a_scales, b, b_scales)


@each_path
@each_kind
@pytest.mark.parametrize("dtype", [bf16, E8M0], ids=str)
def test_a_checkpoints_scales_give_the_result_of_fp32(path, blockwise, dtype):
    a, a_scales, b, b_scales = operands(65, 272, 640, path.device, blockwise, binades=6, dtype=dtype)
    assert b_scales.is_contiguous()
    expected = gemm(path, a, a_scales.float(), b, b_scales.float())
    assert torch.equal(gemm(path, a, a_scales, b, b_scales), expected)
    assert torch.equal(gemm(path, a, a_scales.float(), b, b_scales), expected)


@each_path
@pytest.mark.parametrize("side", [1, 3], ids=["a", "b"])
def test_the_ends_of_e8m0(path, side):
    inputs = list(operands(16, 16, 128, path.device))
    inputs[4 - side] = inputs[4 - side] * 2.0**60
    inputs[side] = torch.tensor([0, 255, *[127] * 14], dtype=torch.uint8, device=path.device)[:, None].view(E8M0)
    result = gemm(path, *inputs)
    assert (result if side == 1 else result.T)[1].isnan().all()
    assert_right(result, *inputs)


@each_path
def test_every_e4m3_value_and_its_nan(path):
    a = torch.arange(256, dtype=torch.uint8, device=path.device).view(E4M3)[:, None]
    ones = torch.ones(256, 1, device=path.device)
    result = gemm(path, a, ones, ones[:8].to(E4M3), ones[:8])
    torch.testing.assert_close(result, a.to(path.dtype).expand(-1, 8), rtol=0, atol=0, equal_nan=True)


@each_path
def test_a_group_of_zeros_and_an_outlier_leave_the_other_groups_their_accuracy(path):
    x, weight = torch.randn(2, 16, 384, device=path.device)
    x[0, :128], x[1, 130], weight[:, 128:256] = 0, 1e4, 0
    inputs = *wb.quantize_fp8(x, backend=path.backend.replace("hopper", "triton")), *wb.quantize_fp8(weight)
    result, exact = gemm(path, *inputs), x.double() @ weight.double().T
    assert_right(result, *inputs, truncated=True)
    assert ((result - exact).norm(dim=1) < 0.08 * exact.norm(dim=1)).all()


@each_path
@each_kind
def test_strided_inputs(path, blockwise):
    a, a_scales, b, b_scales = operands(33, 260, 300, path.device, blockwise)
    views = [
        lambda x: x.T.contiguous().T,
        lambda x: torch.stack([x, x], 2)[..., 1],
        lambda x: torch.cat([x[:, :1], x], 1)[:, 1:],
        lambda x: x[:1].expand_as(x),
    ]
    for view in views:
        inputs = (
            view(a.view(torch.uint8)).view(E4M3),
            view(a_scales),
            view(b.view(torch.uint8)).view(E4M3),
            view(b_scales),
        )
        before = [x.clone() for x in inputs]
        assert_right(gemm(path, *inputs), *inputs)
        assert all(map(same_bytes, inputs, before))


@each_path
@pytest.mark.parametrize("layout", ["rows", "columns", "odd"])
def test_accumulate_adds_to_out_and_rounds_once(path, layout):
    inputs = operands(150, 200, 384, path.device)
    out = {"rows": path.randn(150, 200), "columns": path.randn(200, 150).T, "odd": path.randn(150, 201)[:, 1:]}[layout]
    out.copy_(-values(*inputs[:2]) @ values(*inputs[2:]).T)  # what is left is smaller than a second rounding
    before = out.clone()
    assert wb.fp8_gemm(*inputs, out=out, accumulate=True, backend=path.backend) is out
    assert_right(out, *inputs, before)
    assert out.count_nonzero() > out.numel() / 2 or path.dtype == fp32


@each_path
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 128), (8, 0, 128), (8, 8, 0)])
def test_empty_sizes(path, m, n, k):
    inputs, ones = operands(m, n, k, path.device), torch.ones(m, n, device=path.device, dtype=path.dtype)
    assert torch.equal(gemm(path, *inputs), ones * 0)
    assert torch.equal(gemm(path, *inputs, out=ones.clone(), accumulate=True), ones)


@each_gpu_path
@pytest.mark.parametrize(("m", "n", "k"), [(70_000, 32_768, 128), (16, 70_000, 32_768)], ids=["result", "operand"])
def test_past_2_to_the_31(path, m, n, k):
    if path.dtype == fp32:
        path = path._replace(dtype=bf16)
        m, n = n, m
    a, a_scales, b, b_scales = operands(m, n, k, "cuda")
    corner = gemm(path, a, a_scales, b, b_scales)[-9:, -300:]
    assert_right(corner, a[-9:], a_scales[-9:], b[-300:], b_scales[-300:])


@each_gpu_path
@each_kind
@pytest.mark.parametrize(("m", "n", "k"), [(3, 2112, 7168), (128, 7168, 2048), (777, 1000, 4304), (4100, 4200, 1024)])
def test_large_shapes_give_the_same_bits_on_every_run(path, blockwise, m, n, k):
    inputs = operands(m, n, k, path.device, blockwise)
    first = gemm(path, *inputs)
    assert_right(first, *inputs)
    assert all(torch.equal(gemm(path, *inputs), first) for _ in range(5))
