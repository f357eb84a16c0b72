"""The job of tiles.py in portable Triton: a program a tile, bound by the matrix units."""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from workbench.kernels import launch
from workbench.kernels.bands import tile_of_program
from workbench.kernels.launch import INTERPRETED, Int, Ptr, Val, kernel
from workbench.kernels.logp.softmax import LARGEST, exponential, soft_cap, through_cap
from workbench.kernels.logp.tiles import Job, head_arguments

BAND = tl.constexpr(16)  # row blocks that walk the vocabulary together, so that they share its tiles in L2


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@functools.cache
def _tile(dtype: torch.dtype, device: torch.device) -> Tile:
    """By type and device alone: a choice by row count would change a row's bits with its batch."""
    if INTERPRETED:
        return Tile(64, 256, 64, 4, 1)
    shared_kib = launch.shared_kib(device)
    if dtype == torch.float32:  # 128 rows lost on an H100: by 12% on 4,096 rows, and 2.5 times on 8
        return Tile(64, 128, 32, 4, 3) if shared_kib >= 160 else Tile(128, 128, 16, 8, 2)
    if shared_kib >= 160:
        return Tile(128, 256, 64, 8, 3)
    return Tile(128, 128, 32, 8, 4 if shared_kib > 64 else 2)


@kernel("first", "rows", "start", "columns", "stored")
def _tiles(
    hidden: Ptr, hidden_pitch: Int, weight: Ptr, token_stride: Int, channel_stride: Int, depth: Int,
    WHOLE: tl.constexpr, lost: Val, bias: Ptr | None, softcap: Val | None, count: Ptr, targets: Ptr, scales: Ptr,
    first: Int, rows: Int, start: Int, columns: Int, partials: Ptr | None, partials_pitch: Int, picked: Ptr | None,
    out: Ptr | None, out_pitch: Int, stored: Int, origins: Ptr | None, constants: Ptr | None, slopes: Ptr | None,
    logits: Ptr | None, ENTROPY: tl.constexpr, PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:  # fmt: skip
    tiles, depth = tl.cdiv(columns, BN), depth // WHOLE * WHOLE
    block, tile = tile_of_program(tl.cdiv(rows, BM), tiles, BAND)
    scored = tl.minimum(tl.load(count) - first, rows)
    if block * BM >= scored:
        return
    row, column, k = block * BM + tl.arange(0, BM), tile * BN + tl.arange(0, BN), tl.arange(0, BK)
    # Past the edges, the last row and token are read again: cheaper than masks, and dropped below.
    a = hidden + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * hidden_pitch + k[None, :]
    token = (start + tl.minimum(column, columns - 1)).to(tl.int64)
    b = weight + tl.multiple_of(token * token_stride, WHOLE)[None, :] + k.to(tl.int64)[:, None] * channel_stride
    z = tl.zeros((BM, BN), tl.float32)
    for done in range(0, depth, BK):
        inside = k < depth - done
        z = tl.dot(tl.load(a, inside[None, :], 0.0), tl.load(b, inside[:, None], 0.0), z, input_precision=PRECISION)
        a += BK
        b += tl.cast(channel_stride, tl.int64) * BK
    z = tl.fma(z, lost, z)
    if bias is not None:
        z += tl.load(bias + start + column)[None, :]
    z = soft_cap(z, softcap)

    live, at = row < scored, first + row
    target, scale = tl.load(targets + at, live, -1) - start, tl.load(scales + at, live, 1.0)
    hit = column[None, :] == target[:, None]
    if picked is not None:
        tl.store(picked + at, tl.sum(tl.where(hit, z, 0.0), 1), live & (target >= 0) & (target // BN == tile))
    z = tl.where(hit | (column >= columns)[None, :], float("-inf"), z)
    if partials is not None:
        top = tl.maximum(tl.max(z, 1), -LARGEST)
        e, x = exponential(z, top[:, None], scale[:, None])
        if logits is not None:
            mine, plane = partials + (row * tiles + tile) * 4, 1
        else:
            mine, plane = partials + tile * partials_pitch + row, tiles * partials_pitch
        tl.store(mine, top, live)
        tl.store(mine + plane, tl.sum(e, 1), live)
        if ENTROPY:
            tl.store(mine + 2 * plane, tl.sum(e * x, 1), live)
        if logits is not None:
            tl.store(mine + 2 * plane, tl.sum((z > float("-inf")).to(tl.float32), 1), live)
            tl.store(logits + row.to(tl.int64)[:, None] * (tiles * BN) + column[None, :], z, live[:, None])
        if out is not None:
            factor = exponential(top, tl.load(origins + at, live, LARGEST), scale)[0][:, None]
    else:
        e, x = exponential(z, tl.load(origins + at, live, LARGEST)[:, None], scale[:, None])
        factor = tl.load(constants + at, live, 0.0)[:, None]
        if ENTROPY:
            factor = factor + tl.load(slopes + at, live, 0.0)[:, None] * x
    if out is not None:
        # Into the row's padding too, so that the mask does not split a wide store.
        mask = (row < rows)[:, None] & (column < tl.cdiv(stored, 16) * 16)[None, :]
        to = out + row.to(tl.int64)[:, None] * out_pitch + column[None, :]
        if tile * BN < stored:
            tl.store(to, tl.where(live[:, None], through_cap(e * factor, z, softcap), 0.0), mask)


def tile_columns(weight: Tensor) -> int:
    return _tile(weight.dtype, weight.device).columns


def run(job: Job) -> None:
    tile = _tile(job.weight.dtype, job.weight.device)
    rows = job.hidden.shape[0]
    count, _, target, scale = job.packing
    _tiles[(-(-rows // tile.rows) * -(-job.columns // tile.columns),)](
        job.hidden, job.hidden.stride(0), *head_arguments(job.weight), job.bias, job.softcap,
        count, target, scale, job.first, rows, job.start, job.columns,
        job.partials, job.pitch, job.picked,
        job.out, *((0, 0) if job.out is None else (job.out.stride(0), job.out.shape[1])),
        job.origin, job.constant, job.slope, job.logits, job.entropy, launch.dot_precision(job.weight.dtype), *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
