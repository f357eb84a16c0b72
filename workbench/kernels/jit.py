"""Compiles the kernels of `csrc/` with NVRTC on first use, and launches them through the CUDA driver."""

import ctypes
import functools
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

from workbench.kernels.sources import CSRC, Defines

NO_TENSOR_MAP = driver.CUtensorMap()
HOPPER = "sm_90a"


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA call failed: {status.name}")
    return values[0] if values else None


def compile_cubin(name: str, defines: Defines, arch: str = HOPPER) -> tuple[bytes, str]:
    """Returns the machine code of `csrc/{name}.cu`, and the assembler's report of registers and spills."""
    headers = sorted(CSRC.glob("*.cuh"))
    options = [f"-arch={arch}", "-std=c++20", "-default-device", "--ptxas-options=-v"]
    options += [f"-D{key}={int(n)}" for key, n in defines]
    source = (CSRC / f"{name}.cu").read_bytes()
    contents, names = [file.read_bytes() for file in headers], [file.name.encode() for file in headers]
    program = _checked(nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), len(headers), contents, names))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"{name}.cu did not compile with {' '.join(options)}:\n{log[:-1].decode()}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin, log[:-1].decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(name: str, defines: Defines, arch: str = HOPPER) -> bytes:
    """Triton's cache holds the file. It renames a finished file into place, so concurrent ranks are safe."""
    sources = [file.read_bytes() for file in (CSRC / f"{name}.cu", *sorted(CSRC.glob("*.cuh")), Path(__file__))]
    cache = get_cache_manager(hashlib.sha256(repr((sources, defines, arch, nvrtc.nvrtcVersion())).encode()).hexdigest())
    path = cache.get_file(f"{name}.cubin") or cache.put(compile_cubin(name, defines, arch)[0], f"{name}.cubin")
    return Path(path).read_bytes()


def compile_together(name: str, variants: Sequence[Defines]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(functools.partial(cached_cubin, name), variants))


@functools.cache
def _context(device: int) -> Any:
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))


@functools.lru_cache(maxsize=256)
def _config(blocks: int, cluster: int, threads: int, shared_bytes: int, stream: int, early: bool) -> Any:
    clusters, overlap = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    clusters.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = clusters.value.clusterDim
    size.x, size.y, size.z = cluster, 1, 1
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = early
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [clusters, overlap], 2
    return config


@dataclass(frozen=True)
class Kernel:
    """A kernel loaded on one device, which must be torch's current device when it is launched."""

    function: Any
    device: int
    threads: int
    shared_bytes: int

    def launch(self, blocks: int, cluster: int, maps: tuple[Any, ...], arguments: bytes, early: bool = False) -> None:
        """Its parameters are the tensor maps, then one struct. It runs on torch's current stream.

        An `early` kernel may start before the one in front has ended, and must call `await_earlier_kernels`.
        """
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        config = _config(blocks, cluster, self.threads, self.shared_bytes, stream, early)
        pointers = (ctypes.c_char_p * (len(maps) + 1))(*[m.getPtr() for m in maps], arguments)
        _checked(driver.cuCtxSetCurrent(_context(self.device)))  # a new thread, such as autograd's, has none
        _checked(driver.cuLaunchKernelEx(config, self.function, ctypes.addressof(pointers), 0))

    def resident_clusters(self, cluster: int) -> int:
        """How many run at once. A cluster lies within one group of multiprocessors, and the groups differ by card."""
        config = _config(cluster, cluster, self.threads, self.shared_bytes, 0, False)
        return int(_checked(driver.cuOccupancyMaxActiveClusters(self.function, config)))


@functools.cache
def load(name: str, defines: Defines, device: int, threads: int, shared_bytes: int) -> Kernel:
    """`shared_bytes` is its dynamic shared memory."""
    _checked(driver.cuCtxSetCurrent(_context(device)))
    module = _checked(driver.cuModuleLoadData(cached_cubin(name, defines)))
    function = _checked(driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return Kernel(function, device, threads, shared_bytes)


def tensor_map(matrix: torch.Tensor, box_rows: int, fetch_bytes: int = 128) -> Any:
    """A TMA descriptor for boxes of `box_rows` x 128 bytes, swizzled, of a row-major matrix or a stack of them.

    A miss in L2 fetches `fetch_bytes`, 128 or 256.
    """
    size = matrix.itemsize
    return encode_map(matrix.data_ptr(), size, matrix.shape, matrix.stride(), box_rows, 128 // size, True, fetch_bytes)


@functools.lru_cache(maxsize=4096)  # a descriptor holds only these numbers, and the allocator repeats its addresses
def encode_map(
    address: int,
    itemsize: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box_rows: int,
    box_columns: int,
    swizzled: bool = False,
    fetch_bytes: int = 128,
) -> Any:
    """A descriptor for any boxes in the last two dimensions. The last stride is taken as 1."""
    u32, u64 = driver.cuuint32_t, driver.cuuint64_t
    element = {1: "UINT8", 2: "UINT16", 4: "FLOAT32"}[itemsize]
    swizzle = "128B" if swizzled else "NONE"
    return _checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(shape),
            address,
            [u64(size) for size in shape[::-1]],
            [u64(stride * itemsize) for stride in strides[-2::-1]],
            [u32(box_columns), u32(box_rows), *[u32(1)] * (len(shape) - 2)],
            [u32(1)] * len(shape),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetch_bytes}B"),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
