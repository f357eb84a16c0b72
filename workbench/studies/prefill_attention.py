"""The studies of notebooks/prefill_attention.ipynb: their cases and work counts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench.kernels import sources
from workbench.kernels.attention.problem import LONGEST, WIDEST, Problem
from workbench.measure.counts import attention_flops
from workbench.measure.study import Case, Contender, Inputs, Study, Work
from workbench.studies import parameters, projections
from workbench.studies.attention_contenders import Flex, plain

KERNEL_FILES = *sources.SHARED, "attention/*.py", "csrc/attention*"
PARAMETERS = {
    "tokens": parameters.sizes,
    "ladder_tokens": parameters.whole(1, parameters.LARGEST),
    "heads": parameters.whole(1, 1024),
    "head_dim": parameters.whole(1, WIDEST),
    "window": parameters.whole(0, parameters.LARGEST),
    "top_k": parameters.whole(1, parameters.LARGEST),
    "dtype": parameters.dtype,
}
LADDER, LIBRARY, SWEEP, ALONE = "ladder", "library", "sweep", "back to back"
OURS, PORTABLE, FLEX, SDPA, COPY = "workbench", "workbench, portable", "FlexAttention", "SDPA", "a copy of q"
RUNG_4 = "4: pipeline, BLAS"
MODEL = {"heads": 64, "head_dim": 512, "window": 128, "top_k": 512, "dtype": "bfloat16"}
LONGEST_PROMPT = 19_456


class Kind(NamedTuple):
    ratio: int  # 0 for no compressed rows
    indexed: bool
    layers: int  # in the model


KINDS = {"raw": Kind(0, False, 2), "ratio 128": Kind(128, False, 20), "ratio 4": Kind(4, True, 21)}


def work(case: Case) -> Work:
    """Only the pairs that are seen count, and each input is read once."""
    tokens, heads, dim, ratio = case["tokens"], case["heads"], case["head_dim"], KINDS[case["layer"]].ratio
    lengths, rows = np.arange(1, tokens + 1), tokens // ratio if ratio else 0
    pairs = lengths.clip(max=case["window"] or LONGEST).sum()
    pairs += (lengths // ratio).clip(max=case.get("top_k", LONGEST)).sum() if ratio else 0
    values, indices = (2 * tokens * heads + tokens + rows) * dim, tokens * min(case.get("top_k", 0), rows)
    size, calls = 4 if case["dtype"] == "float32" else 2, case.get("calls", 1)
    return Work(calls * attention_flops(int(pairs), heads, dim, dim), calls * (size * values + 4 * indices))


class Plan:
    """The cases that the parameters ask for."""

    def __init__(self, given: Mapping[str, Any], device: Mapping[str, Any]) -> None:
        self.on_gpu = device["type"] == "cuda"
        preset = MODEL if self.on_gpu else {"heads": 4, "head_dim": 64, "window": 32, "top_k": 16, "dtype": "float32"}
        self.model = {name: value if given[name] is None else given[name] for name, value in preset.items()}
        self.tokens = sorted(given["tokens"] or ((256, 1024, 4096, LONGEST_PROMPT) if self.on_gpu else (128, 384)))
        self.ladder_tokens = given["ladder_tokens"] or min(self.tokens[-1], 4096)
        self.baseline = FLEX if self.on_gpu else SDPA
        self.calls = 100 if self.on_gpu else 2  # back to back: the power limit answers over tens of ms
        self.extra = parameters.functions(given["extra"])

    def flex(self) -> dict[str, Contender]:
        return {FLEX: Flex()} if self.on_gpu else {}

    def back_to_back(self, function: Contender) -> Contender:
        calls = self.calls

        def repeated(*inputs: Any, **options: Any) -> Any:
            for _ in range(calls - 1):
                function(*inputs, **options)
            return function(*inputs, **options)

        return repeated

    def _study(self, name: str, inputs: Inputs, lengths: list[int], baseline: str, **changes: Any) -> Study:
        cases = [
            {"layer": layer, "tokens": tokens}
            | {key: value for key, value in (self.model | changes).items() if kind.indexed or key != "top_k"}
            for layer, kind in KINDS.items()
            for tokens in lengths
        ]
        copy = {COPY: lambda q, *_: q.clone()} if name == SWEEP else {}
        return Study(name, cases, inputs, plain, baseline, work, copy, arguments=Problem._fields)

    def ladder(self, inputs: Inputs, baseline: str) -> Study:
        return self._study(LADDER, inputs, [self.ladder_tokens], baseline if self.on_gpu else RUNG_4, dtype="float32")

    def library(self, inputs: Inputs) -> Study:
        return self._study(LIBRARY, inputs, self.tokens[-1:], RUNG_4, dtype="float32")

    def sweep(self, inputs: Inputs) -> Study:
        return self._study(SWEEP, inputs, self.tokens, self.baseline)

    def alone(self, inputs: Inputs) -> Study:
        return self._study(ALONE, inputs, self.tokens[-1:], OURS, calls=self.calls)

    def projection(self, inputs: Inputs, baseline: str) -> Study:
        return projections.study(inputs, self.ladder_tokens, baseline, 1 if self.on_gpu else 16)
