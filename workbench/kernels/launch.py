"""What the Triton kernels share: the card's limits, and launches with less host time than `kernel[grid](...)` takes."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

INTERPRETED = triton.knobs.runtime.interpret
LOG2E = tl.constexpr(1.4426950408889634)

# For the reader. Triton takes an argument's type from its value, unless it is annotated with one such as tl.int64.
Ptr: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Val: TypeAlias = tl.tensor


def shared_kib(device: torch.device) -> int:
    """The shared memory that a program can have."""
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]) >> 10


def dot_precision(dtype: torch.dtype) -> str:
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and torch.version.hip is None else "ieee"


class Launcher:
    """Triton's own binder tells the variants apart. What is skipped is its check that no global has changed."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return self.function[grid] if INTERPRETED else functools.partial(self._launch, (*grid, 1, 1))  # type: ignore[no-any-return]

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        driver = triton.runtime.driver.active
        device = driver.get_current_device()
        key = device, *self.function.device_caches[device][-1](*arguments)[1], *options.values()
        if (compiled := self.compiled.get(key)) is None:
            compiled = self.compiled[key] = self.function.run(*arguments, grid=None, warmup=True, **options)
        if grid[0] and grid[1]:
            compiled[grid](*arguments, stream=driver.get_current_stream(device))


def kernel(*varying: str) -> Callable[[Any], Launcher]:
    """In place of `triton.jit`. `varying` names the arguments whose value or alignment must never cause a compile."""
    return lambda function: Launcher(triton.jit(function, do_not_specialize=varying))
