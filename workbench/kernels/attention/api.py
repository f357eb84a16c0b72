"""The public function."""

from torch import Tensor

from workbench.kernels import backends, expect
from workbench.kernels.attention import checks, dispatch


def prefill_attention(
    q: Tensor,
    kv: Tensor,
    sinks: Tensor | None = None,
    *,
    window: int = 128,
    compressed: Tensor | None = None,
    ratio: int | None = None,
    indices: Tensor | None = None,
    mask: Tensor | None = None,
    position: int | None = None,
    scale: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """Causal attention of one sequence, with one softmax over a window of raw rows and over compressed rows.

    The result is shaped and typed like `q`. It has no gradient: a backward pass raises.

    Args:
        q: `[T, heads, D]` in bf16, fp16 or fp32, with RoPE applied, and D up to 512.
        kv: `[S, D]`, both key and value for every head. Its last T rows belong to the queries.
        sinks: `[heads]`, one more logit a head, which is not scaled and carries no value.
        window: the query at position p sees raw rows `p - window + 1` to `p`. With 0 it sees all.
        compressed: `[C, D]`, of which it sees the rows below `(p + 1) // ratio`.
        ratio: the tokens that a compressed row stands for.
        indices: `[T, K]`, the only compressed rows to see. One that is negative or not yet visible is skipped, and a
            repeated one counts twice.
        mask: `[T, C]`, added to the scaled scores of the compressed rows.
        position: the first query's. It is required with `compressed` when S > T.
        scale: of the scores, by default `D ** -0.5`.
        backend: "hopper", "triton" or "torch". By default the fastest that can run.
    """
    problem = checks.checked(
        expect.autocast(q), expect.autocast(kv), sinks, window=window, compressed=expect.autocast(compressed),
        ratio=ratio, indices=indices, mask=mask, position=position, scale=scale,
    )  # fmt: skip
    return dispatch.attend(problem, backends.named(backend, q))
