"""Against the attention of DeepSeek-V4 in transformers, on the tensors that its own layers make."""

import torch
from transformers import DeepseekV4Config, DeepseekV4Model
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

from tests.kernels.attention.oracle import each_backend

LAYERS = ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"]


@each_backend
def test_each_kind_of_layer_equals_transformers(way, monkeypatch):
    count, window, ratio = (300, 128, 128) if way.device == "cuda" else (27, 8, 8)
    config = DeepseekV4Config(
        vocab_size=64, hidden_size=64, moe_intermediate_size=16, n_routed_experts=8, num_hidden_layers=3,
        layer_types=LAYERS, num_attention_heads=8, head_dim=512, q_lora_rank=32, o_lora_rank=16, index_n_heads=2,
        index_topk=count // 8, sliding_window=window, compress_rates={LAYERS[1]: ratio, LAYERS[2]: 4},
        attn_implementation="eager",
    )  # fmt: skip
    model, eager, chosen, compared = DeepseekV4Model(config).to(way.device), modeling.eager_attention_forward, [], []
    for layer in model.layers:
        torch.nn.init.normal_(layer.self_attn.sinks, 2)
    model.layers[2].self_attn.compressor.indexer.register_forward_hook(lambda *call: chosen.append(call[2][0]))

    def both(module, query, key, value, mask, **options):
        """We get only the tensors and the settings. Which keys its mask lets through is what is compared."""
        query, key = query.to(way.dtype), key.to(way.dtype)
        ours = {"window": window, "scale": module.scaling}
        if module.compressor is not None:
            ours |= {"compressed": key[0, 0, count:], "ratio": module.compressor.compress_rate}
            ours |= {"indices": chosen.pop()} if chosen else {}
        out = way.attend(query[0].transpose(0, 1), key[0, 0, :count], module.sinks, **ours)
        expected = eager(module, query.float(), key.float(), key.float(), mask, **options)
        torch.testing.assert_close(out.float(), expected[0][0], rtol=0, atol=3 * torch.finfo(way.dtype).eps + 2e-5)
        compared.append(sorted(ours))
        return expected

    monkeypatch.setattr(modeling, "eager_attention_forward", both)
    with torch.no_grad():
        model(torch.randint(64, (1, count), device=way.device), use_cache=False)
    assert [len(options) for options in compared] == [2, 4, 5]
