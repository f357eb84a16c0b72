import pytest
import torch

import workbench as wb
from tests.kernels.logp.oracle import assert_right, each_workspace, leaves, upstream
from tests.kernels.paths import GPU_PATHS, assert_within, each_gpu_path, each_path, each_type
from workbench.kernels.logp import dispatch, reference, workspace


def gradients(function, hidden, weight, target, grad, **options):
    inputs = leaves(hidden, weight)
    return torch.autograd.grad(function(*inputs, target, **options), inputs, grad)


def aim(hidden, weight, token, logit):
    """Adds `logit` to each row's logit of its token."""
    direction = weight[token].float()
    return (hidden + logit * direction / direction.square().sum(-1, keepdim=True)).to(hidden.dtype)


@each_type
@each_workspace
def test_plain(path, workspace):
    assert_right(path, *path.head(rows=300), workspace=workspace)


@each_type
@each_workspace
@pytest.mark.parametrize("entropy", [False, True], ids=["logp", "entropy"])
@pytest.mark.parametrize("softcap", [None, 7.0])
def test_every_option(path, workspace, entropy, softcap):
    hidden, weight, target = path.head()
    target[5::3] = -100
    temperature = torch.rand(len(target), device=path.device) + 0.5
    temperature[::4] = 0
    options = {"temperature": temperature, "softcap": softcap, "entropy": entropy, "workspace": workspace}
    assert_right(path, hidden, weight, target, path.randn(len(weight)), **options)


@each_path
@pytest.mark.parametrize("entropy", [False, True], ids=["logp", "entropy"])
def test_part_of_the_vocabulary_kept(path, entropy, monkeypatch):
    hidden, weight, target = path.head(rows=100, vocab=3500)
    column = 100 * path.dtype.itemsize
    monkeypatch.setattr(workspace, "DEFAULT", 800 * column)
    target[7::5] = -100
    assert_right(path, hidden, weight, target, path.randn(3500), entropy=entropy, workspace=2400 * column)


@each_path
@pytest.mark.parametrize("vocab", [129_920, 50_257, 100_278])
def test_target_in_the_last_partial_tile(path, vocab):
    hidden, weight, target = path.head(rows=5, depth=16, vocab=vocab)
    target[2] = vocab - 17
    assert_right(path, hidden, weight, target)


@each_path
@pytest.mark.parametrize(("rows", "depth", "vocab"), [(1, 8, 1), (3, 72, 2), (129, 1096, 257), (65, 8, 256)])
def test_edges(path, rows, depth, vocab):
    assert_right(path, *path.head(rows, depth, vocab), entropy=True)


@each_path
@each_workspace
@pytest.mark.parametrize("entropy", [False, True], ids=["logp", "entropy"])
def test_masked_vocabulary(path, workspace, entropy):
    hidden, weight, target = path.head()
    bias = path.randn(len(weight))
    bias[:300], bias[700:720], bias[800:1024] = -torch.inf, -torch.inf, torch.finfo(path.dtype).min
    target = target % 400 + 300
    assert_right(path, hidden, weight, target, bias, entropy=entropy, workspace=workspace)


@each_path
@each_workspace
def test_masked_target(path, workspace):
    hidden, weight, target = path.head()
    bias = path.randn(len(weight))
    bias[target[3]], bias[target[4]] = -torch.inf, -1e9
    assert_right(path, hidden, weight, target, bias, entropy=True, workspace=workspace)


@each_path
@each_workspace
@pytest.mark.parametrize("entropy", [False, True], ids=["logp", "entropy"])
def test_hopeless_and_certain_targets(path, workspace, entropy):
    hidden, weight, target = path.head(rows=400, std=1.0)
    for rows, logit in (slice(3, 9), -130), (slice(20, 30), -55), (slice(40, 50), 20), (slice(280, 290), -100):
        hidden[rows] = aim(hidden[rows], weight, target[rows], logit)
    logp = wb.linear_logp(hidden, weight, target, backend=path.backend)
    assert logp[3:9].max() < -100 and logp[40:50].exp().min() > 0.999
    assert_right(path, hidden, weight, target, entropy=entropy, workspace=workspace, atol=3e-4)


@each_path
def test_a_logp_near_zero_keeps_its_digits(path):
    hidden, weight, target = path.head(rows=8, std=1.0)
    hidden = aim(hidden, weight, target, 28)
    expected = reference.linear_logp(hidden.double(), weight.double(), target)
    assert expected.abs().max() < 1e-6
    assert_within(wb.linear_logp(hidden, weight, target, backend=path.backend), expected, expected.abs() * 1e-3)


@each_path
def test_a_tiny_temperature_scores_the_arg_max_as_certain(path):
    hidden, weight, _ = path.head()
    target = (hidden.double() @ weight.double().T).argmax(-1)
    hidden, weight = leaves(hidden, weight)
    logp, entropy = wb.linear_logp(hidden, weight, target, temperature=1e-9, entropy=True, backend=path.backend)
    logp.sum().backward()
    assert not logp.any() and not entropy.any() and not hidden.grad.any() and not weight.grad.any()


