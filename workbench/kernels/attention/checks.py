"""The family's argument checks."""

from torch import Tensor

from workbench.kernels import expect
from workbench.kernels.attention.problem import LONGEST, WIDEST, Problem

NEVER = 2 * LONGEST + 1  # a ratio whose first compressed row no query reaches


def _count(name: str, value: object, least: int, why: str = "", most: int = LONGEST) -> int:
    if not least <= (count := expect.whole(name, value)) <= most:
        raise ValueError(f"{name} must be from {least}{why} to {most}, got {value!r}")
    return count


def _keys(name: str, value: Tensor, q: Tensor, least: int) -> None:
    expect.tensor(name, value, (q.dtype,), q)
    if value.ndim != 2 or value.shape[1] != q.shape[2] or not least <= value.shape[0] <= LONGEST:
        expected = f"(rows, {q.shape[2]}) with {least} to {LONGEST} rows, to match q {tuple(q.shape)}"
        raise ValueError(f"{name} must have shape {expected}, got {tuple(value.shape)}")


def _choice_of_rows(q: Tensor, compressed: Tensor, indices: Tensor | None, mask: Tensor | None) -> None:
    if indices is not None:
        expect.tensor("indices", indices, expect.INTEGERS, q)
        if indices.ndim != 2 or indices.shape[0] != q.shape[0] or indices.shape[1] > LONGEST:
            raise ValueError(f"indices must have shape ({q.shape[0]}, K), a row a query, got {tuple(indices.shape)}")
    if mask is not None:
        expect.tensor("mask", mask, expect.FLOATS, q)
        expect.shape("mask", mask, (q.shape[0], compressed.shape[0]), "the queries by the compressed rows")


def checked(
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
) -> Problem:
    expect.tensor("q", q, expect.FLOATS)
    if q.ndim != 3 or not 1 <= q.shape[2] <= WIDEST:
        expected = f"(tokens, heads, D) of one sequence, with D from 1 to {WIDEST}"
        raise ValueError(f"q must have shape {expected}, got {tuple(q.shape)}")
    tokens, heads, dim = q.shape
    _keys("kv", kv, q, tokens)
    history = kv.shape[0] - tokens
    if sinks is not None:
        expect.tensor("sinks", sinks, expect.FLOATS, q)
        expect.shape("sinks", sinks, (heads,), "one value a head")

    if compressed is None:
        for name, value in ("ratio", ratio), ("indices", indices), ("mask", mask):
            if value is not None:
                raise ValueError(f"{name} applies to compressed rows: pass compressed too, with no rows if need be")
    else:
        _keys("compressed", compressed, q, 0)
        if ratio is None:
            raise ValueError("ratio must be given with compressed: the tokens that one of its rows stands for")
        if position is None and history:
            raise ValueError(f"position must be given with compressed, since kv has {history} rows before q's first")
        _choice_of_rows(q, compressed, indices, mask)

    window = _count("window", window, 0, " (all rows)") or LONGEST
    ratio = 1 if ratio is None else _count("ratio", ratio, 1, most=NEVER)
    if compressed is not None and (compressed.shape[0] == 0 or (indices is not None and indices.shape[1] == 0)):
        # Stand-ins, so that a prompt's first tokens take the same kernel as the rest.
        compressed, ratio = compressed.new_zeros(1, dim), NEVER
        indices, mask = (None if x is None else x.new_zeros(tokens, 1) for x in (indices, mask))
    position = history if position is None else _count("position", position, history, " (the rows of kv before q's)")
    scale = dim**-0.5 if scale is None else expect.number("scale", scale, zero=True)
    return Problem(q, kv, sinks, compressed, indices, mask, window, ratio, position, scale)
