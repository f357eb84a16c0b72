"""Launches `csrc/fp8_gemm.cu`, and before it `csrc/fp8_fold.cu` where that pays."""

import functools
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.kernels import backends, jit
from workbench.kernels.fp8 import tiles
from workbench.kernels.fp8.problem import Product, as_bytes, empty_operand, empty_scales, groups_in
from workbench.kernels.fp8.tiles import Plan, Tile

ADDRESSES, SIZES = struct.Struct("4P 5q"), struct.Struct("7i 8I 0q")  # `Arguments` in fp8_tile.cuh
FOLD_ARGUMENTS, FOLD_ROWS = struct.Struct("4P 5q 2i"), 8  # and in fp8_fold.cu
BAND_ROWS = 2048  # that stay in L2 while the other operand streams past them


class Kind(NamedTuple):
    """What a call compiles in, whatever its shape."""

    a_scale_bytes: int
    b_scale_bytes: int
    blockwise: bool
    fp32_out: bool
    aligned: bool  # whether the result's rows are whole 16 bytes
    accumulate: bool


class Launch(NamedTuple):
    """All that follows from a plan and a shape."""

    plan: Plan
    kernel: jit.Kernel
    blocks: int
    fetch_bytes: int
    sizes: bytes


def kind_of(p: Product) -> Kind:
    size = p.out.itemsize
    aligned = (p.out.data_ptr() | (p.out.stride(0) | p.out.shape[1]) * size) % 16 == 0
    return Kind(p.a_scales.itemsize, p.b_scales.itemsize, p.blockwise, size == 4, aligned, p.accumulate)


def defines(kind: Kind, tile: Tile) -> jit.Defines:
    x_scale, y_scale = kind[1::-1] if tile.swapped else kind[:2]
    values = kind._asdict() | tile._asdict() | {"small": tile.small, "stages": tile.stages}
    values |= {"x_scale": x_scale, "y_scale": 4 if tile.folded else y_scale}
    return tuple((name.upper(), value) for name, value in values.items() if not name.endswith("_bytes"))


def _fold_kernel(device: int) -> jit.Kernel:
    return jit.load("fp8_fold", (("ROWS", FOLD_ROWS),), device, 32 * FOLD_ROWS, 0)


@functools.cache
def kernels(device: int, kind: Kind) -> dict[Tile, jit.Kernel]:
    """Every tile at once, so that no later shape compiles."""

    def load(tile: Tile) -> jit.Kernel:
        return jit.load("fp8_gemm", defines(kind, tile), device, 128 * (tile.warpgroups + 1), tiles.SHARED_BYTES)

    menu = tiles.menu(*kind[:3])
    if any(tile.folded for tile in menu):
        _fold_kernel(device)
    jit.compile_together("fp8_gemm", [defines(kind, tile) for tile in menu])
    return {tile: load(tile) for tile in menu}


@functools.cache
def resident_clusters(device: int, kind: Kind) -> tuple[int, ...]:
    kernel = next(iter(kernels(device, kind).values()))  # each takes a whole multiprocessor
    return 0, *(kernel.resident_clusters(size) for size in range(1, max(tiles.SPLITS) + 1))


def prepare(device: int, kind: Kind, plan: Plan, m: int, n: int, k: int) -> Launch:
    (down, across), groups = plan.grid(m, n), groups_in(k)
    items, band = down * across, min(BAND_ROWS // plan.tile.height, down)
    waves = -(-items // resident_clusters(device, kind)[plan.cluster])
    clusters = items if plan.split > 1 else -(-items // waves)  # no more than even waves need: the rest draw no power
    divisors = [x for d in (plan.split, band * across, band, down % band or band) for x in (d, 0xFFFFFFFF // d)]
    rows, columns = (n, m) if plan.tile.swapped else (m, n)
    sizes = SIZES.pack(rows, columns, groups, items, clusters, plan.paired, down // band * band * across, *divisors)
    long_stream = plan.tile.small and groups > 32 * plan.split
    return Launch(plan, kernels(device, kind)[plan.tile], clusters * plan.cluster, 256 if long_stream else 128, sizes)


@functools.lru_cache(maxsize=4096)
def _plan(device: int, kind: Kind, m: int, n: int, k: int) -> Plan:
    return tiles.choose(list(kernels(device, kind)), m, n, k, kind.blockwise, resident_clusters(device, kind))


@functools.lru_cache(maxsize=4096)
def _launch_for(device: int, kind: Kind, m: int, n: int, k: int) -> Launch:
    step = 16 if m <= 64 else 64  # near row counts share a plan, which takes longer to find than a small product
    return prepare(device, kind, _plan(device, kind, -(-m // step) * step, n, k), m, n, k)


def _readable(q: Tensor) -> Tensor:
    """The operand itself, or a copy if TMA cannot read it."""
    return q if backends.in_whole_rows(q) else as_bytes(empty_operand(q)).copy_(as_bytes(q))


def _readable_scales(scales: Tensor) -> Tensor:
    step, pitch = scales.stride()
    if step == 1 and (scales.data_ptr() | pitch * scales.itemsize) % 16 == 0 and pitch >= scales.shape[0]:
        return scales
    return as_bytes(empty_scales(scales, scales.shape, scales.dtype)).copy_(as_bytes(scales.detach()))


def _scale_map(scales: Tensor, box: int) -> Any:
    return jit.encode_map(scales.data_ptr(), scales.itemsize, scales.shape[::-1], scales.stride()[::-1], 1, box)


def fold(q: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The same operand, with fp32 scales that are constant along each row that allows it."""
    folded, left = empty_operand(q), empty_scales(q, scales.shape, torch.float32)
    strides = q.stride(0), *scales.stride(), folded.stride(0), left.stride(1)
    arguments = FOLD_ARGUMENTS.pack(*[x.data_ptr() for x in (q, scales, folded, left)], *strides, *q.shape)
    _fold_kernel(q.get_device()).launch(-(-q.shape[0] // FOLD_ROWS), 1, (), arguments, early=True)
    return folded, left


def run(p: Product, launch: Launch) -> None:
    plan, tile, blockwise = launch.plan, launch.plan.tile, p.blockwise
    a, a_scales, b, b_scales = _readable(p.a), p.a_scales, _readable(p.b), p.b_scales
    if tile.folded and tile.swapped:
        a, a_scales = fold(a, a_scales)
    elif tile.folded:
        b, b_scales = fold(b, b_scales)
    a_scales, b_scales = _readable_scales(a_scales), b_scales if blockwise else _readable_scales(b_scales)

    order = -1 if tile.swapped else 1
    (x, y), (a_box, b_box) = (a, b)[::order], (tile.height, tile.width)[::order]
    scale_maps = _scale_map(a_scales, a_box), jit.NO_TENSOR_MAP if blockwise else _scale_map(b_scales, b_box)
    x_map = jit.tensor_map(x, tile.height >> plan.paired, launch.fetch_bytes)
    maps = x_map, jit.tensor_map(y, tile.width, launch.fetch_bytes), *scale_maps[::order]
    addresses = ADDRESSES.pack(
        a.data_ptr(), b.data_ptr(), b_scales.data_ptr(), p.out.data_ptr(),
        a.stride(0), b.stride(0), *b_scales.stride(), p.out.stride(0),
    )  # fmt: skip
    launch.kernel.launch(launch.blocks, plan.cluster, maps, addresses + launch.sizes, early=True)


def multiply(p: Product) -> None:
    run(p, _launch_for(p.out.get_device(), kind_of(p), *p.out.shape, p.a.shape[1]))