@each_path
@each_workspace
def test_repeated_targets(path, workspace):
    hidden, weight, target = path.head(rows=300)
    assert_right(path, hidden, weight, target % 7 * 150, path.randn(len(weight)), workspace=workspace)


@each_path
@pytest.mark.parametrize("rows", [0, 70])
@pytest.mark.parametrize("check", [True, False])
def test_nothing_to_score(path, rows, check):
    hidden, weight, target = path.head(rows)
    inputs = leaves(hidden, weight, path.randn(len(weight)))
    results = wb.linear_logp(
        *inputs[:2], target.fill_(-100), inputs[2], entropy=True, check=check, backend=path.backend
    )
    assert [result.tolist() for result in results] == [[0.0] * rows] * 2
    for gradient, source in zip(torch.autograd.grad(sum(results).sum(), inputs), inputs, strict=True):
        assert torch.equal(gradient, torch.zeros_like(source))


@each_path
@each_workspace
def test_an_ignored_row_may_hold_nan(path, workspace):
    hidden, weight, target = path.head()
    target[target == 0], target[10:140] = 1, 0
    options = {"ignore_index": 0, "workspace": workspace, "backend": path.backend}
    grad = upstream(target)
    clean = gradients(wb.linear_logp, hidden, weight, target, grad, **options)
    hidden[10:140], grad[10:140] = torch.nan, torch.nan
    assert all(map(torch.equal, clean, gradients(wb.linear_logp, hidden, weight, target, grad, **options)))


@each_path
def test_a_nan_row_stays_alone(path):
    hidden, weight, target = path.head()
    clean = wb.linear_logp(hidden, weight, target, backend=path.backend)
    hidden[4, 9] = torch.nan
    logp = wb.linear_logp(hidden, weight, target, backend=path.backend)
    assert logp[4].isnan() and torch.equal(logp[5:], clean[5:])


@each_path
@each_workspace
def test_strided_inputs(path, workspace):
    hidden, weight, target = path.head(rows=3 * 41, depth=200)
    hidden, target = hidden.view(3, 41, 200)[:, :-1, 3:195], target.view(3, 41).int()[:, 1:]
    bias = path.randn(2 * len(weight))[::2]
    assert_right(path, hidden, weight[:, 8:], target, bias, temperature=0.7, workspace=workspace)


@each_path
def test_a_transposed_head_of_odd_depth(path):
    hidden, weight, target = path.head(depth=67)
    assert_right(path, hidden.T.contiguous().T, weight.T.contiguous().T, target)


@each_path
@pytest.mark.parametrize("depth", [66, 68, 72])
def test_a_head_whose_rows_are_partly_aligned_and_too_large_to_copy(path, depth, monkeypatch):
    monkeypatch.setattr(dispatch, "LARGEST_COPY", 0)
    hidden, weight, target = path.head(rows=40, depth=depth)
    if path.backend == "hopper" and depth % 8:
        with pytest.raises(ValueError, match="backend 'hopper' needs each row"):
            wb.linear_logp(hidden, weight, target, backend="hopper")
        path = path._replace(backend=None)
    assert_right(path, hidden, weight, target)


@each_path
@each_workspace
@pytest.mark.parametrize("trained", [0, 1, 2], ids=["hidden", "weight", "bias"])
def test_only_wanted_gradients_are_computed(path, workspace, trained):
    hidden, weight, target = path.head()
    inputs, grad = leaves(hidden, weight, path.randn(len(weight))), upstream(target)

    def products_and_gradient():
        logp = wb.linear_logp(*inputs[:2], target, inputs[2], workspace=workspace, backend=path.backend)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            logp.backward(grad)
        gradient, inputs[trained].grad = inputs[trained].grad, None
        return sum("mm" in event.name for event in profile.events()), gradient

    all_products, expected = products_and_gradient()
    for i, tensor in enumerate(inputs):
        tensor.requires_grad_(i == trained)
    products, gradient = products_and_gradient()
    assert torch.equal(gradient, expected)
    assert products < all_products


@each_path
def test_the_workspace_never_changes_the_result(path):
    hidden, weight, target = path.head(rows=300)
    plain = wb.linear_logp(hidden, weight, target, entropy=True, backend=path.backend)
    assert torch.equal(plain[0], wb.linear_logp(hidden, weight, target, backend=path.backend))
    for budget in 0, 1 << 30:
        results = wb.linear_logp(*leaves(hidden, weight), target, entropy=True, workspace=budget, backend=path.backend)
        assert all(map(torch.equal, plain, results))


@each_path
def test_a_retained_graph_gives_the_same_gradients_again(path):
    hidden, weight, target = path.head(rows=200, vocab=300)
    inputs = leaves(hidden, weight)
    logp, entropy = wb.linear_logp(*inputs, target, entropy=True, backend=path.backend)
    first, second, third, fourth = (
        torch.autograd.grad(output.sum(), inputs, retain_graph=True) for output in (entropy, logp, entropy, logp)
    )
    assert all(map(torch.equal, first + second, third + fourth))


