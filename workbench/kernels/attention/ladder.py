"""Launches the rungs of `csrc/attention_ladder.cu`, on NVIDIA and on AMD cards."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.cuda import _utils as runtime  # its loader and launcher serve both CUDA and HIP

from workbench.kernels import backends
from workbench.kernels.attention.problem import Problem
from workbench.kernels.sources import CSRC, Defines

NAME, THREADS = "attention_ladder", 256
MOST_SCORES = 11_776  # of rungs 1 to 3, which keep them in the 48 KB of shared memory that every card gives


class Rung(NamedTuple):
    number: int
    fp64: bool = False  # rung 6's correction factors


RUNGS = Rung(1), Rung(2), Rung(3), Rung(5), Rung(6), Rung(6, fp64=True)


class Launch(NamedTuple):
    defines: Defines
    blocks: int
    shared_bytes: int
    arguments: list[Any]
    out: Tensor


def defines(rung: Rung, dim: int, wave: int, indexed: bool, masked: bool, sinks: bool) -> Defines:
    names = "RUNG", "FP64", "DIM", "WAVE", "INDEXED", "MASKED", "SINKS"
    return tuple(zip(names, map(int, (*rung, dim, wave, indexed, masked, sinks)), strict=True))


def flags(values: Defines) -> list[str]:
    return ["-std=c++17", f"-I{CSRC}", *(f"-D{name}={value}" for name, value in values)]


def unfit(rung: Rung, p: Problem) -> str | None:
    if p.q.dtype != torch.float32 or p.q.shape[2] % 4:
        return f"the ladder takes fp32 with a D that 4 divides, got {p.q.dtype} with D = {p.q.shape[2]}"
    if rung.number <= 3 and (count := sum(p.most_keys())) > MOST_SCORES:
        return f"rung {rung.number} keeps at most {MOST_SCORES:,} scores a query, got {count:,}"
    return None


def _plain(x: Tensor) -> Tensor:
    x = x.float() if x.is_floating_point() else x if x.dtype == torch.int32 else x.clamp(-1, 2**31 - 1).int()
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def prepare(rung: Rung, p: Problem, wave: int) -> Launch:
    if reason := unfit(rung, p):
        raise ValueError(reason)
    (tokens, heads, dim), out = p.q.shape, p.q.new_empty(p.q.shape)
    tensors = [out if x is None else _plain(x) for x in p[:6]]  # type: ignore[arg-type]
    sizes = heads, p.history, p.window, p.ratio, p.position, p.compressed_rows, p.listed
    values = defines(rung, dim, wave, p.indices is not None, p.mask is not None, p.sinks is not None)
    heads_a_block, scores = (1, sum(p.most_keys())) if rung.number <= 3 else (THREADS // wave, 0)
    return Launch(values, tokens * -(-heads // heads_a_block), 4 * scores, [*tensors, out, *sizes, p.scale], out)


@functools.cache
def _kernel(device: int, values: Defines) -> Any:
    if torch.version.hip:
        binary, _ = runtime._nvrtc_compile((CSRC / f"{NAME}.cu").read_text(), NAME, nvcc_options=flags(values))
    else:  # torch's way to NVRTC would need a CUDA toolkit
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        binary = backends.module("jit").cached_cubin(NAME, values, arch)
    return getattr(runtime._cuda_load_module(binary), NAME)


def attend(rung: Rung, p: Problem) -> Tensor:
    launch = prepare(rung, p, torch.cuda.get_device_properties(p.q.device).warp_size)
    if launch.blocks:
        with backends.on_device_of(p.q):
            kernel = _kernel(p.q.get_device(), launch.defines)
            kernel((launch.blocks, 1, 1), (THREADS, 1, 1), launch.arguments, launch.shared_bytes)
    return launch.out
