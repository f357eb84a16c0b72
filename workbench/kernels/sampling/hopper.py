"""Launches `csrc/sample.cu`."""

import functools
import itertools
import struct
from typing import Any

import torch
from torch import Tensor

from workbench.kernels import backends, jit
from workbench.kernels.logp.problem import as_rows
from workbench.kernels.sampling.problem import Problem, Sample, Settings, Slab, kinds_of_row

WIDTH = 128
FLAGS = "ALIGNED", "SUMMARISED", "GREEDY", "TOP_K", "TOP_P", "MIN_P", "UNFILTERED"
LARGEST_CLUSTER = 8
SHARE = 8192  # logits; a block with fewer is not worth its place in a cluster
# `Arguments` in sample.cu, which ends in six of `Setting` in filters.cuh.
ARGUMENTS = struct.Struct("7P 3q 5i" + " Pqfhh" * len(Settings._fields))


def _setting(value: Any) -> tuple[Any, ...]:
    if type(value) is float:
        return 0, 0, value, 0, 0
    if type(value) is int:
        return 0, value, 0, 0, 0
    return value.data_ptr(), 0, 0, value.itemsize if value.ndim else 0, value.itemsize


def threads_for(vocab: int) -> int:
    """A narrow row would leave most of a large block idle. Only the largest can share a row."""
    return 128 if vocab <= 4096 else 256 if vocab < 2 * SHARE else 512


def defines(dtype: torch.dtype, width: int, threads: int, *flags: bool) -> jit.Defines:
    types = ("BF16", dtype == torch.bfloat16), ("FP16", dtype == torch.float16)
    return *types, *zip(FLAGS, flags, strict=True), ("WIDTH", width), ("THREADS", threads)


@functools.cache
def _kernel(device: int, vocab: int, dtype: torch.dtype, width: int, *flags: bool) -> jit.Kernel:
    tile_bytes = 8 + 4 + 2  # its tally, its maximum, and its place among the active tiles
    threads = threads_for(vocab)
    return jit.load("sample", defines(dtype, width, threads, *flags), device, threads, -(-vocab // width) * tile_bytes)


def cluster_size(rows: int, vocab: int, multiprocessors: int) -> int:
    """Blocks a row: the most that leave each its own multiprocessor. The result does not depend on it.

    A cluster lies within one group of 16 or so multiprocessors, so clusters of more than two cannot use them all.
    """
    fitting = max(multiprocessors * 7 // 8 // rows, min(multiprocessors // rows, 2))
    return max(min(fitting, vocab // SHARE, LARGEST_CLUSTER), 1)


def _launch(p: Problem, out: Sample, logits: Tensor, slab: Slab | None) -> None:
    rows = logits if logits.ndim == 2 else as_rows(logits)
    outer, inner, vocab = (1, *rows.shape)[-3:]
    outer_stride, inner_stride, step = (0, *rows.stride())[-3:]
    device, address, s = rows.get_device(), rows.data_ptr(), p.settings
    if slab is None:
        aligned = step == 1 and (address | (outer_stride | inner_stride | vocab) * rows.itemsize) % 16 == 0
        width, summaries, first = WIDTH, 0, 0
    else:  # its rows are whole tiles, with -inf past the vocabulary
        aligned, width, summaries, first = True, slab.width, slab.summaries.data_ptr(), slab.first
    kernel = _kernel(device, vocab, rows.dtype, width, aligned, slab is not None, *kinds_of_row(s, vocab))
    cluster = cluster_size(outer * inner, vocab, backends.multiprocessors(device))
    arguments = ARGUMENTS.pack(
        address, summaries, *[0 if result is None else result.data_ptr() for result in out],
        outer_stride, inner_stride, step, inner, vocab, first, p.support, -(-vocab // (width * cluster)),
        *itertools.chain(*map(_setting, s)),
    )  # fmt: skip
    kernel.launch(outer * inner * cluster, cluster, (), arguments)


def from_logits(p: Problem, out: Sample) -> None:
    _launch(p, out, p.x, None)


def from_summaries(p: Problem, slab: Slab, out: Sample) -> None:
    _launch(p, out, slab.logits, slab)
