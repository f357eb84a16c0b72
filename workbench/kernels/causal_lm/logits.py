"""Logits that hold no values. They record what a model does to them, and refuse what the kernels cannot repeat."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

KEEP_VALUES = "_to_copy", "to", "type_as", "clone", "contiguous", "alias"
REMEDY = "call the model, and score its logits with wb.logp"


def unknown(step: str) -> ValueError:
    return ValueError(f"the model changes its logits by {step}, which is no positive scale or soft cap: {REMEDY}")


class Transform(NamedTuple):
    """`scale * softcap * tanh(z / softcap)`, or `scale * z`."""

    scale: float = 1.0
    softcap: float | None = None

    def times(self, factor: float) -> "Transform":
        if not 0 < factor < math.inf:
            raise unknown(f"a factor of {factor}")
        return self._replace(scale=self.scale * factor)

    def tanh(self) -> "Transform":
        if self.softcap is not None:
            raise unknown("a second soft cap")
        return self._replace(softcap=1 / self.scale)


class Logits(Tensor):
    transform: Transform

    def __new__(cls, shape: tuple[int, ...], like: Tensor, transform: Transform) -> "Logits":
        logits = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        logits.transform = transform
        return logits

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, arguments: Any = (), options: Any = None) -> "Logits":  # type: ignore[override]
        name, (logits, *rest) = op.overloadpacket.__name__, arguments
        step, number = name.rstrip("_"), len(rest) == 1 and isinstance(rest[0], int | float) and not options
        if not isinstance(logits, Logits):
            raise unknown(f"aten.{name}")
        if step in ("mul", "div") and number and rest[0]:
            transform = logits.transform.times(rest[0] if step == "mul" else 1 / rest[0])
        elif step == "tanh":
            transform = logits.transform.tanh()
        elif name in KEEP_VALUES:
            transform = logits.transform
        else:
            raise unknown(f"aten.{name}")
        result = logits if name.endswith("_") else Logits(logits.shape, logits, transform)
        result.transform = transform
        return result
