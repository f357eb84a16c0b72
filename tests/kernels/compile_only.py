"""Calls the ops under a stand-in driver: every Triton launch is compiled for a named GPU, and none runs.

A script, since Triton picks between its compiler and its interpreter at import. It prints one JSON line a kernel.
"""

import json
import random
import sys

import torch

import workbench as wb
from workbench.kernels.logp import dispatch
from workbench.kernels.logp.checks import Copies
from workbench.kernels.logp.screened import rules
from workbench.kernels.logp.workspace import DEFAULT
from workbench.kernels.read import read
from workbench.studies import offline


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


def screened(rows, dtype, every_option):
    hidden, weight, bias = (torch.zeros(s, dtype=dtype, requires_grad=True) for s in ((rows, 64), (4001, 64), 4001))
    target = torch.zeros(rows + 1, dtype=torch.int64)[rows % 2 :][:rows]
    options = {"bias": bias, "temperature": torch.ones(rows), "softcap": 30.0, "entropy": True} if every_option else {}
    Copies.integers = lambda _: [13 * rows, rows // 4]  # no kernel has counted
    options |= {"precision": "screened", "backend": "triton"}
    wb.linear_logp(hidden, weight, target, workspace=0, **options)  # a small workspace has a forward kernel of its own
    # Room for all that can be saved, or some; then for none; then for so few rows that the slabs are summed in fp32.
    workspace = {700: DEFAULT + 1, 2048: 0}.get(rows, DEFAULT + 2_000_000)
    result = wb.linear_logp(hidden, weight, target, workspace=workspace, **options)
    (sum(result) if every_option else result).sum().backward()


def sampling(rows, dtype, every_option):
    hidden, weight, bias, logits = (torch.zeros(s, dtype=dtype) for s in ((rows, 64), (1001, 64), 1001, (rows, 1001)))
    options = {"top_k": 2 + rows % 900, "seed": rows**4, "offset": rows - 1, "backend": "triton"}
    if every_option:
        options |= dict.fromkeys(
            ("top_k", "seed", "offset"), torch.ones(rows + 1, dtype=torch.int64)[rows % 2 :][:rows]
        )
        options |= dict.fromkeys(("temperature", "top_p", "min_p"), torch.ones(rows)) | {"support": rows}
    wb.sample(logits, **options)
    wb.sample(torch.zeros(9001, rows + 1, dtype=dtype).T[:rows], **options)  # wide, and transposed
    read(logits)
    if not every_option:
        wb.linear_sample(hidden, weight, bias, softcap=30.0, **options)


def fp8(rows, dtype, every_option):
    options = {"power_of_two": every_option, "backend": "triton"}
    a = wb.quantize_fp8(torch.zeros(rows, 384, dtype=dtype), **options)
    b = wb.quantize_fp8(torch.zeros(200, 384, dtype=dtype), (128, 128) if every_option else (1, 128), **options)
    out = torch.zeros(rows, 200) if every_option else None
    wb.fp8_gemm(*a, *b, out=out, accumulate=every_option, backend="triton")


def attention(rows, dtype, every_option):
    q, kv = torch.zeros(64, rows, 512, dtype=dtype).transpose(0, 1), torch.zeros(2 * rows - 1, 512, dtype=dtype)
    options = {"compressed": kv[: rows // 2 + 1], "ratio": 2, "position": 3 * rows, "window": 0}
    options |= {"indices": torch.zeros(rows, rows, dtype=torch.int64), "mask": torch.zeros(rows, rows // 2 + 1)}
    wb.prefill_attention(q, kv, torch.zeros(64), **options if every_option else {}, backend="triton")
    few_heads = q[:, :8, : 512 if every_option else 72], kv[:, : 512 if every_option else 72], torch.zeros(8)
    options = {"compressed": kv[: rows // 4], "ratio": 4, "position": rows} if every_option else {}
    wb.prefill_attention(*few_heads, **options, backend="triton")


def main(name, dtype, more_counts=0):
    def report(kernel):
        print(json.dumps({"kernel": kernel.name, "rows": rows, "shared_bytes": kernel.metadata.shared}))

    offline.stand_in(name, report)
    rules.SMALLEST_HEAD = 0, 0
    # From 700 on, the exponentials outgrow the workspace.
    for rows in 20, 1, 16, 257, 700, 2048, *random.Random(0).sample(range(2, 700), int(more_counts)):
        for every_option in False, True:
            for family in log_probabilities, screened, sampling, fp8, attention:
                family(rows, getattr(torch, dtype), every_option)


if __name__ == "__main__":
    main(*sys.argv[1:])
