"""A head that is split over ranks gives what the whole one does. Each `on_*` function runs on every rank."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import workbench as wb
from tests import ranks
from tests.kernels.logp.oracle import assert_right, assert_screened, leaves, shaped
from tests.kernels.paths import Path, bf16, compiled, fp32, param
from workbench.kernels.logp.screened import rules
from workbench.measure.timers import capture


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("path", [param("torch", "cpu", fp32), param("hopper", "cuda", bf16)])
def test_a_split_head(path, count):
    ranks.torchrun(count, __name__, *map(str, path))


@pytest.mark.parametrize(
    "path", [param("torch", "cpu", bf16), param("triton", "cpu", fp32), param("triton", "cuda", bf16)]
)
def test_the_other_back_ends_on_two_ranks(path):
    ranks.torchrun(2, __name__, *map(str, path))


def test_a_start_needs_a_group_and_a_group_must_be_one():
    inputs = Path("torch", "cpu", fp32).head()
    with pytest.raises(ValueError, match="pass group too"):
        wb.linear_logp(*inputs, vocab_start=0)
    with pytest.raises(TypeError, match=r"group must be a torch\.distributed group"):
        wb.linear_logp(*inputs, group=2)


@pytest.mark.gpu
def test_in_a_cuda_graph_over_nccl():
    hidden, weight, target = Path("hopper", "cuda", bf16).head()
    hidden, weight = leaves(hidden, weight)

    def step(**options):
        logp = wb.linear_logp(hidden, weight, target, workspace=0, **options)
        results[:] = logp.detach(), *torch.autograd.grad(logp.sum(), (hidden, weight))

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    results = []
    graph = capture(lambda: step(group=dist.group.WORLD))
    target.copy_(target.flip(0))
    graph.replay()
    replayed = list(results)
    step()
    torch.testing.assert_close(replayed, results, rtol=2e-2, atol=1e-3)
    del graph
    dist.destroy_process_group()


def summed(tensor):
    dist.all_reduce(total := tensor.float().clone())
    return total.to(tensor.dtype)


def split(first=301, backwards=False, function=wb.linear_logp):
    """`linear_logp` on this rank's rows of a whole head, whose gradients are then whole too."""

    def call(hidden, weight, target, bias=None, **options):
        count, rank = dist.get_world_size(), dist.get_rank()
        cuts = [0, *torch.linspace(first, len(weight), count).long().tolist()]
        rows = slice(*cuts[count - 1 - rank if backwards else rank :][:2])
        head = [None if whole is None else whole.view_as(whole) for whole in (weight, bias)]
        for whole in head:
            if whole is not None and whole.requires_grad:
                whole.register_hook(summed)
        own = [None if whole is None else whole[rows] for whole in head]
        start = rows.start if backwards else None
        return function(hidden, own[0], target, own[1], group=dist.group.WORLD, vocab_start=start, **options)

    return call


def head(path, **sizes):
    return path.head(**{"rows": 300 if path.device == "cuda" else 40, "depth": 64, "vocab": 700} | sizes)


def on_every_option(path):
    hidden, weight, target = head(path)
    target[2:4], target[5::7] = torch.tensor([300, 301]), -100
    options = {"temperature": torch.rand(len(target), device=path.device) + 0.5, "softcap": 9.0, "entropy": True}
    options["temperature"][0] = 0
    for workspace in 0, 1 << 30:
        assert_right(path, hidden, weight, target, call=split(), workspace=workspace)
        assert_right(path, hidden, weight, target, call=split(), workspace=workspace, entropy=True)
        assert_right(path, hidden, weight, target.int(), path.randn(700), call=split(), workspace=workspace, **options)


def on_any_split(path):
    hidden, weight, target = head(path)
    for call in split(1), split(699), split(0), split(700), split(backwards=True):
        assert_right(path, hidden.view(4, -1, 64), weight, target.view(4, -1), call=call, entropy=True)


def on_an_ignore_index_that_is_a_token(path):
    hidden, weight, target = head(path)
    target[::3], target[1::3] = 0, 301
    for ignored in 0, 301:
        assert_right(path, hidden, weight, target, call=split(), ignore_index=ignored)


def on_no_rows_to_score(path):
    hidden, weight, target = head(path)
    assert_right(path, hidden, weight, target * 0 - 100, call=split())
    assert_right(path, hidden[:0], weight, target[:0], call=split())


def on_ranks_that_are_masked_or_far_below_the_others(path):
    hidden, weight, target = head(path)
    bias = path.randn(700)
    for below in -torch.inf, -200:
        bias[:301] = below
        wanted = target.clamp(min=301) if below == -torch.inf else target
        for entropy in False, True:
            assert_right(path, hidden, weight, wanted, bias, call=split(), entropy=entropy)
    bias = path.randn(700)
    bias[[0, 301]] = -torch.inf  # the tokens that stand in for a target on another rank
    assert_right(path, hidden, weight, target.clamp(min=302), bias, call=split(), entropy=True)


