"""Each tile of the Hopper kernel, whether or not the model would pick it, and the fold."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.kernels.fp8.oracle import assert_right, on_hopper, operands, values
from tests.kernels.paths import bf16, fp32
from workbench.kernels import jit
from workbench.kernels.fp8 import hopper, tiles
from workbench.kernels.fp8.problem import E4M3, E8M0, Product

H100 = 0, 132, 66, 39, 30, 22, 17


def run(product, plan):
    shape = *product.out.shape, product.a.shape[1]
    hopper.run(product, hopper.prepare(0, hopper.kind_of(product), plan, *shape))


@on_hopper
@pytest.mark.parametrize(
    ("scales", "blockwise", "dtype", "n", "accumulate"),
    [
        (fp32, False, bf16, 520, False),
        (fp32, True, bf16, 520, False),
        (E8M0, False, bf16, 520, False),
        (E8M0, False, fp32, 520, True),
        (bf16, False, bf16, 523, True),
        (E8M0, True, fp32, 523, False),
    ],
    ids=str,
)
def test_every_tile_split_and_pairing(path, scales, blockwise, dtype, n, accumulate):
    inputs = operands(300, n, 1552, "cuda", blockwise, dtype=scales)
    before = torch.randn(300, n, device="cuda", dtype=dtype)
    for tile in tiles.menu(scales.itemsize, scales.itemsize, blockwise):
        splits = [tiles.Plan(tile, split) for split in tiles.SPLITS if tile.can_split(split)]
        for plan in tiles.Plan(tile), tiles.Plan(tile, paired=True), *splits:
            run(product := Product(*inputs, before.clone(), accumulate), plan)
            assert_right(product.out, *inputs, before if accumulate else 0)


@on_hopper
@pytest.mark.parametrize("k", [128, 640])
def test_every_tile_over_many_waves_and_bands(path, k):
    inputs = operands(4400, 4300, k, "cuda", dtype=E8M0)
    for tile in tiles.menu(1, 1, False):
        run(product := Product(*inputs, torch.zeros(4400, 4300, device="cuda"), False), tiles.Plan(tile, paired=True))
        assert_right(product.out, *inputs)


def mixed_rows():
    """Rows that fold, among rows that must not."""
    x = torch.randn(600, 2576, device="cuda")
    x[1], x[2, 256:384], x[3] = 0, 0, x[3] * 100
    x[300, 5], x[301, 2570], x[302, 128:256] = 1e4, 1e4, x[302, 128:256] * 2.0**-20
    q, scales = wb.quantize_fp8(x, power_of_two=True)
    q.view(torch.uint8)[303] &= 0x8F  # values near the smallest, which any shift would round
    scales.view(torch.uint8)[303, 3] += 2
    scales.view(torch.uint8)[304, 7] = 255
    return q, scales


@on_hopper
def test_the_fold_rounds_below_2_to_the_minus_14_of_a_group_and_marks_the_rows_that_it_leaves(path):
    q, scales = mixed_rows()
    folded, left = hopper.fold(q, scales)
    assert left[:, 0].signbit().nonzero()[:, 0].tolist() == [300, 301, 302, 303, 304]
    assert (left[:300] == left[:300, :1]).all()
    before, after = (torch.nn.functional.pad(values(*each), (0, 112)) for each in ((q, scales), (folded, left.abs())))
    before, after = (torch.cat([x[:304], x[305:]]).view(599, -1, 128) for x in (before, after))
    assert ((after - before).abs() <= before.abs().amax(2, keepdim=True) * 2**-14).all()


@on_hopper
def test_folded_tiles_are_right_beside_rows_that_cannot_fold(path):
    a, b = mixed_rows(), mixed_rows()
    b[0].view(torch.uint8)[:50, :128] = 0  # so that these columns show what row 300 holds beside its outlier
    for tile in (tile for tile in tiles.menu(1, 1, False) if tile.folded):
        run(product := Product(*a, *b, torch.zeros(600, 600, device="cuda"), False), tiles.Plan(tile, paired=True))
        assert_right(product.out, *a, *b, truncated=True)


@on_hopper
def test_a_new_row_count_compiles_nothing(path, monkeypatch):
    weight = wb.quantize_fp8(torch.randn(4096, 2048, device="cuda"), power_of_two=True)
    x = torch.randn(5000, 2048, device="cuda")
    wb.fp8_gemm(*wb.quantize_fp8(x[:3], power_of_two=True), *weight)
    monkeypatch.delattr(jit, "cached_cubin")
    for m in 1, 17, 64, 129, 1000, 5000:
        a = wb.quantize_fp8(x[:m], power_of_two=True)
        assert_right(wb.fp8_gemm(*a, *weight), *a, *weight, truncated=True)


@on_hopper
def test_a_chain_of_early_launches_waits_for_each_result(path):
    weight, x = wb.quantize_fp8(torch.randn(2048, 2048, device="cuda") / 45), torch.randn(64, 2048, device="cuda")

    def chain(between):
        y = x
        for _ in range(20):
            quantized = wb.quantize_fp8(y)
            between()
            y = wb.fp8_gemm(*quantized, *weight)
            between()
        return y

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    graph.replay()
    assert torch.equal(result, expected)


@on_hopper
@pytest.mark.parametrize("dtype", [bf16, fp32], ids=str)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_the_error_is_within_a_tenth_of_cublas(path, dtype, power_of_two):
    (a, a_scales), (b, b_scales) = (
        wb.quantize_fp8(torch.randn(4096, 4096, device="cuda"), power_of_two=power_of_two) for _ in range(2)
    )
    exact = values(a, a_scales) @ values(b, b_scales).T
    theirs = torch._scaled_mm(a, b.T, a_scales.float(), b_scales.float().T, out_dtype=dtype)
    assert a.dtype == E4M3
    assert (wb.fp8_gemm(a, a_scales, b, b_scales, out_dtype=dtype) - exact).norm() <= 1.1 * (theirs - exact).norm()


@given(*[st.integers(1, 1 << 17)] * 3, st.sampled_from([1, 2, 4]), st.booleans())
def test_any_shape_gets_a_plan_that_the_kernel_can_run(m, n, k, scale_bytes, blockwise):
    plan = tiles.choose(tiles.menu(scale_bytes, scale_bytes, blockwise), m, n, k, blockwise, H100)
    assert plan.split == 1 or (plan.tile.can_split(plan.split) and plan.split <= -(-k // 128) and not plan.paired)
    assert not plan.tile.folded or (scale_bytes == 1 and k % 16 == 0)
    assert plan.tile.stages >= 3
