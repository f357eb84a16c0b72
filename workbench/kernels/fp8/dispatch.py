"""Allocates the results and has a back end fill them: at once in eager calls, in custom ops for `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from workbench.kernels import backends, ops
from workbench.kernels.fp8 import reference
from workbench.kernels.fp8.problem import E8M0, GROUP, Product, as_bytes, empty_operand, empty_scales, groups_in

NO_HOPPER_QUANTIZER = "has no quantiser of its own, since memory bounds Triton's: pass 'triton'"


def _empty_quantized(x: Tensor, block_rows: int, power_of_two: bool, backend: object = None) -> tuple[Tensor, Tensor]:
    (rows, depth), dtype = x.shape, E8M0 if power_of_two else torch.float32
    q = empty_operand(x)
    if block_rows == 1:
        return q, empty_scales(x, (rows, groups_in(depth)), dtype)
    return q, x.new_empty((groups_in(rows), groups_in(depth)), dtype=dtype)


def _quantize(x: Tensor, block_rows: int, power_of_two: bool, backend: str | None) -> tuple[Tensor, Tensor]:
    backend = backends.choose(backend, x.device, NO_HOPPER_QUANTIZER)
    q, scales = _empty_quantized(x, block_rows, power_of_two)
    if x.numel() and backend == "torch":
        for to, value in zip((q, scales), reference.quantize_fp8(x, (block_rows, GROUP), power_of_two), strict=True):
            as_bytes(to).copy_(as_bytes(value))
    elif x.numel():
        with backends.on_device_of(x):
            backends.module("fp8.quantize").quantize(x, q, scales, block_rows)
    return q, scales


def _multiply_into(p: Product, backend: str | None) -> None:
    backend = backends.choose(backend, p.a.device, None)
    if not (p.a.numel() and p.b.numel()):
        if not p.accumulate:
            p.out.zero_()
    elif backend == "torch":
        reference.multiply(p)
    elif p.out.stride(1) != 1:  # the kernels write adjacent columns
        rows = p.out.clone(memory_format=torch.contiguous_format)
        _multiply_into(p._replace(out=rows), backend)
        p.out.copy_(rows)
    else:
        with backends.on_device_of(p.a):
            backends.module("fp8.hopper" if backend == "hopper" else "fp8.portable").multiply(p)


def _empty_product(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: Any, backend: Any = None) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


def _multiply(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: Any, backend: str | None) -> Tensor:
    out = _empty_product(a, a_scales, b, b_scales, dtype)
    _multiply_into(Product(a, a_scales, b, b_scales, out, False), backend)
    return out


def _overwrite(p: Product, backend: str | None) -> None:
    torch.autograd.graph.increment_version(p.out)  # so that a backward pass that saved it notices
    _multiply_into(p, backend)


def _multiply_bytes_into(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, *rest: Any) -> None:
    """Inductor cannot compile an op that both writes an argument and takes e8m0."""
    a_scales, b_scales = (s.view(E8M0) if s.dtype == torch.uint8 else s for s in (a_scales, b_scales))
    _overwrite(Product(a, a_scales, b, b_scales, *rest[:-1]), rest[-1])


OPERANDS = "Tensor a, Tensor a_scales, Tensor b, Tensor b_scales"
_quantize_op = ops.define(
    "quantize_fp8",
    "(Tensor x, SymInt block_rows, bool power_of_two, str? backend) -> (Tensor, Tensor)",
    _quantize,
    _empty_quantized,
)
_multiply_op = ops.define(
    "fp8_gemm", f"({OPERANDS}, ScalarType dtype, str? backend) -> Tensor", _multiply, _empty_product
)
_multiply_into_op = ops.define(
    "fp8_gemm_into",
    f"({OPERANDS}, Tensor(a!) out, bool accumulate, str? backend) -> ()",
    _multiply_bytes_into,
    lambda *_: None,
)


def quantize(x: Tensor, block_rows: int, power_of_two: bool, backend: str | None) -> tuple[Tensor, Tensor]:
    if not backends.needs_dispatcher(x):
        return _quantize(x, block_rows, power_of_two, backend)
    q, scales = _quantize_op(x.detach(), block_rows, power_of_two, backend)
    return q, scales


def multiply(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    out: Tensor | None,
    dtype: torch.dtype,
    accumulate: bool,
    backend: str | None,
) -> Tensor:
    if backends.needs_dispatcher(a, a_scales, b, b_scales, out):
        with torch.no_grad():
            if out is None:
                out = _multiply_op(a, a_scales, b, b_scales, dtype, backend)
            else:
                _multiply_into_op(a, as_bytes(a_scales), b, as_bytes(b_scales), out, accumulate, backend)
        return out
    if out is None:
        return _multiply(a, a_scales, b, b_scales, dtype, backend)
    _overwrite(Product(a, a_scales, b, b_scales, out, accumulate), backend)
    return out
