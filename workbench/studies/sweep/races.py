"""Races the cases that are asked for, a study each."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.measure import machine
from workbench.measure.study import Case, Contender, Judge, Settings, Study
from workbench.report import record
from workbench.studies import live
from workbench.studies.run import EVERY_KERNEL, Run
from workbench.studies.sweep import attention, cases, fp8, logp, sampling
from workbench.studies.sweep.cases import Op

OPS = {
    "logp": logp.LOGP,
    "linear_logp": logp.LINEAR_LOGP,
    "sample": sampling.SAMPLE,
    "linear_sample": sampling.LINEAR_SAMPLE,
    "quantize_fp8": fp8.QUANTIZE_FP8,
    "fp8_gemm": fp8.FP8_GEMM,
    "prefill_attention": attention.PREFILL_ATTENTION,
}
OURS, COMPILED, PORTABLE = "workbench", "workbench, in torch.compile", "workbench, portable"
USUAL, TENFOLD = "usual", "tenfold"


def chosen(names: Sequence[str], count: int, seed: int, on_gpu: bool) -> dict[str, Case]:
    """By `op:index`. A name is an op's, or a case's. With none, all are chosen."""
    limits, every = cases.ON_GPU if on_gpu else cases.ON_CPU, dict[str, Case]()
    for name, op in OPS.items():
        drawn = cases.drawn(name, op, count, seed, limits)
        usual = op.usual if on_gpu else drawn[-1]
        grown = {USUAL: usual, TENFOLD: usual | {"rows": 10 * usual["rows"]}}
        every |= {f"{name}:{index}": case for index, case in (*enumerate(drawn), *grown.items())}
    for name in names:
        if name not in OPS and name not in every:
            raise ValueError(
                f"there is no op or case {name}: give one of {', '.join(OPS)}, or such as logp:{count - 1}"
            )
    return {name: case for name, case in every.items() if not names or {name, name.partition(":")[0]} & {*names}}


def _finite(case: Case, inputs: tuple[Any, ...]) -> Judge:
    """For sizes that no oracle holds."""

    def judge(contender: Contender, results: list[list[Tensor]]) -> dict[str, Any]:
        ends = [result[-1:].float() for result in results[-1]]
        return {} if all(end.isfinite().all() for end in ends) else {"reason": "its last row is not finite"}

    return judge


def _entered(name: str, op: Op, case: Case, on_gpu: bool) -> tuple[Study, dict[str, Contender]]:
    ours = functools.partial(op.ours, case, None)
    writes = op.writes(case)
    if name.endswith((USUAL, TENFOLD)):
        return Study(name, [case], op.inputs, None, OURS, writes=writes, judge=_finite), {OURS: ours}
    contenders: dict[str, Contender] = {**op.peers(case, on_gpu), OURS: ours}
    if on_gpu:
        contenders[COMPILED] = torch.compile(ours, fullgraph=True, dynamic=False)
        contenders[PORTABLE] = functools.partial(op.ours, case, "triton")
    reference, baseline = op.reference and functools.partial(op.reference, case), next(iter(contenders))
    return Study(name, [case], op.inputs, reference, baseline, writes=writes, judge=op.judge, replayed=True), contenders


def sweep(names: Sequence[str], count: int, seed: int, out: Path | None) -> record.Record:
    """`out` gets the record at the end. Until then it is in a file beside it, which a failed sweep leaves behind."""
    settings = Settings(machine.default_device(), seconds=0.05, max_rounds=10, seed=seed)
    on_gpu = settings.device == "cuda"
    wanted, partial = chosen(names, count, seed, on_gpu), out and out.with_suffix(".failed" + out.suffix)
    run = Run("sweep", settings, True, {"cases": count, "seed": seed}, EVERY_KERNEL)
    for name, case in live.progress(iter(wanted.items()), len(wanted), "sweep"):
        if partial is not None:
            record.write(run.record, partial)
        run.race(*_entered(name, OPS[name.partition(":")[0]], case, on_gpu))
    run.finish()
    if out is not None and partial is not None:
        record.write(run.record, partial)
        partial.replace(out)
    return run.record
