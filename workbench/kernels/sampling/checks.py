"""The family's argument checks. Values in tensors are left to the device, where a bad one costs its row."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from workbench.kernels import backends, expect
from workbench.kernels.sampling.problem import Problem, Settings

MOST_TOKENS = 1 << 24


def _temperature(name: str, value: Any) -> float:
    return expect.number(name, value, zero=True)


def _share(name: str, value: Any) -> float:
    if not 0 <= (share := expect.real(name, value)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value!r}")
    return share


def _count(name: str, value: Any) -> int:
    if (count := expect.whole(name, value)) < 0:
        raise ValueError(f"{name} must be 0, which is off, or positive, got {value!r}")
    return min(count, MOST_TOKENS)


def _bits(name: str, value: Any) -> int:
    """As a signed 64-bit number."""
    if not -(1 << 63) <= (bits := expect.whole(name, value)) < 1 << 64:
        raise ValueError(f"{name} must fit in 64 bits, got {value!r}")
    return bits - (1 << 64) if bits >= 1 << 63 else bits


def _setting(name: str, value: Any, read: Callable[[str, Any], float], x: Tensor) -> Any:
    if type(value) is float or type(value) is int or not isinstance(value, (Tensor, list, tuple, np.ndarray)):
        return read(name, value)
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a number or a tensor on {x.device}, got a {type(value).__name__}")
    whole = read is _count or read is _bits
    expect.tensor(name, value, expect.INTEGERS if whole else expect.REALS, x)
    if value.ndim:
        expect.shape(name, value, x.shape[:-1], "one value a row")
    return (value if whole else value.float()).contiguous()


def _support(support: Any, settings: Settings, vocab: int) -> int:
    if not isinstance(support, (bool, np.bool_)):
        if not 1 <= (size := expect.whole("support", support)) <= MOST_TOKENS:
            raise ValueError(f"support must be True, False, or a number of ids from 1 to {MOST_TOKENS}, got {size}")
        return size
    if not support:
        return 0
    if isinstance(settings.top_k, Tensor) or settings.top_k == 0:
        if not isinstance(settings.temperature, Tensor) and settings.temperature == 0:
            return 1
        got = "a tensor" if isinstance(settings.top_k, Tensor) else 0
        raise ValueError(f"support=True needs top_k as a positive number, got {got}: give the size, as in support=64")
    return min(settings.top_k, vocab)  # type: ignore[no-any-return]


def checked(
    x: Tensor,
    head: tuple[Tensor, Tensor | None] | None,
    softcap: float | None,
    given: Settings,
    support: bool | int,
    backend: str | None,
) -> Problem:
    expect.logits_or_head(x, head)
    weight, bias = head or (None, None)
    if (vocab := x.shape[-1] if weight is None else weight.shape[0]) > MOST_TOKENS:
        raise ValueError(
            f"{'logits' if weight is None else 'weight'} must have at most {MOST_TOKENS} tokens, got {vocab}"
        )
    settings = Settings(
        _setting("temperature", given.temperature, _temperature, x),
        _setting("top_k", given.top_k, _count, x),
        _setting("top_p", given.top_p, _share, x),
        _setting("min_p", given.min_p, _share, x),
        None if given.seed is None else _setting("seed", given.seed, _bits, x),
        _setting("offset", given.offset, _bits, x),
    )
    softcap = None if softcap is None else expect.number("softcap", softcap, zero=False)
    return Problem(x, weight, bias, softcap, settings, _support(support, settings, vocab), backends.named(backend, x))
