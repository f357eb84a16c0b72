"""Calls the ops under a stand-in driver: every Triton launch is compiled for a named GPU, and none runs.

A script, since Triton picks between its compiler and its interpreter at import. It prints one JSON line a kernel.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import workbench as wb
from workbench.kernels import backends
from workbench.kernels.logp import dispatch
from workbench.kernels.read import read

# The target, and the shared memory that a block can have there.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 << 10),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 << 10),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10),
    "gfx1151": (GPUTarget("hip", "gfx1151", 32), 64 << 10),
}


def log_probabilities(rows, dtype, every_option):
    hidden, weight, bias = (torch.zeros(s, dtype=dtype, requires_grad=True) for s in ((rows, 64), (1001, 64), 1001))
    target = torch.zeros(rows + 1, dtype=torch.int64)[rows % 2 :][:rows]
    options = {"temperature": torch.ones(rows), "softcap": 30.0, "entropy": True} if every_option else {}
    options |= {"backend": "triton"}
    linear = wb.linear_logp(hidden, weight, target, bias if every_option else None, workspace=1 << 20, **options)
    options_kept = options | {"support": torch.zeros(rows, 3 + rows % 30, dtype=torch.int64)}
    kept = wb.linear_logp(hidden, weight, target, bias if every_option else None, **options_kept)
    for result in linear, kept, *(wb.logp(hidden @ weight.T, target, **each) for each in (options, options_kept)):
        (sum(result) if every_option else result).sum().backward()
    # As in a graph, where the count of scored rows is unknown.
    problem = wb.kernels.logp.api.checked(
        hidden, (weight, None), target, 1.0, None, -100, False, None, 1 << 20, "triton"
    )
    scores = dispatch.forward(problem)
    with torch.no_grad():
        dispatch.backward(problem, scores.stats, scores.kept, dispatch.Upstream(scores.logp, None), [True] * 3, None)


def sampling(rows, dtype, every_option):
    hidden, weight, bias, logits = (torch.zeros(s, dtype=dtype) for s in ((rows, 64), (1001, 64), 1001, (rows, 1001)))
    options = {"top_k": rows, "seed": rows**4, "offset": rows - 1, "backend": "triton"}
    if every_option:
        options |= dict.fromkeys(
            ("top_k", "seed", "offset"), torch.ones(rows + 1, dtype=torch.int64)[rows % 2 :][:rows]
        )
        options |= dict.fromkeys(("temperature", "top_p", "min_p"), torch.ones(rows)) | {"support": rows}
    wb.sample(logits, **options)
    read(logits)
    if not every_option:
        wb.linear_sample(hidden, weight, bias, softcap=30.0, **options)


def fp8(rows, dtype, every_option):
    options = {"power_of_two": every_option, "backend": "triton"}
    a = wb.quantize_fp8(torch.zeros(rows, 384, dtype=dtype), **options)
    b = wb.quantize_fp8(torch.zeros(200, 384, dtype=dtype), (128, 128) if every_option else (1, 128), **options)
    out = torch.zeros(rows, 200) if every_option else None
    wb.fp8_gemm(*a, *b, out=out, accumulate=every_option, backend="triton")


def main(name, dtype):
    target, shared_bytes = TARGETS[name]
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        utils=SimpleNamespace(get_device_properties=lambda device: {"max_shared_mem": shared_bytes}),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options)
        print(json.dumps({"kernel": function.__name__, "rows": rows, "shared_bytes": kernel.metadata.shared}))
        return kernel

    triton.JITFunction.run = compile_only
    CompiledKernel.__getitem__ = lambda kernel, grid: lambda *arguments, stream: None
    backends.choose = lambda backend, device, unfit: backend
    backends.is_hopper = lambda device: name == "sm_90"
    for rows in 20, 1, 16, 257, 700, 2048:  # from 700 on, the exponentials outgrow the workspace
        for every_option in False, True:
            log_probabilities(rows, getattr(torch, dtype), every_option)
            sampling(rows, getattr(torch, dtype), every_option)
            fp8(rows, getattr(torch, dtype), every_option)


if __name__ == "__main__":
    main(*sys.argv[1:])
