"""Launches `csrc/screened_tiles.cu`, the job of tiles.py on Hopper."""

import functools
import math
import struct

from workbench.kernels import jit
from workbench.kernels.logp import hopper as exact
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened.tiles import Job

WIDTH = exact.BN
FLAGS = "STORE", "ENTROPY", "BIAS", "SOFTCAP"
ARGUMENTS = struct.Struct("7P 13i 2f 0P")  # `Arguments` in screened_tiles.cu


def defines(*flags: int) -> jit.Defines:
    return *zip(FLAGS, flags, strict=True), ("STEPS", rules.STEPS), *exact.tile_defines(itemsize=1)


@functools.cache
def _kernel(device: int, *flags: int) -> jit.Kernel:
    return jit.load("screened_tiles", defines(*flags), device, exact.THREADS, exact.SHARED_BYTES)


def lost_share(depth: int) -> float:
    """In FP8, WGMMA cuts each product towards 0 at the 13th bit of the sum. A high logit has more positive products
    than negative ones, so it shrinks. This share cancels the mean error of logp on peaked rows at depths of 2,048 and
    4,096, by interpolation between no correction on the CPU and a larger one on an H100."""
    return math.sqrt(depth) * 2.5e-5


def run(job: Job) -> None:
    flags = job.partials is None, job.entropy, job.bias, job.softcap is not None
    kernel, depth = _kernel(job.hidden.device.index, *flags), job.hidden.shape[1]
    plan = exact.schedule(kernel.device, job.rows, depth, job.tiles)
    pointers = job.scored, job.records, job.head.terms, job.head.tiles, job.partials, job.by_row, job.by_token
    arguments = ARGUMENTS.pack(
        *[0 if tensor is None else tensor.data_ptr() for tensor in pointers],
        job.first,
        job.rows,
        job.padded_rows,
        job.first_tile,
        job.tiles,
        job.part_tiles,
        0 if job.partials is None else job.partials.shape[1],
        *[0 if matrix is None else matrix.stride(0) for matrix in (job.head.terms, job.by_row, job.by_token)],
        job.stored_columns,
        depth,
        plan.band,
        job.softcap or 1.0,
        lost_share(depth),
    )
    kernel.launch(plan.blocks, plan.cluster, plan.maps(job.hidden, job.head.codes), arguments)