def on_a_target_that_is_nearly_certain(path):
    hidden, weight, target = head(path)
    bias = path.randn(700) * 0
    bias[400] = 45
    exact = (hidden.double() @ weight.double().T + bias).log_softmax(1).exp().index_fill(1, target[:1] * 0 + 400, 0)
    logp = split()(hidden, weight, target * 0 + 400, bias, backend=path.backend)
    torch.testing.assert_close(logp.double(), -exact.sum(1), rtol=1e-3, atol=0)


def on_a_support(path):
    hidden, weight, target = head(path)
    support = torch.randint(700, (len(target), 20), device=path.device)
    support[:, 0], support[:, 1], support[::2, 10:] = target, support[:, 2], -1
    support[3], support[4], support[5] = support[3] % 301, -1, target[5]
    support[6:9, 0], support[8:12, 3:5] = -1, torch.tensor([0, 301], device=path.device)
    for call in split(), split(0):
        assert_right(path, hidden, weight, target, path.randn(700), call=call, support=support, entropy=True)


def on_the_hidden_gradient_of_a_head_with_a_large_mean(path):
    """Each rank's share is far larger than their sum, so rounding the shares would show."""
    hidden, weight, target = head(path)
    hidden, weight = hidden * 0.1, weight + 4
    errors, exact = [], leaves(hidden.double())[0]
    (exact @ weight.double().T).log_softmax(1).gather(1, target[:, None]).sum().backward()
    for call in wb.linear_logp, split():
        (x,) = leaves(hidden)
        call(x, weight, target, backend=path.backend, workspace=0).sum().backward()
        errors.append((x.grad - exact.grad).norm())
    assert errors[1] < 2 * errors[0] + 1e-3


def on_what_is_exchanged(path):
    hidden, weight, target = head(path)
    (hidden,), sizes, all_reduce = leaves(hidden), [], dist.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", lambda x, *more, **k: (sizes.append(x.numel()), all_reduce(x, *more, **k)))
        logp = split()(hidden, weight, target, backend=path.backend)
        logp.sum().backward()
    assert sizes == [5 * dist.get_world_size(), 2 * len(target), 2 * len(target), hidden.numel()]
    for result in logp.detach(), hidden.grad.float():
        dist.broadcast(first := result.clone(), 0)
        assert torch.equal(result, first)


def on_bad_values_every_rank_raises_or_gives_nan(path):
    hidden, weight, target = head(path)
    rank, group, call = dist.get_rank(), dist.group.WORLD, functools.partial(split(), backend=path.backend)
    with pytest.raises(ValueError, match="target must be the same on every rank"):
        call(hidden, weight, target.roll(rank))
    with pytest.raises(ValueError, match="target must be the same on every rank"):
        call(hidden[rank:], weight, target[rank:])
    with pytest.raises(ValueError, match=r"exactly one rank, got \[0, 700\), \[600, 1300\)"):
        wb.linear_logp(hidden, weight, target, group=group, vocab_start=600 * rank)
    assert call(hidden, weight, target.roll(rank), check=False).isnan().all()
    with pytest.raises(ValueError, match=r"support must hold ids in \[0, 700\)"):
        call(hidden, weight, target, support=target[:, None] + 1)
    target[7] = 700
    with pytest.raises(ValueError, match=r"target must be in \[0, 700\)"):
        call(hidden, weight, target)
    (hidden,) = leaves(hidden)
    logp = call(hidden, weight, target, check=False)
    logp.sum().backward()
    assert logp.isnan().nonzero().tolist() == [[7]] and (hidden.grad == 0).all(1).nonzero().tolist() == [[7]]
    weight[:301] = torch.nan
    assert call(hidden.detach(), weight, target * 0 + 699).isnan().all()


def on_a_compiled_call(path):
    call = split(function=compiled(wb.linear_logp, path))
    for rows in 20, 30, 33:
        assert_right(path, *head(path, rows=rows), call=call, entropy=True)


def on_screening(path):
    rules.SMALLEST_HEAD = 0, 0
    hidden, weight, target = shaped(path)
    target[5::7] = -100
    assert_screened(path, 0.5, hidden, weight, target, call=split(len(weight) // 3), entropy=True)


def on_a_dtensor(path):
    if path.device == "cuda":  # a mesh wants a card a rank
        return
    mesh = init_device_mesh("cpu", (1, dist.get_world_size()))
    whole, by_rows = [Replicate()] * 2, [Replicate(), Shard(0)]

    def call(hidden, weight, target, bias, placements=by_rows, **options):
        hidden, weight, bias = (DTensor.from_local(x, mesh, whole) for x in (hidden, weight, bias))
        return wb.linear_logp(hidden, weight.redistribute(mesh, placements), target, bias, **options)

    for vocab, placements in (701, by_rows), (4, by_rows), (701, whole):
        hidden, weight, target = head(path, vocab=vocab)
        assert_right(
            path, hidden, weight, target, path.randn(vocab), call=functools.partial(call, placements=placements)
        )
    with pytest.raises(ValueError, match=r"weight must be Shard\(0\)"):
        call(hidden, weight, target, path.randn(701), [Replicate(), Shard(1)])
    with pytest.raises(ValueError, match="leave both unset"):
        call(hidden, weight, target, path.randn(701), group=dist.group.WORLD)


if __name__ == "__main__":
    ranks.main(globals(), Path(*sys.argv[1:3], getattr(torch, sys.argv[3].removeprefix("torch."))))
