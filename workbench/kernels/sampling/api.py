"""The public functions."""

from torch import Tensor

from workbench.kernels.expect import autocast
from workbench.kernels.sampling.checks import checked
from workbench.kernels.sampling.dispatch import draw
from workbench.kernels.sampling.problem import Sample, Settings


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    support: bool | int = False,
    backend: str | None = None,
) -> Sample:
    """Draws a token from each row of `logits [..., V]`. It never waits for the device, and has no gradient.

    Each setting is a number, or a tensor with one value a row. The filters apply in the order below.

    Args:
        logits: in bf16, fp16 or fp32. -inf masks a token.
        temperature: divides the logits. 0 is greedy.
        top_k: keeps the k largest, with ties going to the lowest id. 0 is off.
        top_p: of those, keeps the fewest whose share of their mass reaches p.
        min_p: of those, keeps the ones with at least this share of the likeliest token's probability.
        seed: one a row makes a row's token independent of the batch. One number is mixed with the row's index. With
            None, the draw follows `torch.manual_seed`.
        offset: advance it at each step, since the same seed and offset give the same draw.
        support: return the kept ids, padded with -1 to this many. True takes the number from `top_k`.
        backend: "hopper", "triton" or "torch". By default the fastest that can run.
    """
    settings = Settings(temperature, top_k, top_p, min_p, seed, offset)
    return draw(checked(logits, None, None, settings, support, backend))


def linear_sample(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    support: bool | int = False,
    backend: str | None = None,
) -> Sample:
    """`sample` on the fp32 logits that `linear_logp` forms from `hidden [..., H]`, `weight [V, H]`, bias and cap."""
    head, settings = (autocast(weight), autocast(bias)), Settings(temperature, top_k, top_p, min_p, seed, offset)
    return draw(checked(autocast(hidden), head, softcap, settings, support, backend))
