"""fp32 logits in PyTorch, a chunk of the vocabulary or of the support at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.kernels.logp.problem import Problem, as_rows

CHUNK_BYTES = 4 << 20  # a larger chunk falls out of the caches
NARROWEST = 512  # fewer columns starve the products


class Rows(NamedTuple):
    """The rows that are scored."""

    place: Tensor  # among all rows
    target: Tensor
    temperature: Tensor  # [rows, 1]
    hidden: Tensor | None  # fp32
    support: Tensor | None  # [rows, K], with -1 for an id that is repeated


class Chunk(NamedTuple):
    z: Tensor  # [rows, width], capped
    columns: slice  # of the vocabulary or the support
    ids: Tensor | None  # [rows, width] of the support
    weight: Tensor | None  # fp32: [width, H], or [rows, width, H] for the support
    targets: tuple[Tensor, Tensor]  # where they are in z


def row_settings(p: Problem, vocab: int | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: whether it is scored, its target, and what divides its logits."""
    target = p.target.flatten().long()
    given = torch.full_like(target, p.temperature, dtype=torch.float32) if p.temperatures is None else p.temperatures
    temperature = given.flatten().masked_fill(given.flatten() == 0, 1)
    live = (target != p.ignore_index) & (target >= 0) & (target < vocab) & (temperature > 0) & temperature.isfinite()
    if p.support is not None:
        live &= ((p.support >= -1) & (p.support < vocab)).all(-1).flatten()
    return live, target, temperature


def live_rows(p: Problem) -> Rows:
    live, target, temperature = row_settings(p, p.vocab)
    support = None if p.support is None else p.support.view(p.rows, -1).long().sort().values
    if support is not None:
        support = torch.cat([support[:, :1], support[:, 1:].masked_fill(support.diff() == 0, -1)], 1)
    place = live.nonzero()[:, 0]
    hidden = None if p.weight is None else p.x.reshape(p.rows, -1)[place].float()
    return Rows(place, target[place], temperature[place, None], hidden, None if support is None else support[place])


def head_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: slice | Tensor) -> Tensor:
    """`weight` holds the rows of these tokens, for all of `hidden` or for each row of it."""
    with torch.autocast(hidden.device.type, enabled=False):
        z = hidden @ weight.T if weight.ndim == 2 else (weight @ hidden[..., None])[..., 0]
    return z if bias is None else z.add_(bias[tokens])


def capped(z: Tensor, softcap: float | None) -> Tensor:
    return z if softcap is None else z.div_(softcap).tanh_().mul_(softcap)


def _vocabulary_chunks(p: Problem, rows: Rows) -> Iterator[Chunk]:
    depth = 0 if p.weight is None else p.weight.shape[1]
    width = max(CHUNK_BYTES // 4 // max(p.rows, depth), NARROWEST)
    for start in range(0, p.vocab, width):
        columns, weight = slice(start, start + width), None
        if p.weight is None or rows.hidden is None:
            z = as_rows(p.x)[..., columns].reshape(p.rows, -1).index_select(0, rows.place).float()
        else:
            weight = p.weight[columns].float()
            z = head_logits(rows.hidden, weight, p.bias, columns)
        here = ((rows.target >= start) & (rows.target < start + width)).nonzero()[:, 0]
        yield Chunk(capped(z, p.softcap), columns, None, weight, (here, rows.target[here] - start))


def _support_chunks(p: Problem, rows: Rows, support: Tensor) -> Iterator[Chunk]:
    width = max(CHUNK_BYTES // 4 // (p.rows * (1 if p.weight is None else p.weight.shape[1])), 1)
    for start in range(0, support.shape[1], width):
        columns, weight = slice(start, start + width), None
        ids = support[:, columns]
        if p.weight is None or rows.hidden is None:
            logits, place = as_rows(p.x), rows.place[:, None]
            z = logits[place // logits.shape[1], place % logits.shape[1], ids].float()
        else:
            weight = p.weight[ids].float().masked_fill_(ids[..., None] < 0, 0)
            z = head_logits(rows.hidden, weight, p.bias, ids)
        here, there = (ids == rows.target[:, None]).nonzero().T
        yield Chunk(capped(z, p.softcap).masked_fill_(ids < 0, -torch.inf), columns, ids, weight, (here, there))


def chunks(p: Problem, rows: Rows) -> Iterator[Chunk]:
    return _vocabulary_chunks(p, rows) if rows.support is None else _support_chunks(p, rows, rows.support)
