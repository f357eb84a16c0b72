"""Launches `csrc/screened_tiles.cu` and `csrc/screened_product.cu`: tiles.py and product.py on Hopper."""

import functools
import math
import struct

import torch

from workbench.kernels import backends, jit
from workbench.kernels.logp import hopper as exact
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.screened.product import Product
from workbench.kernels.logp.screened.tiles import Job

WIDTH = exact.BN
FLAGS = "STORE", "ENTROPY", "BIAS", "SOFTCAP"
ARGUMENTS = struct.Struct("7P 12i 4f")  # `Arguments` in screened_tiles.cu
PRODUCT_ARGUMENTS = struct.Struct("4P 2q 12i f 0P")  # and in screened_product.cu
PRODUCT_WIDTH, PRODUCT_STAGES, PRODUCT_BAND = 256, 4, 8


def defines(*flags: int) -> jit.Defines:
    return *zip(FLAGS, flags, strict=True), *exact.tile_defines(itemsize=1)


@functools.cache
def _kernel(device: int, *flags: int) -> jit.Kernel:
    return jit.load("screened_tiles", defines(*flags), device, exact.THREADS, exact.shared_bytes())


def lost_share(depth: int) -> float:
    """In FP8, WGMMA cuts each product towards 0 at the 13th bit of the sum. A high logit has more positive products
    than negative ones, so it shrinks. This share cancels the mean error of logp on peaked rows, to within 4e-4 on an
    H100 at depths of 512 to 8,192."""
    return 6.5e-4 + math.sqrt(depth) * 1.1e-5


def run(job: Job) -> None:
    flags = job.partials is None, job.entropy, job.bias, job.softcap is not None
    kernel, depth = _kernel(job.hidden.device.index, *flags), job.hidden.shape[1]
    if job.rows == 0:
        return
    plan = exact.schedule(kernel.device, job.rows, depth, job.tiles)
    pointers = job.scored, job.records, job.head.terms, job.head.tiles, job.partials, job.tops, job.out
    arguments = ARGUMENTS.pack(
        *[0 if tensor is None else tensor.data_ptr() for tensor in pointers],
        job.first,
        job.rows,
        job.padded_rows,
        job.first_tile,
        job.tiles,
        job.part_tiles,
        *job.reduced_tiles,
        job.head.terms.stride(0),
        job.pitch,
        depth,
        plan.band,
        job.softcap or 1.0,
        lost_share(depth),
        rules.STEP,
        rules.STEP_BIAS,
    )
    kernel.launch(plan.blocks, plan.cluster, plan.maps(job.hidden, job.head.codes), arguments)


def product_defines(dtype: torch.dtype, paired: bool) -> jit.Defines:
    sizes = ("BM", exact.BM), ("BN", PRODUCT_WIDTH), ("BK", 128), ("STAGES", PRODUCT_STAGES)
    return ("BF16", dtype == torch.bfloat16), ("NARROW", dtype.itemsize == 2), ("PAIRED", paired), *sizes


@functools.cache
def _product_kernel(device: int, dtype: torch.dtype, paired: bool) -> jit.Kernel:
    shared_bytes = exact.shared_bytes(PRODUCT_WIDTH, PRODUCT_STAGES)
    return jit.load("screened_product", product_defines(dtype, paired), device, exact.THREADS, shared_bytes)


def multiply(p: Product) -> None:
    (depth, height), (pitch, step) = p.a.shape, p.out.stride()
    over_rows = p.dealt is not None
    paired = pitch == 1 and not over_rows and (len(p.out) | step | p.out.data_ptr() // 4) % 2 == 0
    kernel = _product_kernel(p.a.device.index, p.out.dtype, paired)
    if height == 0:
        return
    run = 4 if over_rows else 8  # a token's products may share one sign for all rows, and summing those well costs 2.5%
    arguments = PRODUCT_ARGUMENTS.pack(
        *[tensor.data_ptr() for tensor in (p.scored, p.row_scales, p.column_scales, p.out)], pitch, step, height,
        *p.out.shape, depth, p.first, over_rows, p.add, *p.layout, PRODUCT_BAND, run,
        2**15 / (rules.LARGEST**2 * depth),
    )  # fmt: skip
    maps = jit.tensor_map(p.a, 128), jit.tensor_map(p.b, PRODUCT_WIDTH // 2)
    kernel.launch(backends.multiprocessors(kernel.device) // 2 * 2, 2, maps, arguments)
