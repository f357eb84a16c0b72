"""The op in plain PyTorch, a chunk of queries at a time. It works in fp32, or in fp64 on inputs in fp64."""

import torch
from torch import Tensor

from workbench.kernels.attention.problem import Problem

CHUNK = 1 << 25  # values gathered at once


def raw_rows(p: Problem, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of kv that each of `tokens [t, 1]` may see, and what is added to their scores: -inf where it cannot."""
    rows = p.history + tokens - torch.arange(p.most_keys()[0], device=tokens.device)
    return rows.clamp(min=0), torch.where(rows >= 0, 0.0, -torch.inf)


def compressed_rows(p: Problem, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The same for the compressed rows."""
    places = torch.arange(p.most_keys()[1], device=tokens.device)
    rows = places.expand(len(tokens), -1) if p.indices is None else p.indices[tokens, places].long()
    seen = (rows >= 0) & (rows < ((p.position + tokens + 1) // p.ratio).clamp(max=p.compressed_rows))
    rows = rows * seen
    return rows, torch.where(seen, 0.0 if p.mask is None else p.mask[tokens, rows], -torch.inf)


def attend(p: Problem, out: Tensor) -> Tensor:
    count, heads, dim = p.q.shape
    wide, step = torch.promote_types(p.q.dtype, torch.float32), max(CHUNK // (sum(p.most_keys()) * (dim + heads)), 1)
    sets = [(p.kv, raw_rows)] + ([] if p.compressed is None else [(p.compressed, compressed_rows)])
    with torch.autocast(out.device.type, enabled=False):
        for start in range(0, count, step):
            tokens = torch.arange(start, min(start + step, count), device=out.device)[:, None]
            found = [(matrix, *rows_of(p, tokens)) for matrix, rows_of in sets]
            bias = torch.cat([bias.to(wide) for _, _, bias in found], 1)  # [t, keys]
            keys = torch.cat([matrix[rows] for matrix, rows, _ in found], 1).to(wide)  # [t, keys, D]
            keys.masked_fill_(bias[..., None] == -torch.inf, 0)  # a row that is not seen may hold anything
            scores = p.q[start : start + step].to(wide) @ keys.mT * p.scale + bias[:, None]
            if p.sinks is not None:
                scores = torch.cat([scores, p.sinks.to(wide)[:, None].expand(len(tokens), -1, -1)], -1)
            out[start : start + step] = scores.softmax(-1)[..., : keys.shape[1]] @ keys
    return out
