"""Runs a model with another function in place of its head's product.

What a model does to its logits is known only after its head has returned. The model therefore calls a stand-in, which
returns `Logits` with no values. The real head is called once the model's forward has ended, but still inside it as the
wrappers see it: FSDP's weights are gathered, and the wrappers' hooks get the scores as the logits. The scores travel
as a tuple, which those wrappers pass on, and on which any code that would change logits fails.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from workbench.kernels import expect
from workbench.kernels.causal_lm.logits import REMEDY, Logits, Transform

Score = Callable[[Tensor, Tensor, Tensor | None, Transform], Any]  # of hidden, weight, bias; returns tensors
CHANGED = "a hook, a wrapper, or an adapter such as LoRA on the head uses the model's logits"


def _language_model(model: nn.Module) -> Any:
    """By the class, since wrappers pass on attributes."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a transformers causal language model, got {type(model).__name__}")
    for module in (each for each in model.modules() if hasattr(type(each), "get_output_embeddings")):
        found: Any = module
        if found.get_output_embeddings() is not None and found.can_generate() and not found.config.is_encoder_decoder:
            return found
    raise TypeError(f"model must be or wrap a causal language model with its head, got {type(model).__name__}")


def _refusal(head: nn.Module, cause: str) -> ValueError:
    return ValueError(f"the head, a {type(head).__module__}.{type(head).__name__}, {cause}: {REMEDY}")


def _vocab(head: nn.Module) -> int:
    """Adapters and parametrisations may wrap the head, so long as one `F.linear` does its work."""
    linears = [module for module in head.modules() if isinstance(module, nn.Linear)]
    if not linears or any(type(linear).forward is not nn.Linear.forward for linear in linears):
        raise _refusal(head, "is quantised, or otherwise no plain linear layer")
    return linears[0].out_features


@contextlib.contextmanager
def _shadowed(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """In the instance's dictionary alone, so that the module tree and its parameters stay as they are."""
    before = {name: vars(module)[name]} if name in vars(module) else {}
    vars(module)[name] = value
    try:
        yield
    finally:
        del vars(module)[name]
        vars(module).update(before)


class _StandIn:
    def __init__(self, head: nn.Module) -> None:
        self.head, self.vocab, self.calls = head, _vocab(head), list[tuple[Tensor, torch.autocast]]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)

    @torch.compiler.disable
    def __call__(self, hidden: Tensor) -> Logits:
        device = hidden.device.type
        autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        self.calls.append((hidden, autocast))
        return Logits((*hidden.shape[:-1], self.vocab), hidden, Transform())


class _Product(TorchFunctionMode):
    """Takes the place of the head's `F.linear`."""

    def __init__(self, head: nn.Module, score: Score) -> None:
        self.head, self.score, self.transform = head, score, Transform()
        self.copies: list[Tensor] = []  # since a hook may write in place

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is not F.linear:
            return function(*arguments, **options or {})
        if self.copies:
            raise _refusal(self.head, "has a second product")
        given: dict[str, Any] = (
            {"bias": None} | dict(zip(("input", "weight", "bias"), arguments, strict=False)) | (options or {})
        )
        weight = given["weight"]
        if type(weight) not in (Tensor, nn.Parameter) or weight.dtype not in expect.FLOATS:
            raise _refusal(self.head, f"has a weight that is a {type(weight).__name__} of {weight.dtype}")
        scores = tuple(tree_leaves(self.score(given["input"], weight, given["bias"], self.transform)))
        self.copies = [each.detach().clone() for each in scores]
        return scores


class _Unrounded(torch.autograd.Function):
    """FSDP rounds what passes through it if told to, and needs the gradient to come back the same way."""

    @staticmethod
    def forward(ctx: Any, returned: Tensor, copy: Tensor) -> Tensor:
        ctx.device = returned.device
        return copy.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream.to(ctx.device), None


def _same(returned: list[Any], copies: list[Tensor]) -> bool:
    """A hook or a wrapper that changed the logits has changed the scores in their place."""
    return len(returned) == len(copies) and all(
        isinstance(each, Tensor) and each.shape == copy.shape and each.allclose(copy.to(each), 0, 0, equal_nan=True)
        for each, copy in zip(returned, copies, strict=True)
    )


def run(model: nn.Module, inputs: dict[str, Any], score: Score) -> list[Tensor]:
    """Calls `model(**inputs)`, and returns the tensors that `score` did."""
    language_model = _language_model(model)
    head, own_forward = language_model.get_output_embeddings(), language_model.forward
    stand_in, product = _StandIn(head), _Product(head, score)

    @torch.compiler.disable
    def finish(output: Any) -> Any:
        if len(stand_in.calls) != 1 or not isinstance(getattr(output, "logits", None), Logits):
            raise _refusal(head, "is not what makes the model's logits, in one call")
        ((hidden, autocast),), product.transform = stand_in.calls, output.logits.transform
        with autocast, product:
            output["logits"] = head(hidden)
        return output

    @torch.compiler.disable(recursive=False)
    def forward(*arguments: Any, **options: Any) -> Any:  # not a hook, since PEFT calls `forward` itself
        return finish(own_forward(*arguments, **options))

    with contextlib.ExitStack() as stack:
        stack.enter_context(_shadowed(language_model, "forward", forward))
        for parent in language_model.modules():
            for name in (name for name, child in parent._modules.items() if child is head):
                stack.enter_context(_shadowed(parent, name, stand_in))
        try:
            output = model(**inputs)
            if isinstance(getattr(output, "logits", None), Logits):  # a wrapper has kept the model's own forward
                output = finish(output)
        except (AttributeError, TypeError, IndexError, RuntimeError) as error:
            if not product.copies or isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            raise ValueError(f"{CHANGED} ({error}): {REMEDY}") from error
    if not product.copies:
        raise _refusal(head, "was not run as a linear layer")
    returned = tree_leaves(getattr(output, "logits", None))
    if not _same(returned, product.copies):
        raise ValueError(f"{CHANGED}: {REMEDY}")
    return [_Unrounded.apply(each, copy) for each, copy in zip(returned, product.copies, strict=True)]
