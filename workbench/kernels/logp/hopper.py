"""Launches `csrc/logp_tiles.cu`, the job of tiles.py on Hopper."""

import functools
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.kernels import backends, jit
from workbench.kernels.logp.tiles import Job, lost_share

BM, BN, STAGES = 128, 192, 5
THREADS = 384
BAND_BYTES = 12 << 20  # of hidden states, which stay in L2 while the vocabulary streams past them
FLAGS = "BF16", "REDUCE", "STORE", "LOGITS", "ENTROPY", "BIAS", "SOFTCAP"
ARGUMENTS = struct.Struct("10P 8i 2f")  # `Arguments` in logp_tiles.cu


class Schedule(NamedTuple):
    """A launch of a kernel that is built on `csrc/logp_products.cuh`."""

    blocks: int
    cluster: int
    band: int
    fetch_bytes: int

    def maps(self, hidden: Tensor, weight: Tensor) -> tuple[Any, Any]:
        return jit.tensor_map(hidden, BM), jit.tensor_map(weight, BN // 2, self.fetch_bytes)


def schedule(device: int, rows: int, row_bytes: int, tiles: int) -> Schedule:
    cluster = 2 if rows > BM else 1
    down, clusters = -(-rows // (cluster * BM)), backends.multiprocessors(device) // cluster
    band = -(-down // -(-rows * row_bytes // BAND_BYTES))  # even bands, since each reads all the weights
    if down == 1:  # memory bounds it then, so fewer clusters cost nothing, and a thin last wave would
        clusters = -(-tiles // -(-tiles // clusters))
    return Schedule(clusters * cluster, cluster, band, 256 if down == 1 else 128)


def shared_bytes(width: int = BN, stages: int = STAGES) -> int:
    """For `csrc/logp_stages.cuh`: the stages, staging, alignment and barriers."""
    return stages * (BM + width) * 128 + 8 * 2048 + 1024 + 16 * stages


def tile_defines(itemsize: int) -> jit.Defines:
    return ("BM", BM), ("BN", BN), ("BK", 128 // itemsize), ("STAGES", STAGES)


def defines(*flags: bool, halves: int = 2) -> jit.Defines:
    return *zip(FLAGS, flags, strict=True), *tile_defines(itemsize=2), ("HALVES", halves)


@functools.cache
def _kernels(device: int, *flags: bool) -> list[jit.Kernel]:
    """For at most half a tile of rows, and for more."""
    both = [defines(*flags, halves=halves) for halves in (1, 2)]
    jit.compile_together("logp_tiles", both)
    return [jit.load("logp_tiles", each, device, THREADS, shared_bytes()) for each in both]


def tile_columns(weight: Tensor) -> int:
    return BN


def run(job: Job) -> None:
    rows, depth = job.hidden.shape
    kernel = _kernels(
        job.hidden.get_device(),
        job.hidden.dtype == torch.bfloat16,
        job.partials is not None,
        job.out is not None,
        job.logits is not None,
        job.entropy,
        job.bias is not None,
        job.softcap is not None,
    )[rows > BM // 2]
    if rows == 0 or job.columns == 0:
        return
    plan = schedule(kernel.device, rows, depth * 2, -(-job.columns // BN))
    count, _, target, scale = job.packing
    vectors = count, target, scale, job.origin, job.constant, job.slope, job.bias, job.partials, job.picked
    arguments = ARGUMENTS.pack(
        *[0 if vector is None else vector.data_ptr() for vector in (*vectors, job.logits)],
        job.first,
        rows,
        job.start,
        job.columns,
        stored := 0 if job.out is None else job.out.shape[1],
        depth,
        plan.band,
        job.pitch,
        job.softcap or 1.0,
        lost_share(job.weight),
    )
    out = jit.NO_TENSOR_MAP if job.out is None or stored == 0 else jit.tensor_map(job.out, 16)
    kernel.launch(plan.blocks, plan.cluster, (*plan.maps(job.hidden, job.weight), out), arguments)