@each_gpu_path
@pytest.mark.parametrize("options", [{}, {"softcap": 9.0, "entropy": True, "temperature": 0.7}], ids=["plain", "all"])
def test_a_row_has_the_same_bits_in_any_batch(path, options):
    hidden, weight, target = path.head(rows=4099, depth=512, vocab=50_257)

    def score(hidden, target):
        result = wb.linear_logp(hidden, weight, target, backend=path.backend, **options)
        return torch.stack(result, 1) if options else result

    whole = score(hidden, target)
    for row in 0, 9, 127, 128, 2222, 4098:
        assert torch.equal(score(hidden[row : row + 1], target[row : row + 1])[0], whole[row])
    assert torch.equal(score(hidden[5:12], target[5:12]), whole[5:12])
    order = torch.randperm(4099, device="cuda")
    assert torch.equal(score(hidden[order], target[order]), whole[order])
    assert torch.equal(score(hidden, target.masked_fill(order < 999, -100))[order >= 999], whole[order >= 999])


@each_gpu_path
@pytest.mark.parametrize("workspace", [64 << 20, 1 << 30])
def test_gradients_have_the_same_bits_on_every_run(path, workspace):
    hidden, weight, target = path.head(rows=4099, depth=512, vocab=50_257)
    target[::2] %= 50
    arguments = wb.linear_logp, hidden, weight, target, upstream(target)
    first, *others = (gradients(*arguments, workspace=workspace, backend=path.backend) for _ in range(5))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@each_gpu_path
@pytest.mark.parametrize("workspace", [16 << 20, 1 << 30])
@pytest.mark.parametrize("data", ["random", "trained"])
def test_gradient_error_is_no_more_than_eagers(path, workspace, data):
    hidden, weight, target = path.head(rows=4096, depth=512, vocab=16_000)
    grad = upstream(target)
    if data == "trained":  # a large shared direction, and targets drawn from the model: most terms cancel
        hidden, grad = (hidden * 0.5 + hidden[0]), torch.ones_like(grad)
        target = torch.multinomial((hidden.float() @ weight.float().T).softmax(-1), 1)[:, 0]
    exact = gradients(reference.linear_logp, hidden.double(), weight.double(), target, grad.double())
    eager = gradients(reference.linear_logp, hidden, weight, target, grad)
    ours = gradients(wb.linear_logp, hidden, weight, target, grad, workspace=workspace, backend=path.backend)
    for mine, theirs, truth in zip(ours, eager, exact, strict=True):
        assert (mine - truth).norm() <= (theirs - truth).norm()


@each_gpu_path
@pytest.mark.parametrize(
    ("rows", "depth", "vocab", "workspace"),
    [(16_384, 64, 151_936, None), (16_384, 64, 151_936, 5 << 30), (40, 8192, 262_400, None)],
    ids=["logits", "kept-logits", "weight"],
)
def test_more_than_2_to_the_31_elements(path, rows, depth, vocab, workspace):
    hidden, weight, target = path.head(rows, depth, vocab)
    target[-1] = vocab - 2
    grad = torch.zeros(rows, device="cuda")
    grad[-1] = 1
    inputs = leaves(hidden, weight)
    logp = wb.linear_logp(*inputs, target, workspace=workspace, backend=path.backend)
    of_hidden, of_weight = torch.autograd.grad(logp, inputs, grad)

    last, parts = hidden[-1].double(), weight.split(8192)
    log_p = torch.cat([part.double() @ last for part in parts]).log_softmax(0)
    of_z = -log_p.exp()
    of_z[-2] += 1
    assert_within(logp[-1], log_p[-2], 2e-4)
    expected = sum(g @ part.double() for g, part in zip(of_z.split(8192), parts, strict=True))
    assert_within(of_hidden[-1], expected, expected.abs().max() * 0.01)
    expected = of_z[-300:, None] * last
    assert_within(of_weight[-300:], expected, expected.abs() * 0.02)


@pytest.mark.parametrize("path", GPU_PATHS[:1])
def test_a_deep_sum_has_no_bias_towards_zero(path):
    hidden, weight, target = path.head(rows=4096, depth=8192, vocab=32_000)
    exact = reference.linear_logp(hidden.double(), weight.double(), target)
    error = wb.linear_logp(hidden, weight, target, backend=path.backend) - exact
    assert error.abs().max() < 1e-4 and error.mean().abs() < 2e-5  # uncorrected: 2e-4 and 7e-5


@each_gpu_path
@pytest.mark.parametrize("mib", [64, 384, 700])
def test_memory_stays_within_the_workspace(path, mib):
    hidden, weight, target = path.head(rows=4096, depth=512, vocab=128_256)
    arguments = wb.linear_logp, hidden, weight, target, upstream(target)
    gradients(*arguments, backend=path.backend)  # cuBLAS takes its own workspace once
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients(*arguments, workspace=mib << 20, backend=path.backend)
    by_rows = 3 * hidden.nbytes + (4 << 20)
    assert torch.cuda.max_memory_allocated() - before <= (mib << 20) + weight.nbytes + by_rows
