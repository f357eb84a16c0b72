"""The studies of notebooks/qwen3.ipynb: a model's head on its own hidden states, with the model on the device."""

import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from workbench.measure import capacity, worker
from workbench.measure.race import Row
from workbench.measure.study import Case, Contender, Study
from workbench.report.privacy import scrub
from workbench.report.record import strict
from workbench.studies import (
    agreement,
    corpus,
    extended,
    grpo,
    linear_logp,
    live,
    model_choice,
    models,
    parameters,
    peers,
    sampling,
    screening,
)
from workbench.studies.run import Run

T = TypeVar("T")
KERNEL_FILES = *sampling.KERNEL_FILES, *screening.KERNEL_FILES, "causal_lm/*.py"
PARAMETERS = {
    "model": parameters.line,
    "weights": parameters.choice({"real": "real", "random": "random"}),
    "text": parameters.line,
    "tokens": parameters.sizes,
    "dtype": parameters.dtype,
    "capacity": parameters.flag,
}
HEAD, ENTROPY = "forward+backward", "with the entropy"
FIRST_TOKENS = 2048  # of the search for the most that fit
GPU_PRESET: dict[str, Any] = {
    "dtype": "bfloat16",
    "tokens": (2048, 8192, 32_768),
    "text": (4, 512),
    "step": (16, 8, 16, 16),
}
CPU_PRESET: dict[str, Any] = {"dtype": "float32", "tokens": (64, 256), "text": (4, 256), "step": (2, 4, 4, 4)}


class Plan:
    """Chooses the model and loads it in the worker. The record gets what was loaded."""

    def __init__(self, given: Mapping[str, Any], run: Run) -> None:
        self.run, device = run, run.device.type
        self.on_gpu = device == "cuda"
        self.preset = GPU_PRESET if self.on_gpu else CPU_PRESET
        self.baseline = "torch.compile" if self.on_gpu else "eager"
        self.tokens = sorted(given["tokens"] or self.preset["tokens"])
        self.searches = self.on_gpu and given["capacity"] is not False
        self.extra = parameters.functions(given["extra"])

        text, (sequences, length) = corpus.read(given["text"]), self.preset["text"]
        random, dtype = given["weights"] == "random", given["dtype"] or self.preset["dtype"]
        free, most = self._in_worker(models.unload, device), max(*self.tokens, sequences * length)
        self.model = model_choice.choose(given["model"], random, dtype, device, free, most, run.settings.seed)
        self.reading = models.Reading(self.model, text, sequences, length)
        self.facts = self._in_worker(models.load, self.reading) | {"default": given["model"] is None}
        run.record |= {"title": self.model.title, "model": self.facts}
        run.changed()

    def _in_worker(self, function: Callable[..., T], *arguments: Any) -> T:
        return worker.call(functools.partial(function, *arguments), self.run.isolate)

    def compiled(self, function: Contender) -> dict[str, Contender]:
        return peers.compiled(function, self.on_gpu)

    def _heads(self, *counts: int) -> list[Case]:
        head = {key: self.facts[key] for key in ("hidden", "vocab", "dtype", "weights")}
        return [{"tokens": count, **head, "pass": HEAD} for count in counts]

    @property
    def _whole_text(self) -> list[Case]:
        return self._heads(min(self.facts["tokens"], self.tokens[-1]))

    def head(self, inputs: linear_logp.Inputs) -> Study:
        return linear_logp.head_study(HEAD, self._heads(*self.tokens), inputs, self.baseline)

    def with_entropy(self, inputs: linear_logp.Inputs) -> Study:
        return linear_logp.head_study(ENTROPY, self._whole_text, inputs, "eager", entropy=True)

    def screening_speed(self, inputs: linear_logp.Inputs) -> Study:
        return screening.speed(self._heads(statistics.median_low(self.tokens)), inputs, self.baseline)

    def screening_error(self, inputs: linear_logp.Inputs) -> Study:
        return screening.error(self._whole_text, inputs)

    def step(self, baseline: str) -> Study:
        sizes = dict(zip(("prompts", "group", "prompt_tokens", "new_tokens"), self.preset["step"], strict=True))
        return grpo.study(self.reading, sizes, baseline)

    def measure_agreement(self) -> None:
        self.run.record["agreement"] = strict(self._in_worker(agreement.measure, self.reading))
        self.run.changed()

    def _trial(self, contender: Contender, count: int) -> Row:
        try:
            row = self._in_worker(extended.trial, self.reading, contender, count)
        except RuntimeError as error:
            worker.stop()  # its CUDA context may be lost
            row = {"status": "crashed", "reason": str(error).splitlines()[0][:200]}
        return row | {"reason": scrub(row["reason"])} if "reason" in row else row

    def search_capacity(self, contenders: Mapping[str, Contender]) -> None:
        """Only on a GPU: a CPU that runs out of memory swaps, or kills a process. What failed a race is left out."""
        found = self.run.record["capacity"] = {}
        broken = {row["contender"] for row in self.run.record["rows"] if row["status"] not in ("ok", "oom")}
        names = [name for name in contenders if self.searches and name not in broken]
        for name in live.progress(iter(names), len(names), "capacity") if names else ():
            trial = functools.partial(self._trial, contenders[name])
            found[name] = strict(list(capacity.search(trial, FIRST_TOKENS, self.facts["headroom_mib"])))
            self.run.changed()
