"""Launches `csrc/attention.cu`."""

import functools
import struct
from typing import Any

import torch
from torch import Tensor

from workbench.kernels import backends, jit
from workbench.kernels.attention.problem import Problem, strides

ARGUMENTS = struct.Struct("3P q 2P 4q 6i 2I 3i f 0q")  # `Arguments` in attention_tile.cuh
TILE, BOX_ROWS, THREADS, SHARED_BYTES = 64, 16, 384, 227 << 10
FLOAT_CODES = {None: 0, torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


def defines(dtype: torch.dtype, dim: int, indices: Any, mask: Any, sinks: Any) -> jit.Defines:
    """The last three are types, or None."""
    values = {"BF16": dtype == torch.bfloat16, "DIM": dim, "INDEX_BYTES": 0 if indices is None else indices.itemsize}
    return tuple((values | {"MASK": FLOAT_CODES[mask], "SINKS": FLOAT_CODES[sinks]}).items())


@functools.cache
def _kernel(device: int, *kind: Any) -> jit.Kernel:
    return jit.load("attention", defines(*kind), device, THREADS, SHARED_BYTES)


def _readable(x: Tensor) -> Tensor:
    """The tensor itself, or a copy if its rows do not start at multiples of 16 bytes."""
    *pitches, step = x.stride()
    if step == 1 and x.data_ptr() % 16 == 0 and all(pitch % 8 == 0 and 0 < pitch < 1 << 31 for pitch in pitches):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def attend(p: Problem, out: Tensor) -> None:
    (tokens, heads, dim), device = out.shape, out.get_device()
    q, kv = _readable(p.q), _readable(p.kv)
    compressed = kv if p.compressed is None else _readable(p.compressed)
    options = p.indices, p.mask, p.sinks
    indices, mask, sinks = [0 if x is None else x.data_ptr() for x in options]
    head_blocks = -(-heads // TILE)
    turn = min(max(backends.multiprocessors(device) // head_blocks, 1), tokens)
    arguments = ARGUMENTS.pack(
        kv.data_ptr(), compressed.data_ptr(), sinks, *strides(p.sinks, 1),
        indices, mask, *strides(p.indices), *strides(p.mask),
        p.history, p.window, p.ratio, p.position, p.compressed_rows, p.listed,
        2 * kv.stride(0), 2 * compressed.stride(0), tokens, heads, turn, p.scale,
    )  # fmt: skip
    kernel = _kernel(device, q.dtype, dim, *[None if x is None else x.dtype for x in options])
    maps = tuple(jit.tensor_map(x, BOX_ROWS) for x in (q, kv, compressed, out))
    kernel.launch(turn * head_blocks, 1, maps, arguments)
