"""What can be shown of the AMD kernels without a card: their resources, and the ladder's logic at both wave sizes."""

import ctypes
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.kernels.attention.oracle import Way
from workbench.kernels.attention import ladder
from workbench.kernels.attention.checks import checked
from workbench.studies import amd
from workbench.studies.prefill_attention_findings import fits_amd

each_rung = pytest.mark.parametrize("rung", ladder.RUNGS, ids=str)


@each_rung
@pytest.mark.skipif(amd.bitcode() is None, reason=amd.REMEDY)
@pytest.mark.parametrize(("target", "wave"), [*amd.WAVES.items(), ("gfx1151", 64)])
def test_a_rung_compiles_as_hip_and_fits(rung, target, wave):
    found = amd.compile_rung(rung, target, wave, 512, amd.bitcode())
    assert fits_amd(found | {"kernel": "rung"}) and found["wave"] == wave and found["lds_bytes"] > 32 << 10


@pytest.mark.parametrize("target", amd.WAVES)
@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "below_2_gb"),
    [(64, 512, "bfloat16", 1), (64, 512, "float16", 0), (8, 128, "bfloat16", 1)],
)
def test_the_triton_kernel_uses_the_matrix_units_and_fits(target, heads, dim, dtype, below_2_gb, monkeypatch):
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", str(below_2_gb))
    rows = amd.compile_portable(target, heads, dim, dtype)
    assert len(rows) == 4 and all(map(fits_amd, rows)), rows
    for change in {"spills": 1}, {"lds_bytes": 65_537}, {"matrix_instructions": 0}:
        assert not fits_amd(rows[0] | change)


@each_rung
@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
@pytest.mark.parametrize("wave", [32, 64])
def test_a_rung_is_right_at_both_wave_sizes(rung, wave, tmp_path):
    def on_the_cpu(*inputs, **options):
        launch = ladder.prepare(rung, checked(*inputs, **options), wave)
        library, source = tmp_path / f"{len(options)}.so", Path(__file__).with_name("on_the_cpu.h")
        command = ["g++", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-o", library, "-x", "c++", source]
        subprocess.run([*command, *ladder.flags(launch.defines), "-fno-gnu-unique"], check=True)
        pointers, sizes, scale = (
            [x.data_ptr() for x in launch.arguments[:7]],
            launch.arguments[7:-1],
            launch.arguments[-1],
        )
        arguments = (ctypes.c_void_p * 7)(*pointers), (ctypes.c_int * 7)(*sizes), ctypes.c_double(scale)
        ctypes.CDLL(library).launch(launch.blocks, *arguments)
        return launch.out

    way = Way(on_the_cpu, "cpu", torch.float32)
    way.check(*way.inputs(2, history=300, heads=3, dim=512)[:2], window=0)
    options = {"compressed": way.randn(50, 72), "ratio": 4, "position": 170, "mask": way.randn(2, 50)}
    way.check(*way.inputs(2, heads=9, dim=72), window=20, indices=way.indices(2, 40, 50), **options)


def test_on_rocm_the_ladder_goes_through_torchs_hiprtc(monkeypatch):
    compile_source = mock.create_autospec(ladder.runtime._nvrtc_compile, return_value=(b"code", ladder.NAME))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(ladder.runtime, "_nvrtc_compile", compile_source)
    monkeypatch.setattr(ladder.runtime, "_cuda_load_module", lambda code: SimpleNamespace(attention_ladder=code))
    assert ladder._kernel.__wrapped__(0, ladder.defines(ladder.Rung(3), 512, 64, False, False, True)) == b"code"
    source, flags = compile_source.call_args.args[0], compile_source.call_args.kwargs["nvcc_options"]
    assert "attention_ladder(" in source and {"-DWAVE=64", "-DRUNG=3", f"-I{ladder.CSRC}"} <= set(flags)


def test_too_many_scores_for_the_first_rungs_are_refused():
    p = checked(torch.zeros(1, 1, 4), torch.zeros(ladder.MOST_SCORES + 1, 4), window=0)
    with pytest.raises(ValueError, match="keeps at most 11,776 scores"):
        ladder.prepare(ladder.Rung(3), p, 32)
    assert ladder.prepare(ladder.Rung(5), p, 32).shared_bytes == 0
