"""Compiles Triton kernels for a card that is not here. It is for a process of its own, in which none will run."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from workbench.kernels import backends

# The target, and the shared memory that a block can have there.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 << 10),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 << 10),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 << 10),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10),
    "gfx1151": (GPUTarget("hip", "gfx1151", 32), 64 << 10),
}


def stand_in(name: str, compiled: Callable[[Any], None]) -> None:
    """From here on, the ops take tensors on the CPU with `backend="triton"`, and pass on each kernel that is new."""
    target, shared_bytes = TARGETS[name]
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        utils=SimpleNamespace(get_device_properties=lambda device: {"max_shared_mem": shared_bytes}),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(*arguments: Any, **options: Any) -> Any:
        compiled(kernel := run(*arguments, **options))
        return kernel

    triton.JITFunction.run = compile_only
    CompiledKernel.run = lambda *arguments: None
    vars(backends).update(
        choose=lambda backend, device, unfit: backend,
        is_hopper=lambda device: name == "sm_90",
        multiprocessors=lambda device: 128,
    )
