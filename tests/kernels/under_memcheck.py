"""Calls one op on one back end over ragged sizes, and prints each kernel that was launched. See test_memcheck.py."""

import sys

import torch

from tests.kernels.test_soak import bits
from workbench.kernels import jit, launch
from workbench.kernels.attention import ladder
from workbench.kernels.attention.checks import checked
from workbench.kernels.logp.checks import HostCopy
from workbench.kernels.logp.screened import rules
from workbench.kernels.read import read
from workbench.studies.sweep.races import OPS

HEAD = {"vocab": 12_001, "hidden": 200}
ODD = {"rows": 37, "hidden": 67, "layout": "transposed"}
OTHERS = {"softcap": 30.0, "entropy": True, "temperature": "by row", "ignored": 0.5}
FILTERS = [{}, {"top_k": 0}, {"top_k": 999, "support": True}, {"top_k": 1}, {"top_k": 0, "top_p": 1}]
SCREENED = [{}, {"workspace": 1 << 30}, {"workspace": 0, "bias": True, "entropy": True}]
# Each replaces these fields of the op's usual case, with 131 rows.
CASES = {
    "logp": [{"vocab": 9001}, {"vocab": 1001, "layout": "transposed"} | OTHERS, {"vocab": 9001, "support": 50}],
    "linear_logp": [
        *(HEAD | more for more in ({}, ODD, OTHERS | {"bias": True}, {"workspace": 0}, {"entropy": True})),
        HEAD | {"support": 70, "bias": True},
        *(HEAD | {"precision": "screened"} | more for more in SCREENED),
    ],
    "sample": [{"rows": 5, "vocab": vocab} | more for vocab in (1001, 9001, 50_257) for more in FILTERS],
    "linear_sample": [HEAD | {"bias": True, "support": True}, HEAD | ODD | {"vocab": 1001}],
    "quantize_fp8": [{"k": 1001}, {"k": 1002, "scales": "blockwise"}, {"k": 200, "layout": "transposed"}],
    "fp8_gemm": [
        {"rows": rows, "n": n, "k": k, "scales": "e8m0"} for rows, n, k in ((5, 200, 4001), (2050, 4104, 4096))
    ],
    "prefill_attention": [
        {"rows": 70, "heads": 70, "top_k": 20, "history": 300, "mask": True},
        {"rows": 70, "heads": 70, "head_dim": 200, "history": 300, "top_k": None},
        {"rows": 70, "heads": 3, "head_dim": 101, "history": 300, "top_k": None},
    ],
}


def announce_launches():
    by_triton, load = launch.Launcher._launch, jit.load

    def announced(launcher, x, y, *arguments, **options):
        if x and y:
            print(launcher.function.__name__)
        by_triton(launcher, x, y, *arguments, **options)

    names, by_cuda = {}, jit.Kernel.launch

    def named(name, *arguments):
        names[id(kernel := load(name, *arguments))] = name
        return kernel

    launch.Launcher._launch, jit.load = announced, named
    jit.Kernel.launch = lambda kernel, *rest, **options: (print(names[id(kernel)]), by_cuda(kernel, *rest, **options))


def yardsticks(device):
    q, kv = torch.randn(9, 5, 68, device=device), torch.randn(200, 68, device=device)
    indices = torch.randint(-5, 60, (9, 20), device=device)
    for rung in ladder.RUNGS:
        ladder.attend(rung, checked(q, kv, q[0, :, 0], compressed=kv[:50], ratio=4, indices=indices, position=191))
    print(ladder.NAME)
    read(kv)


def main(name, backend=None, device="cuda"):
    announce_launches()
    rules.SMALLEST_HEAD = 0, 0
    if backend == "triton":
        HostCopy.live_rows = lambda _: None  # as in a graph
    if name == "yardsticks":
        return yardsticks(device)
    for changes in CASES[name]:
        case = {key: value for key, value in (OPS[name].usual | {"rows": 131} | changes).items() if value is not None}
        bits(name, case, backend, OPS[name].inputs(case, torch.device(device)))


if __name__ == "__main__":
    main(*sys.argv[1:])
    torch.cuda.synchronize()
