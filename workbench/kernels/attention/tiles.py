"""The tiles of the Triton kernels of attention, by card."""

import functools
from typing import NamedTuple

import torch
import triton

from workbench.kernels import backends, launch
from workbench.kernels.launch import INTERPRETED


class Tile(NamedTuple):
    warps: int
    heads: int
    first_keys: int  # the first tile can be larger, since no sums take up registers yet
    keys: int
    depth: int  # the columns of one step of the scores
    width: int  # D, padded
    graded: int = 0  # 1 if a run of compressed rows also takes tiles of half as many keys, and by descriptor of twice
    ahead: int = 0  # a program has L2 fetch the inputs of one this much later
    described: bool = False  # whether the card copies a whole tile by descriptor, past the registers


def tile_for(dtype: torch.dtype, heads: int, dim: int, shared_kib: int, wave: int, multiprocessors: int) -> Tile:
    """Never by the lengths: a query's bits must not change with the chunk that it is in."""
    width, rows = (max(triton.next_power_of_2(size), 16) for size in (dim, heads))
    if shared_kib <= 64:  # AMD. More of q at once would spill on gfx1151, and more keys on gfx942
        if dtype == torch.float32:
            return Tile(max(width // wave, 4), 16, 16, 16, 16, width)
        return Tile(max(width // wave, 4), min(rows, 32), 32, 1024 // wave, min(width, 32), width)
    if dtype == torch.float32:
        return Tile(4, 16, 32, 32, min(width, 64), width)
    if shared_kib < 220:
        return Tile(8, min(rows, 32), 32, 32, width, width)
    if rows < 64 or width < 512:
        rows = min(rows, 64)
        return Tile(8 if width * rows > 8192 else 4, rows, 64, 64, width, width, described=width >= 256)
    return Tile(8, 64, 128, 64, width, width, 1, multiprocessors, True)


@functools.cache
def tile_on(device: torch.device, dtype: torch.dtype, heads: int, dim: int) -> Tile:
    if INTERPRETED:  # few and large steps, and with few heads two of them over D = 512
        tile = tile_for(torch.float16, heads, dim, 227, 32, 0)
        return tile if tile.graded else tile._replace(depth=min(tile.width, 256), described=tile.width <= 256)
    wave = triton.runtime.driver.active.get_current_target().warp_size
    return tile_for(dtype, heads, dim, launch.shared_kib(device), wave, backends.multiprocessors(device.index))
