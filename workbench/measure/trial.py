"""One case made real: its seeded inputs, the oracle's results, and any contender as a step on those inputs."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.measure.accuracy import Expected, expect
from workbench.measure.study import Case, Contender, Study
from workbench.measure.timers import Step, spin


class Overwritten(Exception):
    """Its message is the input's name."""


def set_seed(random_seed: int) -> None:
    """Seeds Python, NumPy and torch on every device."""
    random.seed(random_seed)
    np.random.seed(random_seed)
    torch.manual_seed(random_seed)


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes(tensor: Tensor) -> Tensor:
    """All of its storage, in the widest words that fit, which compare fastest."""
    storage = tensor.untyped_storage()
    return tensor.new_empty(0, dtype=torch.uint8 if storage.nbytes() % 8 else torch.int64).set_(storage)


def _results(output: Any) -> list[Tensor]:
    return [
        torch.as_tensor(leaf) for leaf in tree_leaves(output) if isinstance(leaf, Tensor | np.ndarray | int | float)
    ]


class Trial:
    def __init__(self, study: Study, case: Case, device: torch.device, seed: int) -> None:
        set_seed(seed)
        self.study, self.seed, self.kind = study, seed, case.get("pass", "forward")
        given = tuple(study.inputs(case, device))
        # Gradients go to the inputs that ask for one, or else to all that can have one.
        marked = self.kind != "forward" and any(t.requires_grad for t in tensors(given))
        self.inputs = tree_map_only(Tensor, lambda t: self._leaf(t, t.requires_grad or not marked), given)
        self.copies = [(i, _bytes(t), _bytes(t).clone()) for i, value in enumerate(self.inputs) for t in tensors(value)]
        self.written = {_bytes(t).data_ptr() for i in study.writes for t in tensors(self.inputs[i])}
        self.upstream: dict[tuple[int, torch.dtype], Tensor] = {}
        self.oracle = "fp64"

    def _leaf(self, tensor: Tensor, wanted: bool) -> Tensor:
        return tensor.detach().requires_grad_(wanted and self.kind != "forward" and tensor.is_floating_point())

    def argument(self, position: int) -> str:
        return self.study.arguments[position] if position < len(self.study.arguments) else f"argument {position}"

    def restore(self, everything: bool = True) -> None:
        for _, now, before in self.copies:
            if everything or now.data_ptr() in self.written:
                now.copy_(before)

    def deliver_late(self) -> None:
        """Has the floating inputs arrive only after a wait on the current stream. Work on a stream that is not
        ordered after it, which no timer would see, then reads zeros."""
        for tensor in tensors(self.inputs):
            if tensor.is_floating_point():
                _bytes(tensor).zero_()
        torch.cuda.synchronize()
        spin(10)
        self.restore()

    def guard(self) -> None:
        """Raises if an input has changed although the study does not say so."""
        for position, now, before in self.copies:
            if now.data_ptr() not in self.written and not torch.equal(now, before):
                raise Overwritten(self.argument(position))

    def _upstream(self, position: int, output: Tensor) -> Tensor:
        """The same for every contender, in whatever type it answers: multiples of 1/32 are exact in all of them."""
        key = position, output.dtype
        if key not in self.upstream or self.upstream[key].shape != output.shape:
            generator = torch.Generator(output.device).manual_seed(self.seed + 1 + position)
            normal = torch.randn(output.shape, generator=generator, device=output.device)
            self.upstream[key] = normal.mul_(32).round_().div_(32).to(output.dtype)
        return self.upstream[key]

    def step(self, contender: Contender, inputs: tuple[Any, ...] | None = None) -> Step:
        """Its `read` lists the results, the written inputs, and then the gradients."""
        arguments = self.inputs if inputs is None else inputs
        leaves = [t for t in tensors(arguments) if t.requires_grad]
        written = tensors([arguments[i] for i in self.study.writes])
        addresses = {t.data_ptr() for t in written}

        def forward(_: Any = None) -> Any:
            with torch.set_grad_enabled(self.kind != "forward"):
                return contender(*arguments)

        def results(output: Any) -> list[Tensor]:
            # An op that writes an argument may or may not return it too.
            return [t for t in _results(output) if not (addresses and t.data_ptr() in addresses)] + written

        def backward(output: Any) -> list[Tensor | None]:
            outputs = results(output)
            roots = [(t, self._upstream(i, t)) for i, t in enumerate(outputs) if t.requires_grad]
            if not roots:
                return [*outputs, *[None] * len(leaves)]
            gradients = torch.autograd.grad([t for t, _ in roots], leaves, [g for _, g in roots], allow_unused=True)
            return [*outputs, *gradients]

        prepare: Callable[[], Any] = (lambda: self.restore(everything=False)) if written else lambda: None
        if self.kind == "forward":
            return Step(forward, prepare, results)
        if self.kind == "backward":
            return Step(backward, lambda: forward(prepare()))
        return Step(lambda _: backward(forward()), prepare)

    def _reference(self, inputs: tuple[Any, ...]) -> list[Tensor]:
        assert self.study.reference is not None
        step = self.step(self.study.reference, inputs)
        results = step.read(step.run(step.prepare()))
        if not results:
            raise ValueError("the reference returned no tensor: if it writes its arguments, name them in `writes`")
        if any(result is None for result in results):
            raise ValueError("the reference gives an input no gradient: set requires_grad on those that have one")
        return [result.detach() for result in results]

    def expectations(self) -> list[Expected]:
        plain = [result.clone() for result in self._reference(self.inputs)]
        try:
            self.guard()
        except Overwritten as changed:
            raise ValueError(f"the reference writes into {changed}: name it in `writes`") from None
        self.restore()

        def wide(t: Tensor) -> Tensor:
            dtype = torch.float64 if t.is_floating_point() else t.dtype
            return t.detach().to(dtype, copy=True).requires_grad_(t.requires_grad)

        try:
            exact = self._reference(tree_map_only(Tensor, wide, self.inputs))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, AssertionError):  # such as a closure over bf16 weights
            exact, self.oracle = plain, "the reference itself, which does not run in fp64"
        self.upstream.clear()
        graded = [
            f"gradient of {self.argument(i)}" for i, v in enumerate(self.inputs) for t in tensors(v) if t.requires_grad
        ]
        count, given = len(plain) - len(graded), self.study.outputs
        names = [
            given[i] if i < len(given) else f"result {i}" if count > 1 else "result" for i in range(count)
        ] + graded
        names = [name if names.count(name) == 1 else f"{name} ({i})" for i, name in enumerate(names)]
        return [expect(*each) for each in zip(names, exact, plain, strict=True)]
