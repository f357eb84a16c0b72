"""Tiny random models, and what their own logits give."""

import torch
import transformers

VOCAB = 203
SIZES = {"vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.2}
LLAMA = {"intermediate_size": 96, "num_key_value_heads": 2}
FAMILIES = {
    "qwen3": LLAMA | {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": LLAMA | {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "llama": LLAMA,
    "gemma2": LLAMA | {"head_dim": 16, "final_logit_softcapping": 2.0},
    "cohere": LLAMA | {"logit_scale": 0.3},
    "granite": LLAMA | {"logits_scaling": 4.0},
    "phi": {"intermediate_size": 96},
    "gpt2": {},
}


def tiny(family="qwen3", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model


def ids(batch=3, length=12):
    return torch.randint(3, VOCAB, (batch, length))


def own_logp(model, input_ids, temperature=1.0, **inputs):
    logits = model(input_ids=input_ids, use_cache=False, **inputs).logits[:, -input_ids.shape[1] : -1].float()
    return (logits / temperature).log_softmax(-1).gather(-1, input_ids[:, 1:, None])[..., 0]


def close(actual, expected, tolerance=3e-5):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * (1 + expected.abs().max())


def assert_same(model, actual, expected):
    """The values, and the gradient of every parameter."""
    close(actual, expected)
    upstream, trained = torch.randn_like(expected), [p for p in model.parameters() if p.requires_grad]
    gradients = (torch.autograd.grad(y, trained, upstream, materialize_grads=True) for y in (actual, expected))
    for pair in zip(*gradients, strict=True):
        close(*pair)
