"""Launches `csrc/logp_tiles.cu`, the job of tiles.py on Hopper."""

import functools
import struct

import torch
from torch import Tensor

from workbench.kernels import backends, jit
from workbench.kernels.logp.tiles import Job

BM, BN, BK, STAGES = 128, 192, 64, 5
THREADS = 384
SHARED_BYTES = STAGES * (BM + BN) * BK * 2 + 8 * 2048 + 1024 + 16 * STAGES  # stages, staging, alignment, barriers
BAND_BYTES = 12 << 20  # of hidden states, which stay in L2 while the vocabulary streams past them
FLAGS = "BF16", "REDUCE", "STORE", "LOGITS", "ENTROPY", "BIAS", "SOFTCAP"
ARGUMENTS = struct.Struct("10P 8i 2f")  # `Arguments` in logp_tiles.cu


def defines(*flags: bool) -> jit.Defines:
    return *zip(FLAGS, flags, strict=True), ("BM", BM), ("BN", BN), ("BK", BK), ("STAGES", STAGES)


@functools.cache
def _kernel(device: int, *flags: bool) -> jit.Kernel:
    return jit.load("logp_tiles", defines(*flags), device, THREADS, SHARED_BYTES)


def tile_columns(weight: Tensor) -> int:
    return BN


def lost_share(depth: int) -> float:
    """WGMMA truncates where IEEE rounds: each step of 16 pulls a partial sum a fraction of an ulp towards 0. Over
    Gaussian operands that comes to 1.6e-8 of the final sum a step. Giving it back removes most of the error."""
    return depth / 16 * 1.6e-8


def run(job: Job) -> None:
    kernel = _kernel(
        job.hidden.device.index,
        job.hidden.dtype == torch.bfloat16,
        job.partials is not None,
        job.out is not None,
        job.logits is not None,
        job.entropy,
        job.bias is not None,
        job.softcap is not None,
    )
    rows, depth = job.hidden.shape
    if rows == 0 or job.columns == 0:
        return
    cluster = 2 if rows > BM else 1
    blocks = -(-rows // (cluster * BM))
    band = -(-blocks // -(-rows * depth * 2 // BAND_BYTES))  # even bands, since each reads all the weights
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
        band,
        job.pitch,
        job.softcap or 1.0,
        lost_share(depth),
    )
    out = jit.NO_TENSOR_MAP if job.out is None or stored == 0 else jit.tensor_map(job.out, 16)
    maps = jit.tensor_map(job.hidden, BM), jit.tensor_map(job.weight, BN // 2, 256 if blocks == 1 else 128), out
    clusters, tiles = backends.multiprocessors(kernel.device) // cluster, -(-job.columns // BN)
    if blocks == 1:  # memory bounds it then, so fewer clusters cost nothing, and a thin last wave would
        clusters = -(-tiles // -(-tiles // clusters))
    kernel.launch(clusters * cluster, cluster, maps, arguments)
