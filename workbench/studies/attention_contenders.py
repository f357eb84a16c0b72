"""The rungs and the peers of prefill attention. Each has the arguments of `wb.prefill_attention`."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import workbench as wb
from workbench.kernels import backends
from workbench.kernels.attention import ladder, pipeline, reference
from workbench.kernels.attention.checks import checked
from workbench.kernels.attention.problem import LONGEST, Problem
from workbench.measure.study import Contender, Unavailable
from workbench.studies import blas, peers

# Its tiles for a D above 256. On an H100 this is the fastest of a dozen, and twice as fast as its own choice.
FLEX_ON_HOPPER = {"BLOCK_M": 32, "BLOCK_N": 32, "num_warps": 4, "num_stages": 2}
FLEX_ELSEWHERE = {"BLOCK_M": 16, "BLOCK_N": 16, "num_warps": 4, "num_stages": 1}


def plain(*fields: Any) -> Tensor:
    """A study's inputs are the fields of a `Problem`."""
    return reference.attend(Problem(*fields), torch.empty_like(fields[0]))


def entered(contenders: Mapping[str, Contender]) -> dict[str, Contender]:
    """Each is called as a model would, with only the options that its kind of layer has."""

    def call(function: Contender, *fields: Any) -> Any:
        p = Problem(*fields)
        options: dict[str, Any] = {"window": p.window % LONGEST}
        if p.compressed is not None:
            options |= {"compressed": p.compressed, "ratio": p.ratio}
        if p.indices is not None:
            options["indices"] = p.indices
        if p.history:
            options["position"] = p.position
        return function(p.q, p.kv, p.sinks, **options)

    return {name: functools.partial(call, function) for name, function in contenders.items()}


def portable(q: Tensor, *rest: Tensor, **options: Any) -> Tensor:
    peers.need_gpu(q)
    return wb.prefill_attention(q, *rest, **options, backend="triton")


def rung(number: int, fp64: bool = False) -> Contender:
    def contender(q: Tensor, *rest: Tensor, **options: Any) -> Tensor:
        peers.need_gpu(q)
        step, p = ladder.Rung(number, fp64), checked(q, *rest, **options)
        if reason := ladder.unfit(step, p):
            raise Unavailable(f"{reason}: change the parameters")
        return ladder.attend(step, p)

    return contender


def library_pipeline(library: str) -> Contender:
    return blas.on(library, lambda *inputs, **options: pipeline.attend(checked(*inputs, **options)))


def sdpa(*inputs: Tensor, **options: Any) -> Tensor:
    """In chunks of queries, over the keys that a chunk may see. The sink is a key of zeros, with a bias a head."""
    p = checked(*inputs, **options)
    out, heads = torch.empty_like(p.q), p.q.shape[1]
    for chunk, keys, bias in pipeline.dense_chunks(p, 512):
        keys, bias = keys.expand(1, heads, -1, -1), bias.to(out.dtype).repeat(1, heads, 1, 1)
        if p.sinks is not None:
            bias[..., -1] = p.sinks[:, None]
        out[chunk] = F.scaled_dot_product_attention(p.q[chunk].transpose(0, 1)[None], keys, keys, bias)[0].transpose(
            0, 1
        )
    return out


class Flex:
    """FlexAttention under torch.compile, with the sinks applied through its log-sum-exp.

    Its block mask is made once for a case and is not timed, although indices change with every layer.
    """

    def __init__(self) -> None:
        self.q: Any = lambda: None  # a weak reference to the q that `blocks` was made for
        self.blocks: BlockMask | None = None
        self.compiled: Any = torch.compile(self.attend, dynamic=False)

    @staticmethod
    def block_mask(p: Problem) -> BlockMask:
        (count, *_), rows, device = p.q.shape, p.compressed_rows, p.q.device
        history, window, position, ratio, listed = p.history, p.window, p.position, p.ratio, None
        if p.indices is not None:
            chosen, bias = reference.compressed_rows(p, torch.arange(count, device=device)[:, None])
            listed = torch.zeros(count, rows + 1, dtype=torch.bool, device=device)
            listed.scatter_(1, chosen.where(bias > -torch.inf, rows), True)

        def sees(batch: Tensor, head: Tensor, token: Tensor, key: Tensor) -> Tensor:
            behind = history + token - (key - rows)
            raw = (key >= rows) & (behind >= 0) & (behind < window)
            if listed is not None:
                return raw | (key < rows) & listed[token, key.clamp(max=rows)]
            return raw | (key < rows) & (key < (position + token + 1) // ratio) if rows else raw

        keys = rows + len(p.kv)
        create = create_block_mask if count * keys < 1 << 30 else torch.compile(create_block_mask)  # for its memory
        return create(sees, None, None, count, keys, device, 64 if p.q.shape[2] > 256 else 128)

    @staticmethod
    def attend(
        q: Tensor, keys: Tensor, sinks: Tensor | None, mask: Tensor | None, blocks: BlockMask, tiles: Any
    ) -> Any:
        def masked(score: Tensor, batch: Tensor, head: Tensor, token: Tensor, key: Tensor) -> Tensor:
            assert mask is not None
            return score + mask[token, key.clamp(max=mask.shape[1] - 1)] * (key < mask.shape[1])

        by_head, keys = q.transpose(0, 1)[None], keys[None, None]
        out, more = flex_attention(
            by_head,
            keys,
            keys,
            score_mod=None if mask is None else masked,
            block_mask=blocks,
            enable_gqa=True,
            kernel_options=tiles,
            return_aux=AuxRequest(lse=True),
        )
        assert more.lse is not None
        if sinks is not None:
            out = (out * torch.sigmoid(more.lse - sinks[:, None])[..., None]).to(q.dtype)
        return out[0].transpose(0, 1)

    def __call__(self, q: Tensor, kv: Tensor, sinks: Tensor | None, **options: Any) -> Tensor:
        p = checked(q, kv, sinks, **options)
        if self.q() is not q:
            self.q, self.blocks = weakref.ref(q), self.block_mask(p)
        keys = kv if p.compressed is None else torch.cat([p.compressed, kv])
        tiles = FLEX_ON_HOPPER if backends.is_hopper(q.device) and q.itemsize == 2 else FLEX_ELSEWHERE
        tiles = tiles if q.shape[2] > 256 else {}
        if len(q) < 128 and (len(q) * q.shape[1] > 128 or tiles):  # its kernel for decoding does not compile for these
            tiles = tiles | {"FORCE_USE_FLEX_ATTENTION": True}
        return self.compiled(q, keys, sinks, p.mask, self.blocks, tiles or None)  # type: ignore[no-any-return]
