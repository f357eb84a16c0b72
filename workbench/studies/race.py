"""`wb.race`: the notebooks' method, in one line, for an op that has no study."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from workbench.measure import machine
from workbench.measure.study import Case, Contender, Settings, Study, Work
from workbench.measure.trial import tensors
from workbench.report import plots, record, tables
from workbench.report.text import Shown, paragraph
from workbench.studies import live
from workbench.studies.run import EVERY_KERNEL, Run

Count = float | Mapping[Any, float] | Callable[..., float] | None


@dataclass(frozen=True, repr=False)
class Result:
    """In a notebook it shows its table and plot, and leaves its record in the output."""

    record: record.Record

    @property
    def frame(self) -> pd.DataFrame:
        return record.frame(self.record)

    def table(self) -> Shown:
        shown = tables.timings(self.record) + tables.accuracy(self.record) + tables.caption(self.record)
        return shown if self.record["complete"] else paragraph("This race was interrupted.", bold=True) + shown

    def plot(self) -> plots.Picture:
        return plots.latency(self.record)

    def save(self, path: str | Path) -> None:
        """Writes the record as JSON, for `workbench compare` and `workbench export`."""
        record.write(self.record, Path(path))

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if not live.in_notebook():
            return print(self)
        display(self.table()._repr_mimebundle_() | {record.MIME: self.record}, raw=True)
        if self.record["rows"]:
            display(self.plot())


def _named(inputs: Any) -> dict[Any, tuple[Any, ...]]:
    """Cases by name. A single one is named by its shapes, so that `compare` cannot match it with another size."""

    def arguments(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, tuple | list | Tensor):
            raise TypeError(f"inputs must be a tuple of arguments or a dict of such tuples, got {type(value).__name__}")
        return (value,) if isinstance(value, Tensor) else tuple(value)

    if isinstance(inputs, Mapping):
        if len({str(name) for name in inputs}) < len(inputs):
            raise ValueError(f"inputs must have names that differ as text, got {list(inputs)}")
        return {name: arguments(value) for name, value in inputs.items()}
    shapes = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors(arguments(inputs))]
    return {", ".join(shapes[:6]) or "inputs": arguments(inputs)}


def _count(option: str, count: Count, name: Any, arguments: tuple[Any, ...]) -> float | None:
    if count is None:
        return None
    value = count(*arguments) if callable(count) else count.get(name) if isinstance(count, Mapping) else count
    if value is None or isinstance(value, str) or not 0 < value < math.inf:
        raise ValueError(f"{option} must give a positive number for case {name!r}, got {value!r}")
    return float(value)


def race(
    contenders: Mapping[str, Contender],
    inputs: Sequence[Any] | Mapping[Any, Sequence[Any]],
    *,
    reference: Contender | None = None,
    baseline: str | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    backward: bool = False,
    flops: Count = None,
    bytes: Count = None,
    writes: int | Sequence[int] = (),
    name: str = "race",
    timer: str = "events",
    cold: bool = True,
    load: str = "sustained",
    seconds: float = Settings.seconds,
    timeout: float = Settings.timeout,
    isolate: bool = True,
) -> Result:
    """Checks each contender against `reference`, and times them interleaved.

    Args:
        contenders: functions by name.
        inputs: a tuple of arguments, or a dict of such tuples by the case's name. They are never modified.
        reference: plain PyTorch. Run on fp64 inputs, it is the oracle. By default it is the baseline.
        baseline: what speed-ups are against. By default the contender that is the reference, or else the first.
        atol, rtol: bound each element's error by `atol + rtol * abs(exact)`, not by 3 times the reference's.
        backward: check and time the gradients too, of the inputs that require one or else of all floating ones.
        flops, bytes: the work of a case, for rates beside the ceilings: a number, a dict by case, or a function
            of the arguments.
        writes: positions of the arguments that the op writes. They are checked, and restored before each call.
        name: tells this race from others in the same notebook.
        timer: "events" for eager calls, "graph" or "cupti".
        cold: flush L2 before each call.
        load: "sustained", or "burst" to rest the card before each call.
        seconds: of timing a case.
        timeout: seconds before a contender counts as hung.
        isolate: run in the worker process. False suits debuggers and loaded models.

    On an interrupt the finished rows are shown, and kept as the `result` of the `KeyboardInterrupt`.
    """
    if not isinstance(contenders, Mapping) or not contenders:
        raise TypeError(f"contenders must be a dict of at least one function by name, got {contenders!r:.80}")
    baseline = baseline or next((key for key, f in contenders.items() if f is reference), next(iter(contenders)))
    reference = contenders.get(baseline) if reference is None else reference
    if baseline in contenders and not callable(reference):
        raise TypeError(f"reference must be a function, got {type(reference).__name__}")
    if not all(bound is None or 0 <= bound < math.inf for bound in (atol, rtol)):
        raise ValueError(f"atol and rtol must be 0 or positive, got {atol} and {rtol}")
    named, written = _named(inputs), [writes] if isinstance(writes, int) else list(writes)
    for arguments in named.values():
        if not all(
            isinstance(i, int) and -len(arguments) <= i < len(arguments) and tensors(arguments[i]) for i in written
        ):
            raise ValueError(f"writes must hold positions of tensors among {len(arguments)} arguments, got {writes!r}")
    work = {str(k): Work(_count("flops", flops, k, v), _count("bytes", bytes, k, v)) for k, v in named.items()}
    leaves = tree_map_only(
        Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), {str(k): v for k, v in named.items()}
    )

    def case_inputs(case: Case, device: torch.device) -> Any:
        return leaves[case["name"]] if isolate else copy.deepcopy(leaves[case["name"]])

    devices = [tensor.device for tensor in tensors(leaves)]
    device = str(next((d for d in devices if d.type != "cpu"), devices[0])) if devices else machine.default_device()
    study = Study(
        name,
        [{"name": key, "pass": "forward+backward" if backward else "forward"} for key in leaves],
        case_inputs,
        reference,
        baseline,
        lambda case: work[case["name"]],
        writes=written,
        tolerance=None if atol is None and rtol is None else (atol or 0, rtol or 0),
    )
    options = {"atol": atol, "rtol": rtol, "timer": timer, "cold": cold, "load": load}
    run = Run(name, Settings(device, timer, cold, load, seconds, timeout=timeout), isolate, options, EVERY_KERNEL)
    try:
        if flops is not None or bytes is not None:
            run.measure_ceilings()
        run.race(study, contenders)
    except KeyboardInterrupt as interrupt:
        interrupt.result = partial = Result(run.record)  # type: ignore[attr-defined]
        partial._ipython_display_()
        raise
    run.finish()
    return Result(run.record)
