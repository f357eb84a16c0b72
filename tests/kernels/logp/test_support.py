"""The `support` argument of `logp` and `linear_logp`."""

import pytest
import torch

import workbench as wb
from tests.kernels.logp.oracle import assert_right, leaves, upstream
from tests.kernels.paths import compiled, each_gpu_path, each_path, each_type

each_op = pytest.mark.parametrize("linear", [True, False], ids=["linear_logp", "logp"])


def inputs(path, linear, rows=7, size=50, vocab=300, depth=136):
    """x, weight, target, support. Rows share tokens, repeat some, and have padding anywhere."""
    hidden, weight, target = path.head(rows, depth, vocab)
    support = torch.randint(vocab, (rows, size), device=path.device)
    support[torch.rand(support.shape, device=path.device) < 0.2] = -1
    support[:, size // 2] = target
    return *((hidden, weight) if linear else (path.randn(rows, vocab) * 3, None)), target, support


def score(path, x, weight, *arguments, **options):
    function, given = (wb.logp, (x,)) if weight is None else (wb.linear_logp, (x, weight))
    return function(*given, *arguments, backend=path.backend, **options)


@each_type
@each_op
@pytest.mark.parametrize("size", [1, 50, 200, 600])
def test_values_and_gradients(path, linear, size):
    x, weight, target, support = inputs(path, linear, size=size, vocab=120)
    assert_right(path, x, weight, target, support=support)


@each_path
@pytest.mark.parametrize("ids", [[2, 5, 5, 9, -1], [5, -1, 5, 2, 9], [9, 5, 2, 5, 9], [-1, 2, 5, 9, 9]], ids=str)
def test_a_repeated_id_counts_once_wherever_it_lies(path, ids):
    logits, target = path.randn(1, 12) * 0, torch.tensor([5], device=path.device)
    logp = score(path, logits, None, target, support=torch.tensor([ids], device=path.device))
    assert logp.exp().item() == pytest.approx(1 / 3)


@each_path
def test_tokens_that_most_rows_keep(path):
    hidden, weight, target, support = inputs(path, True, rows=530, size=3, vocab=9, depth=16)
    support[:, 0], support[:300, 2] = 4, 8
    assert_right(path, hidden, weight, target, path.randn(9), support=support)


@each_path
@each_op
def test_with_every_option(path, linear):
    x, weight, target, support = inputs(path, linear, rows=12, vocab=90, depth=1032)
    target[3], support[3], x[3, 0] = -100, 10**6, 1e3
    views = [t.view(2, 6, *t.shape[1:])[:, :-1] for t in (x, target, support.int(), torch.rand(12, device=path.device))]
    options = {"support": views[2], "temperature": views[3] + 0.5, "softcap": 9.0, "entropy": True}
    assert_right(path, views[0], weight, views[1], path.randn(180)[::2] if linear else None, **options)


@each_path
@each_op
@pytest.mark.parametrize("entropy", [False, True])
def test_a_target_outside_gives_minus_infinity_and_no_gradient(path, linear, entropy):
    x, weight, target, support = inputs(path, linear, vocab=100)
    support[1][support[1] == target[1]] = -1
    support[2] = -1
    assert_right(path, x, weight, target, support=support, entropy=entropy)
    (x,) = leaves(x)
    logp = score(path, x, weight, target, support=support)
    logp.backward(torch.where(logp.isinf(), torch.nan, 1.0))  # as exp(logp - old) gives where both are -inf
    assert logp[1:3].isneginf().all() and (x.grad[1:3] == 0).all() and x.grad.isfinite().all()


@each_path
def test_only_the_kept_rows_of_the_head_are_read(path):
    hidden, weight, target, support = inputs(path, True, size=8, vocab=100)
    target[0], hidden[0], bias = -100, torch.nan, path.randn(100)
    unused = ~torch.isin(torch.arange(100, device=path.device), support[1:])
    weight[unused] = bias[unused] = torch.nan
    hidden, weight, bias = leaves(hidden, weight, bias)
    logp = score(path, hidden, weight, target, bias, support=support)
    logp.sum().backward()
    assert all(t.isfinite().all() for t in (logp, hidden.grad, weight.grad, bias.grad))
    assert (weight.grad[unused] == 0).all() and weight.grad.any()


@each_path
@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(path, wanted):
    hidden, weight, target, support = inputs(path, True, size=8, vocab=40)
    given, grad = [hidden, weight, path.randn(40)], upstream(target)

    def gradient(tensors):
        return torch.autograd.grad(
            score(path, *tensors[:2], target, tensors[2], support=support), tensors[wanted], grad
        )

    alone = [leaves(t)[0] if i == wanted else t for i, t in enumerate(given)]
    assert torch.equal(*gradient(alone), *gradient(leaves(*given)))


@each_path
@each_op
@pytest.mark.parametrize("bad", [-2, 300, 2**40])
@pytest.mark.parametrize("size", [50, 600])
def test_an_id_outside_the_vocabulary(path, linear, bad, size):
    x, weight, target, support = inputs(path, linear, rows=3, size=size)
    support[1, 4] = bad
    with pytest.raises(ValueError, match=rf"^support .*\[0, 300\).* got {bad} in the row at \[1\]"):
        score(path, x, weight, target, support=support)
    (x,) = leaves(x)
    logp = score(path, x, weight, target, support=support, check=False)
    logp.sum().backward()
    assert logp.isnan().tolist() == [False, True, False] and x.grad.any(1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("support", "error"),
    [
        (True, TypeError),
        (torch.ones(3, 2), TypeError),
        *((torch.ones(s).long(), ValueError) for s in (3, (2, 2), (3, 0))),
    ],
)
def test_a_bad_support(support, error):
    with pytest.raises(error, match=r"^support must"):
        wb.logp(torch.ones(3, 10), torch.ones(3).long(), support=support)


@each_path
@each_op
def test_compiled(path, linear):
    x, weight, target, support = inputs(path, linear, vocab=60)
    call = compiled(wb.linear_logp if linear else wb.logp, path)
    assert_right(path, x, weight, target, support=support, entropy=True, call=call)


@each_gpu_path
def test_many_rows_have_the_same_bits_alone_again_and_in_a_graph(path):
    hidden, weight, target, support = inputs(path, True, rows=4099, vocab=50_257, depth=512)
    support[:, 0] = 11  # a token that every row keeps
    assert_right(path, hidden, weight, target, support=support)
    grad = upstream(target)

    def step(rows=slice(None)):
        tensors = leaves(hidden[rows], weight)
        logp = score(path, *tensors, target[rows], support=support[rows])
        return logp.detach(), *torch.autograd.grad(logp, tensors, grad[rows])

    whole = step()
    assert torch.equal(step(slice(77, 78))[0], whole[0][77:78])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    graph.replay()
    assert all(map(torch.equal, replayed, whole))
