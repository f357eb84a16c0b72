import itertools
import re

import pytest
import torch

from workbench.kernels import jit
from workbench.kernels.attention import hopper as attention
from workbench.kernels.attention import ladder
from workbench.kernels.expect import FLOATS
from workbench.kernels.fp8 import hopper as fp8
from workbench.kernels.fp8 import tiles
from workbench.kernels.logp import hopper
from workbench.kernels.logp.screened import hopper as screened
from workbench.kernels.sampling import hopper as sampler

FORWARD = hopper.defines(True, True, False, False, False, False, False)


@pytest.mark.parametrize(("reduce", "store", "logits"), [(1, 0, 0), (1, 1, 0), (0, 1, 0), (1, 0, 1)])
def test_logp_tiles_compiles_to_asynchronous_products(reduce, store, logits):
    for bf16, entropy, bias, softcap in itertools.product([0, 1], [0] if logits else [0, 1], [0, 1], [0, 1]):
        for halves in (1, 2) if bf16 == entropy == bias == softcap or (logits and bias and softcap) else (2,):
            defines = hopper.defines(bf16, reduce, store, logits, entropy, bias, softcap, halves=halves)
            _, report = jit.compile_cubin("logp_tiles", defines)
            assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 256  # a few, in the hidden epilogue
            assert "Performance Loss" not in report and "warning" not in report  # such as WGMMAs that were serialised


@pytest.mark.parametrize("store", [0, 1])
def test_screened_tiles_compiles_to_asynchronous_products(store):
    for options in itertools.product([0, 1], repeat=3):
        _, report = jit.compile_cubin("screened_tiles", screened.defines(store, *options))
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 256
        assert "Performance Loss" not in report and "warning" not in report


@pytest.mark.parametrize("kind", [*((dtype, False) for dtype in FLOATS), (torch.float32, True)], ids=str)
def test_screened_product_compiles_to_asynchronous_products(kind):
    _, report = jit.compile_cubin("screened_product", screened.product_defines(*kind))
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 64
    assert "(C75" not in report and "warning" not in report


ANY_FILTER = 1, 1, 1, 1, 1
SAMPLERS = [(dtype, sampler.WIDTH, 512, aligned, 0, *ANY_FILTER) for dtype in FLOATS for aligned in (0, 1)]
SAMPLERS += [(torch.float32, hopper.BN, threads, 1, 1, *ANY_FILTER) for threads in (128, 256, 512)]
SAMPLERS += [(torch.bfloat16, sampler.WIDTH, 512, 1, 0, *(i == alone for i in range(5))) for alone in range(5)]


@pytest.mark.parametrize("variant", SAMPLERS, ids=str)
def test_sample_compiles(variant):
    _, report = jit.compile_cubin("sample", sampler.defines(*variant))
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 256 and "warning" not in report


@pytest.mark.parametrize(
    "kind",
    [(4, 4, 0, 0, 1, 0), (1, 1, 0, 0, 1, 0), (4, 4, 1, 0, 1, 0), (2, 1, 0, 1, 1, 1), (1, 2, 1, 0, 0, 1)],
    ids=str,
)
def test_every_fp8_tile_compiles_to_asynchronous_products(kind):
    for tile in tiles.menu(*kind[:3]):
        _, report = jit.compile_cubin("fp8_gemm", fp8.defines(fp8.Kind(*kind), tile))
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 256, tile
        assert "Performance Loss" not in report and "warning" not in report, tile


def test_the_fp8_fold_compiles():
    _, report = jit.compile_cubin("fp8_fold", (("ROWS", fp8.FOLD_ROWS),))
    assert " 0 bytes spill stores" in report and "warning" not in report


@pytest.mark.parametrize("dim", [8, 192, 320, 512])
@pytest.mark.parametrize(
    "types",
    [
        (torch.bfloat16, None, None, None),
        (torch.bfloat16, torch.int32, None, torch.float32),
        (torch.float16, torch.int64, torch.float16, torch.bfloat16),
    ],
    ids=str,
)
def test_attention_compiles_to_asynchronous_products(dim, types):
    _, report = jit.compile_cubin("attention", attention.defines(types[0], dim, *types[1:]))
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 32
    assert "(C75" not in report and "warning" not in report


@pytest.mark.parametrize("rung", ladder.RUNGS, ids=str)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_ladder_compiles_as_cuda(rung, arch):
    _, report = jit.compile_cubin(ladder.NAME, ladder.defines(rung, 512, 32, True, True, True), arch)
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 32 and "warning" not in report


def test_a_failed_compile_raises_with_the_compilers_message():
    with pytest.raises(RuntimeError, match="128-byte swizzle"):
        jit.compile_cubin("logp_tiles", tuple((dict(FORWARD) | {"BK": 32}).items()))


def test_the_cache_serves_a_second_process_and_notices_an_edit(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(jit, "CSRC", tmp_path)
    (tmp_path / "probe.cu").write_text('#include "value.cuh"\nextern "C" __global__ void probe(int* x) { *x = VALUE; }')
    (tmp_path / "value.cuh").write_text("#define VALUE 1")
    first = jit.cached_cubin("probe", ())
    with monkeypatch.context() as patch:
        patch.delattr(jit, "compile_cubin")
        assert jit.cached_cubin("probe", ()) == first
    (tmp_path / "value.cuh").write_text("#define VALUE 2")
    assert jit.cached_cubin("probe", ()) != first
