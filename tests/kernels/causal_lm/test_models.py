"""`token_logp` against the models' own logits."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import workbench as wb
from tests.kernels.causal_lm.models import FAMILIES, VOCAB, assert_same, close, ids, own_logp, tiny
from workbench.measure.memory import peak_mib

each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
def test_values_and_gradients(family):
    model, input_ids = tiny(family), ids()
    assert_same(model, wb.token_logp(model, input_ids), own_logp(model, input_ids))
    with torch.inference_mode():
        close(wb.token_logp(model, input_ids), own_logp(model, input_ids))


@each_family
def test_temperatures_and_the_entropy(family):
    model, input_ids = tiny(family), ids()
    logp, entropy = wb.token_logp(model, input_ids, temperature=0.7, entropy=True)
    exact = torch.distributions.Categorical(logits=model(input_ids).logits[:, :-1] / 0.7)
    assert_same(model, logp + entropy, exact.log_prob(input_ids[:, 1:]) + exact.entropy())
    each = torch.tensor([[0], [0.5], [2]]).expand(3, 11)
    expected = own_logp(model, input_ids, torch.tensor([1, 0.5, 2])[:, None, None])
    close(wb.token_logp(model, input_ids, temperature=each), expected)
    close(wb.token_logp(model, input_ids, temperature=0), own_logp(model, input_ids))


def test_a_soft_cap_and_a_support_come_after_the_models_scale():
    model, input_ids = tiny("granite"), ids()
    options = {"softcap": 0.5, "support": torch.stack([input_ids[:, 1:], ids(3, 11), ids(3, 11)], -1)}
    expected = wb.logp(model(input_ids).logits[:, :-1], input_ids[:, 1:], **options)
    assert_same(model, wb.token_logp(model, input_ids, **options), expected)
    with pytest.raises(ValueError, match="own soft cap is applied already"):
        wb.token_logp(tiny("gemma2"), input_ids, softcap=2.0)


@each_family
def test_padding_on_either_side_and_labels(family):
    model, input_ids = tiny(family), ids()
    mask, labels = torch.ones_like(input_ids), input_ids.clone()
    mask[0, :3] = mask[1, -4:] = 0
    labels[2, :6] = -100
    scored = torch.ones(3, 11, dtype=torch.bool)
    scored[0, :3] = scored[1, -4:] = scored[2, :5] = False
    logp = wb.token_logp(model, input_ids, mask, labels=labels)
    assert torch.equal(logp != 0, scored)
    assert_same(model, logp, own_logp(model, input_ids, attention_mask=mask).where(scored, 0))


def test_labels_may_differ_from_the_inputs():
    model, input_ids, labels = tiny(), ids(), ids()
    expected = model(input_ids).logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None])[..., 0]
    close(wb.token_logp(model, input_ids, labels=labels), expected)


@each_family
@pytest.mark.parametrize("pads", [None, (0, 0), (2, 3)])
def test_packed_sequences_see_only_themselves(family, pads):
    model, parts, (left, right) = tiny(family), [ids(1, 5), ids(1, 1), ids(1, 7)], pads or (0, 0)

    def padded(pieces, value):
        return nn.functional.pad(torch.cat(pieces, 1), (left, right), value=value)

    positions = padded([torch.arange(part.shape[1])[None] for part in parts], 1)
    input_ids = padded(parts, 0)
    logp = wb.token_logp(model, input_ids, pads and input_ids != 0, position_ids=positions)
    alone = padded([nn.functional.pad(own_logp(model, part), (1, 0)) for part in parts], 0)[:, 1:]
    assert_same(model, logp, alone)


def test_one_token_and_no_labels():
    model = tiny()
    assert wb.token_logp(model, ids(2, 1)).shape == (2, 0)
    wb.token_logp(model, ids(), labels=ids() * 0 - 100).sum().backward()
    assert not any(p.grad.any() for p in model.parameters())


def test_no_logits_are_built():
    model, input_ids = tiny(vocab_size=60_000), ids(8, 256)
    logits_mib = input_ids.numel() * 60_000 * 4 / 2**20
    _, mib = peak_mib(lambda: wb.token_logp(model, input_ids).sum().backward(), torch.device("cpu"))
    assert mib < logits_mib / 4


def test_the_model_is_left_as_it_was_also_after_an_error():
    model, input_ids = tiny(), ids()
    before = model(input_ids).logits, set(vars(model))
    wb.token_logp(model, input_ids)
    with pytest.raises(ValueError, match=rf"target must be in \[0, {VOCAB}\)"):
        wb.token_logp(model, input_ids, labels=input_ids + VOCAB)
    assert torch.equal(model(input_ids).logits, before[0]) and set(vars(model)) == before[1]


def test_scales_and_caps_in_any_spelling():
    model, input_ids = tiny("llama"), ids()
    forward = model.forward

    def changed(**inputs):
        output = forward(**inputs)
        output.logits = (0.5 * output.logits.float()).tanh().contiguous().clone().mul_(7).to("cpu", torch.float32)
        output.logits /= 2
        return output

    model.forward = changed
    assert_same(model, wb.token_logp(model, input_ids), own_logp(model, input_ids))
    with torch.inference_mode():
        close(wb.token_logp(model, input_ids), own_logp(model, input_ids))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda z: z + 1, "aten.add"),
        (lambda z: z[..., :100], "aten.slice"),
        (lambda z: z * torch.linspace(1, 2, VOCAB), "aten.mul"),
        (lambda z: z * -1, "a factor of -1"),
        (lambda z: z.tanh().tanh(), "a second soft cap"),
        (lambda z: z.index_fill_(-1, torch.tensor(3), -1e9), "aten.index_fill_"),
        (lambda z: torch.zeros(z.shape), "not what makes the model's logits"),
    ],
)
def test_an_unknown_transform_is_refused(change, cause):
    model = tiny()
    forward = model.forward
    model.forward = lambda **inputs: type(output := forward(**inputs))(logits=change(output.logits))
    with pytest.raises(ValueError, match=cause):
        wb.token_logp(model, ids())


@pytest.mark.parametrize(
    "change",
    [
        lambda z: z * 2,
        lambda z: z.clamp(max=1),
        lambda z: z[..., 150:].zero_(),
        lambda z: tree_map(torch.Tensor.neg_, z),
    ],
)
@pytest.mark.parametrize("entropy", [False, True])
def test_a_hook_that_changes_the_logits_is_refused(change, entropy):
    on_head, on_model = tiny(), tiny()
    on_head.lm_head.register_forward_hook(lambda _, __, z: change(z))
    on_model.register_forward_hook(lambda _, __, output: type(output)(logits=change(output.logits)))
    for model in on_head, on_model:
        with pytest.raises(ValueError, match=r"a hook.* uses the model.s logits"), torch.inference_mode():
            wb.token_logp(model, ids(), entropy=entropy)


def test_a_quantised_head_is_refused():
    class Packed(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight * 0.5)

    model = tiny("llama")
    model.lm_head = Packed(64, VOCAB)
    with pytest.raises(ValueError, match="Packed, is quantised"):
        wb.token_logp(model, ids())
    model.lm_head = nn.Linear(64, VOCAB).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match=r"Parameter of torch\.float8_e4m3fn"):
        wb.token_logp(model, ids())


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"model": "Qwen/Qwen3-0.6B"}, TypeError, "model must be a transformers"),
        ({"model": nn.Linear(2, 2)}, TypeError, "causal language model with its head"),
        ({"input_ids": ids()[0]}, ValueError, r"input_ids must have shape \(batch, length\)"),
        ({"labels": ids(3, 11)}, ValueError, r"labels must have shape \(3, 12\)"),
        ({"attention_mask": torch.ones(3, 1, 12, 12)}, ValueError, "attention_mask must have shape"),
        ({"position_ids": torch.ones(3, 12)}, TypeError, "position_ids must be torch.int64"),
        ({"temperature": -1}, ValueError, "temperature must be 0 or positive"),
        ({"use_cache": False}, TypeError, "use_cache is no option"),
        ({"model_kwargs": {"labels": ids()}}, ValueError, "labels must be passed to token_logp"),
        ({"model_kwargs": {"logits_to_keep": 3}}, ValueError, "with no logits_to_keep"),
        (
            {"attention_mask": torch.arange(12).ne(2).expand(3, -1), "position_ids": torch.arange(12)[None] % 6},
            ValueError,
            "must start at 0 after padding",
        ),
    ],
)
def test_bad_arguments(arguments, error, cause):
    with pytest.raises(error, match=cause):
        wb.token_logp(**{"model": tiny(), "input_ids": ids()} | arguments)


def test_a_model_without_its_head_is_refused():
    with pytest.raises(TypeError, match="with its head, got Qwen3Model"):
        wb.token_logp(tiny().model, ids())


@pytest.mark.gpu
@each_family
def test_in_bf16_on_the_gpu_it_is_nearer_to_fp64_than_the_models_own_logits(family):
    model, input_ids = tiny(family, tie_word_embeddings=False).to("cuda", torch.bfloat16), ids(4, 100).cuda()
    head, own = model.get_output_embeddings(), own_logp(model, input_ids)
    logp = wb.token_logp(model, input_ids)
    ours, theirs = (torch.autograd.grad(y.sum(), head.weight)[0].float() for y in (logp, own))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()

    head.double().register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    exact = own_logp(model, input_ids)
    assert (logp - exact).abs().max() < 1e-4 < (own - exact).abs().max()
