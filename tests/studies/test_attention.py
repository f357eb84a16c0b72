"""The attention notebook's counts, peers and libraries."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.attention.oracle import Way
from tests.races import each_device, quick, softmax
from workbench.measure import study
from workbench.report import tables
from workbench.studies import blas, prefill_attention, projections
from workbench.studies.attention_contenders import Flex, sdpa


@pytest.mark.parametrize(
    ("layer", "compressed"), [("raw", 0), ("ratio 128", 128 + 2 * 45), ("ratio 4", 4 * 45 + 10 * 261)]
)
def test_only_the_pairs_that_are_seen_count(layer, compressed):
    case = {"layer": layer, "tokens": 300, "heads": 2, "head_dim": 8, "window": 100, "dtype": "bfloat16"}
    work = prefill_attention.work(case | ({"top_k": 10} if layer == "ratio 4" else {}))
    assert work.flops == 4 * 2 * 8 * (5050 + 200 * 100 + compressed)


@pytest.mark.parametrize(
    ("peer", "device", "dtype"),
    [(sdpa, "cpu", torch.float32), pytest.param(Flex(), "cuda", torch.bfloat16, marks=pytest.mark.gpu)],
)
def test_a_peer_computes_the_same_op(peer, device, dtype):
    way = Way(peer, device, dtype)
    indices = torch.rand(600, 150, device=device).topk(40).indices - 5
    way.check(
        *way.inputs(600, 0), compressed=way.randn(150, 64), ratio=4, indices=indices, slack=500 * (peer != sdpa) + 1
    )


@pytest.mark.parametrize(
    ("granted", "warning", "note"),
    [("Cublaslt", "", None), ("Cublas", "", "on this card"), ("Cublaslt", "bgemm_internal_cublaslt error: ", "failed")],
)
def test_a_fall_back_to_blas_is_noted(granted, warning, note, monkeypatch):
    asked, answer = [], getattr(torch._C._BlasBackend, granted)
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda x=None: asked.append(x) or answer)
    study.NOTES.clear()
    blas.on(blas.BLASLT, lambda x: warnings.warn(warning, stacklevel=1))(SimpleNamespace(is_cuda=True))
    assert [note in text for text in study.NOTES] == [True] * bool(note) and asked == [None, blas.BLASLT, answer]


def test_a_note_stands_in_its_own_row_alone():
    rows = quick({"noted": lambda x: study.note("fell <back>") or softmax(x), "torch": softmax})
    assert rows["noted"]["note"] == "fell <back>" and "note" not in rows["torch"]
    assert "noted (fell &lt;back&gt;)" in tables.timings({"rows": list(rows.values())}).html


@each_device
def test_q8_0_has_ggufs_layout_and_half_a_step_of_error(device):
    weight = torch.randn(6, 64, device=device)
    weight[0] = 0
    blocks = projections.to_q8_0(weight)
    step = weight.view(6, 2, 32).abs().amax(-1, keepdim=True) / 127
    assert blocks.shape == (6, 2, 34) and torch.equal(blocks[..., :2].view(torch.float16), step.half())
    assert ((projections.in_fp16(blocks) - weight).view(6, 2, 32).abs() <= 0.63 * step).all()
