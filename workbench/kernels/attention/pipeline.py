"""Rung 4 of the ladder: attention as two library products, over every key that a chunk of queries may see."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.kernels.attention import reference
from workbench.kernels.attention.problem import Problem

QUERIES = 256  # of a chunk. More waste work outside the window, and fewer leave the products small


def _compressed_bias(p: Problem, tokens: Tensor, visible: int) -> Tensor:
    """What `tokens [t, 1]` add to their scores of the first `visible` compressed rows, before any mask."""
    if p.indices is None:
        first = p.ratio - 1 - p.position  # the token that completes row 0
        earliest = torch.arange(first, first + visible * p.ratio, p.ratio, device=tokens.device)
        return torch.where(tokens >= earliest, 0.0, -torch.inf)
    rows, seen = reference.compressed_rows(p._replace(mask=None), tokens)
    return seen.new_zeros(len(tokens), visible).scatter_add_(1, rows, seen.exp()).log_()  # twice adds log 2


def dense_chunks(p: Problem, queries: int = QUERIES) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields a chunk, its keys `[n, D]`, and in fp32 what is added to their scores, `[queries, n]`.

    Keys of zeros pad n to whole vectors. The last key is always one of those, and can stand for the sink.
    """
    count, device = len(p.q), p.q.device
    for start in range(0, count, queries):
        stop = min(start + queries, count)
        tokens, first = torch.arange(start, stop, device=device)[:, None], max(p.history + start + 1 - p.window, 0)
        behind = p.history + tokens - torch.arange(first, p.history + stop, device=device)
        keys, bias = p.kv[first : p.history + stop], torch.where((behind >= 0) & (behind < p.window), 0.0, -torch.inf)
        if p.compressed is not None and (visible := p.visible(stop - 1)):
            keys, listed = torch.cat([keys, p.compressed[:visible]]), _compressed_bias(p, tokens, visible)
            bias = torch.cat([bias, listed if p.mask is None else listed + p.mask[start:stop, :visible]], 1)
        more = 16 - len(keys) % 16
        yield slice(start, stop), pad(keys, (0, 0, 0, more)), pad(bias, (0, more), value=-torch.inf)


def attend(p: Problem, queries: int = QUERIES) -> Tensor:
    out, heads = p.q.new_empty(p.q.shape), p.q.shape[1]
    for chunk, keys, bias in dense_chunks(p, queries):
        packed, keys = p.q[chunk].transpose(0, 1), keys.expand(heads, -1, -1)  # 1: heads as a batch, one set of keys
        scores = torch.baddbmm(bias.to(out.dtype), packed, keys.mT, alpha=p.scale)  # 2
        if p.sinks is not None:
            scores[:, :, -1] = p.sinks[:, None]
        weights = scores.softmax(-1)  # 3
        by_head = torch.bmm(weights, keys)  # 4
        out[chunk] = by_head.transpose(0, 1)  # 5
    return out
