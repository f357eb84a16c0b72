"""`precision="screened"`, against fp64 and beside eager bf16."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import workbench as wb
from tests.kernels.guards import Guarded
from tests.kernels.logp.oracle import as_tuple, assert_screened, leaves, shaped, upstream
from tests.kernels.paths import GPU, GPU_PATHS, Path, bf16, compiled, each_gpu_path, each_path, each_type, fp32, param
from workbench.kernels.logp import reference
from workbench.kernels.logp.workspace import DEFAULT, ROWS, round_up
from workbench.measure.timers import capture
from workbench.studies import corpus, softmaxes

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in")  # the interpreter, on a buffer's padding
SMALL = 0.4  # a third is the target at full size, where a tile holds less of the vocabulary


def screened(path, *inputs, **options):
    return wb.linear_logp(*inputs, precision="screened", backend=path.backend, **options)


@each_type
def test_peaked_rows_have_a_fraction_of_eagers_error(path):
    assert_screened(path, SMALL, *shaped(path))


@each_path
def test_most_peaked_rows_are_screened_and_flat_ones_are_exact(path):
    hidden, weight, target = shaped(path)
    hidden[::4] /= 8
    same = screened(path, hidden, weight, target) == wb.linear_logp(hidden, weight, target, backend=path.backend)
    assert same[::4].all() and same.float().mean() <= 0.5


@pytest.mark.parametrize("path", [param("triton", "cpu", fp32), *GPU_PATHS])
def test_the_kernels_take_a_small_head_exactly(path, monkeypatch):
    monkeypatch.undo()  # of conftest.py
    inputs = shaped(path, rows=30)
    hidden, weight, target = inputs[0], inputs[1][:4000], inputs[2] % 4000
    exact = wb.linear_logp(hidden, weight, target, backend=path.backend)
    assert torch.equal(screened(path, hidden, weight, target), exact)


@each_type
def test_every_option(path):
    hidden, weight, target = shaped(path, rows=None if path.device == "cuda" else 30)
    bias = path.randn(len(weight)).bfloat16().to(path.dtype)
    temperature = torch.rand(len(target), device=path.device) * 0.5 + 0.6
    target[2::5], hidden[2::5], temperature[1] = -100, torch.nan, 0
    options = {"temperature": temperature, "softcap": 50.0, "entropy": True}
    assert_screened(path, SMALL, hidden, weight, target.int(), bias, **options)


@each_path
def test_masked_tokens_and_targets_in_the_tail(path):
    hidden, weight, _ = shaped(path)
    bias = path.randn(len(weight)) * 0
    bias[1::3], bias[200:1000] = -torch.inf, -torch.inf
    target = path.targets(len(hidden), len(weight) // 3 - 400) * 3 + 1002
    assert_screened(path, SMALL, hidden, weight, target, bias, entropy=True, workspace=1 << 30)


@each_path
@pytest.mark.parametrize("softmax", softmaxes.HARD)
def test_hard_inputs_are_no_worse_than_in_eager(path, softmax):
    assert_screened(path, 1, *shaped(path, softmax), entropy=True)


@each_gpu_path
@pytest.mark.parametrize("softmax", softmaxes.HARD)
def test_so_are_their_saved_logits(path, softmax):
    assert_screened(path, 1, *shaped(path, softmax), entropy=True, workspace=1 << 30)


def test_a_threshold_does_not_cut_through_a_crowd():
    """Those whose noise is negative would be left in the tail, and all too low."""
    hidden, weight, target = shaped(path := Path("torch", "cpu", bf16), "100 near-equal tokens under 5", 512, 512)
    exact = reference.linear_logp(hidden.double(), weight.double(), target, entropy=True)[1]
    ours = screened(path, hidden, weight, target, entropy=True)[1]
    eager = reference.linear_logp(hidden, weight, target, entropy=True)[1]
    assert (ours - exact).abs().max() < (eager - exact).abs().max() / 2


@each_path
@pytest.mark.parametrize(("rows", "depth", "vocab"), [(1, 8, 1), (3, 72, 7), (5, 200, 1537)])
def test_odd_sizes(path, rows, depth, vocab):
    assert_screened(path, 1, *shaped(path, rows=rows, depth=depth, vocab=vocab))


@each_path
def test_views_and_the_least_workspace(path):
    hidden, weight, target = shaped(path)
    hidden = torch.cat([hidden, hidden * torch.nan], 1).view(2, len(hidden) // 2, -1)[:, :-1, : weight.shape[1]]
    assert_screened(path, SMALL, hidden, weight, target.view(2, -1)[:, :-1], workspace=0)


@each_gpu_path
@pytest.mark.parametrize("workspace", [0, 16 << 20, 450 << 20, 1 << 30])
@pytest.mark.parametrize("scored", [17_000, 1100])
def test_many_rows(path, workspace, scored):
    hidden, weight, target = shaped(path, rows=17_000, depth=256, vocab=12_000)
    target[:-scored] = -100
    assert_screened(path, SMALL, hidden, weight, target, workspace=workspace)


@pytest.mark.parametrize("path", [param("triton", "cpu", fp32), *GPU_PATHS])
@pytest.mark.parametrize("workspace", [DEFAULT, 1 << 30])
def test_what_new_memory_holds_changes_no_bit(path, workspace):
    hidden, weight, target = shaped(path, vocab=1100 if path.device == "cpu" else None)
    target[1], bias = -100, path.randn(len(weight))

    def results():
        inputs = leaves(hidden, weight, bias)
        logp = screened(path, *inputs[:2], target, inputs[2], workspace=workspace)
        return logp, *torch.autograd.grad(logp.sum(), inputs)

    with Guarded(path.device) as guard:
        among_nan = results()
    assert all(map(torch.equal, among_nan, results())) and not guard.touched()


@pytest.mark.parametrize("path", [param("triton", "cpu", fp32), *GPU_PATHS])
@pytest.mark.parametrize("options", [{}, {"softcap": 50.0, "entropy": True}], ids=["plain", "options"])
def test_saved_logits_give_the_gradients_of_recomputed_ones(path, options):
    hidden, weight, target = shaped(path)
    target[1], grad = -100, upstream(target)

    def results(workspace):
        inputs = leaves(hidden, weight)
        total = sum(as_tuple(screened(path, *inputs, target, workspace=workspace, **options)))
        return total, *torch.autograd.grad(total, inputs, grad)

    some = DEFAULT + round_up(len(target), ROWS) * len(weight) // 4
    (scores, *saved), (expected, *recomputed) = results(some), results(DEFAULT)
    assert torch.equal(scores, expected)
    for a, b in zip(saved, recomputed, strict=True):
        assert 0 < (a - b).float().norm() < b.float().norm() * (3e-3 if path.dtype == bf16 else 1e-3)


@each_path
def test_a_rows_result_depends_on_nothing_else(path):
    hidden, weight, target = shaped(path)
    whole, some = screened(path, hidden, weight, target), torch.arange(len(target) - 1, 0, -3)
    noise = 3e-5 if path.backend == "torch" else 0  # of the CPU's fp32 products
    torch.testing.assert_close(screened(path, hidden[some], weight, target[some]), whole[some], rtol=0, atol=noise)
    with_entropy = screened(path, hidden, weight, target, workspace=0, entropy=True)[0]
    for other in with_entropy, screened(path, *leaves(hidden, weight), target).detach():
        torch.testing.assert_close(other, whole, rtol=0, atol=noise)


@each_path
def test_a_gradient_is_the_same_whichever_others_are_wanted(path):
    hidden, weight, target = shaped(path, vocab=1100 if path.device == "cpu" else None)
    head, grad = (hidden, weight, path.randn(len(weight))), upstream(target)

    def gradients(*wanted):
        inputs = [x.detach().requires_grad_(place in wanted) for place, x in enumerate(head)]
        logp = screened(path, *inputs[:2], target, inputs[2])
        return torch.autograd.grad(logp, [inputs[place] for place in wanted], grad)

    for place, expected in enumerate(gradients(0, 1, 2)):
        assert torch.equal(*gradients(place), expected)


@each_path
def test_a_bad_row_spoils_no_other(path):
    hidden, weight, target = shaped(path)
    clean = screened(path, hidden, weight, target)
    hidden[1, 5], hidden[2, 5], target[3] = torch.nan, torch.inf, len(weight)
    logp = screened(path, hidden, weight, target, check=False)
    assert logp[1:4].isnan().all()
    torch.testing.assert_close(logp[4:], clean[4:], rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="target must be in"):
        screened(path, hidden, weight, target)


@each_path
def test_a_nan_in_the_head_shows(path):
    hidden, weight, target = shaped(path)
    weight[1001, 3] = torch.nan
    assert screened(path, hidden, weight, target).isnan().all()


@each_path
def test_no_rows_to_score(path):
    hidden, weight, target = shaped(path)
    for inputs, wanted in (leaves(hidden, weight), target * 0 - 100), (leaves(hidden[:0], weight), target[:0]):
        logp = screened(path, *inputs, wanted)
        assert not any(x.any() for x in (logp, *torch.autograd.grad(logp.sum(), inputs)))


@each_path
def test_compiled(path):
    assert_screened(path, SMALL, *shaped(path), call=compiled(wb.linear_logp, path), entropy=True)


def test_a_compiled_graph_serves_every_row_count():
    hidden, weight, target = shaped(path := Path("triton", "cuda" if GPU else "cpu", fp32), rows=300, vocab=700)
    function = compiled(functools.partial(screened, path, workspace=DEFAULT + 500_000), path)
    target[3:] = -100
    for rows in 4, 5, 300:  # the second call goes dynamic; 300 rows leave room for fewer parts
        inputs = *leaves(hidden[:rows].clone(), weight), target[:rows].clone()
        with torch.compiler.set_stance("fail_on_recompile" if rows == 300 else "default"):
            assert torch.equal(function(*inputs), screened(path, *inputs))


@each_gpu_path
def test_a_cuda_graph_follows_its_inputs(path):
    hidden, weight, target = shaped(path)

    def step(function):
        inputs = leaves(hidden, weight)
        logp = function(*inputs, target)
        results[:] = logp.detach(), *torch.autograd.grad(logp.sum(), inputs)

    results, call = [], functools.partial(screened, path)
    graph = capture(lambda: step(call))
    hidden.copy_(hidden.flip(0)), target.copy_(target.flip(0))
    graph.replay()
    replayed = list(results)
    step(call)
    assert torch.equal(replayed[0], results[0])
    for actual, expected in zip(replayed[1:], results[1:], strict=True):
        assert (actual - expected).float().norm() < 0.02 * expected.float().norm()


def test_over_a_support_it_is_exact():
    hidden, weight, target = shaped(path := Path("torch", "cpu", bf16))
    support = torch.cat([target[:, None], torch.randint(len(weight), (len(target), 9))], 1)
    exact = wb.linear_logp(hidden, weight, target, support=support)
    assert torch.equal(screened(path, hidden, weight, target, support=support), exact)


def test_a_head_past_the_limit_is_exact():
    inputs = shaped(path := Path("torch", "cpu", bf16), rows=4, depth=16_392, vocab=600)
    assert torch.equal(screened(path, *inputs), wb.linear_logp(*inputs))


@pytest.mark.parametrize("precision", ["fp8", "Screened", None, True])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(ValueError, match=r"precision must be one of \('exact', 'screened'\)"):
        wb.linear_logp(*Path("torch", "cpu", bf16).head(), precision=precision)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_hidden_states_have_a_third_of_eagers_error(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    ids = AutoTokenizer.from_pretrained(name)(corpus.read(None).content[:2000], return_tensors="pt").input_ids[:, :257]
    hidden, weight = model.base_model(ids).last_hidden_state[0, :-1].bfloat16(), model.lm_head.weight.bfloat16()
    assert_screened(Path("torch", "cpu", bf16), 1 / 3, hidden, weight, ids[0, 1:], entropy=True)
