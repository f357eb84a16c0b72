"""What the Triton kernels share: the card's limits, and launches with less host time than `kernel[grid](...)` takes."""

import functools
import inspect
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


@functools.cache
def _for_nvidia() -> bool:
    return not INTERPRETED and triton.runtime.driver.active.get_current_target().backend == "cuda"


def most_registers(count: int) -> dict[str, int]:
    """A launch option. Left alone, NVIDIA's assembler takes so many that few programs run at once."""
    return {"maxnreg": count} if _for_nvidia() else {}


def dot_precision(dtype: torch.dtype) -> str:
    """Six products in bf16 keep fp32's digits, and are several times faster than NVIDIA's plain units."""
    if dtype != torch.float32 or not _for_nvidia():
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "bf16x6"


class Launcher:
    """Triton's own binder tells the variants apart. Skipped are its launch hooks, and its check of the globals."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return self.function[grid] if INTERPRETED else functools.partial(self._launch, *(*grid, 1)[:2])  # type: ignore[no-any-return]

    def _launch(self, x: int, y: int, *arguments: Any, other_warps: int = 0, **options: Any) -> None:
        """`other_warps` is what another row count takes for `num_warps`. That variant is compiled now too."""
        driver = triton.runtime.driver.active
        device = driver.get_current_device()
        kinds = self.function.device_caches[device][-1](*arguments)[1]
        compiled: Any = self.compiled.get((device, *kinds, *options.values()))
        if compiled is None:
            for each in [options | {"num_warps": other_warps}] * bool(other_warps) + [options]:
                compiled = self.function.run(*arguments, grid=None, warmup=True, **each)
                self.compiled[device, *kinds, *each.values()] = compiled
        if x and y:
            stream, hooks = driver.get_current_stream(device), (None, None, None)
            compiled.run(x, y, 1, stream, compiled.function, compiled.packed_metadata, *hooks, *arguments)


def kernel(*varying: str) -> Callable[[Any], Launcher]:
    """In place of `triton.jit`. `varying` names the arguments whose value or alignment must never cause a compile.

    Of a name that ends in `step`, only whether it is 1 is compiled in: in a transposed input it is the row count.
    """

    def decorate(function: Any) -> Launcher:
        steps = [name for name in inspect.signature(function).parameters if name.endswith("step")]
        return Launcher(triton.jit(function, do_not_specialize=varying, do_not_specialize_on_alignment=steps))

    return decorate
