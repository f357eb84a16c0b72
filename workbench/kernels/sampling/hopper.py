"""Launches `csrc/sample.cu`."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from workbench.kernels import backends, jit
from workbench.kernels.logp.problem import as_rows
from workbench.kernels.sampling.problem import Problem, Sample, Settings, Slab

THREADS, WIDTH = 512, 128
FLAGS = "ALIGNED", "SUMMARISED", "TOP_K", "TOP_P", "MIN_P", "UNFILTERED"
LARGEST_CLUSTER = 8
SHARE = 8192  # logits; a block with fewer is not worth its place in a cluster


class _Setting(ctypes.Structure):
    _fields_ = (
        ("rows", ctypes.c_void_p),
        ("whole", ctypes.c_int64),
        ("real", ctypes.c_float),
        *[(name, ctypes.c_short) for name in ("stride", "size")],
    )


class _Arguments(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("logits", "summaries", *Sample._fields)],
        *[(name, ctypes.c_int64) for name in ("outer_stride", "inner_stride", "step")],
        *[(name, ctypes.c_int) for name in ("inner", "vocab", "first", "support_size", "span")],
        *[(name, _Setting) for name in Settings._fields],
    )


def _setting(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.data_ptr(), 0, 0, value.itemsize if value.ndim else 0, value.itemsize
    return (None, 0, value) if isinstance(value, float) else (None, value, value)


def _filters(s: Settings, vocab: int) -> tuple[bool, ...]:
    """Whether a row can have top-k, top-p, min-p, and none of them. The code for the rest is left out."""
    k = None if isinstance(s.top_k, Tensor) else 0 < s.top_k < vocab
    p = None if isinstance(s.top_p, Tensor) else s.top_p < 1
    least = None if isinstance(s.min_p, Tensor) else s.min_p > 0
    return k is not False, p is not False, least is not False, not (k or p or least)


def defines(dtype: torch.dtype, width: int, *flags: bool) -> jit.Defines:
    types = ("BF16", dtype == torch.bfloat16), ("FP16", dtype == torch.float16)
    return *types, *zip(FLAGS, flags, strict=True), ("WIDTH", width), ("THREADS", THREADS)


@functools.cache
def _kernel(device: int, vocab: int, dtype: torch.dtype, width: int, *flags: bool) -> jit.Kernel:
    tile_bytes = 8 + 4 + 2  # its tally, its maximum, and its place among the active tiles
    return jit.load("sample", defines(dtype, width, *flags), device, THREADS, -(-vocab // width) * tile_bytes)


def cluster_size(rows: int, vocab: int, multiprocessors: int) -> int:
    """Blocks a row: the most that leave each its own multiprocessor. The result does not depend on it."""
    return 1 << max(min(multiprocessors // rows, vocab // SHARE, LARGEST_CLUSTER), 1).bit_length() - 1


def _launch(p: Problem, out: Sample, logits: Tensor, slab: Slab | None) -> None:
    device, (outer, inner, vocab) = logits.device.index, logits.shape
    width = WIDTH if slab is None else slab.width
    outer_stride, inner_stride, step = logits.stride()
    whole_runs = step == 1 and (logits.data_ptr() | (outer_stride | inner_stride | vocab) * logits.itemsize) % 16 == 0
    flags = whole_runs or slab is not None, slab is not None, *_filters(p.settings, vocab)
    kernel = _kernel(device, vocab, logits.dtype, width, *flags)
    cluster = cluster_size(outer * inner, vocab, backends.multiprocessors(device))
    arguments = _Arguments(
        logits.data_ptr(),
        None if slab is None else slab.summaries.data_ptr(),
        *[None if result is None else result.data_ptr() for result in out],
        *logits.stride(),
        inner,
        vocab,
        0 if slab is None else slab.first,
        p.support,
        -(-vocab // (width * cluster)),
        *map(_setting, p.settings),
    )
    kernel.launch(outer * inner * cluster, cluster, (), arguments)


def from_logits(p: Problem, out: Sample) -> None:
    _launch(p, out, as_rows(p.x), None)


def from_summaries(p: Problem, slab: Slab, out: Sample) -> None:
    _launch(p, out, slab.logits[None], slab)
