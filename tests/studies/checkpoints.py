"""A tiny model, saved as a real one is."""

import tokenizers
import transformers

from tests.kernels.causal_lm.models import VOCAB, tiny


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def saved(folder, family="qwen3", **changes):
    model = tiny(family, **changes)
    model.save_pretrained(folder, max_shard_size="200KB")
    tokenizer().save_pretrained(folder)
    return model
