"""Small transformers models with random weights, and what eager PyTorch makes of them."""

import torch
import transformers

VOCABULARY = 26
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    **TOKENS,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8, **LAYERS}
CAUSAL = {
    "llama": {"tie_word_embeddings": True, **GROUPED},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.5, **TOKENS},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 16},
    "mistral": {"sliding_window": 5, **GROUPED},
    "gemma": GROUPED,
    "gemma2": {"sliding_window": 5, **GROUPED},
    "gemma3_text": {
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        **GROUPED,
    },
    "phi": LAYERS,
    "phi3": LAYERS,
    "gpt_neox": LAYERS,
}
BOTH_SIDES = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "decoder_start_token_id": 0,
    "init_std": 0.15,
    **TOKENS,
}
PAIRS = {
    "whisper": {"num_mel_bins": 8, "max_source_positions": 10, **BOTH_SIDES},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, **TOKENS},
    "bart": BOTH_SIDES,
}


def small_model(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **(CAUSAL | PAIRS).get(kind, {}) | changes)
    if kind == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq.from_config(config).eval()
    if kind in PAIRS:
        return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def some_tokens(length, rows=1):
    return torch.randint(1, VOCABULARY, (rows, length))


def some_source(kind, length=9, rows=1):
    return torch.randn(rows, 8, 20) if kind == "whisper" else some_tokens(length, rows)


@torch.no_grad()
def eager_logits(model, tokens, source=None):
    """Of every position, with no cache."""
    if source is None:
        return model(tokens, use_cache=False).logits
    return model(source, decoder_input_ids=tokens, use_cache=False).logits


def in_steps(decoder, tokens, lengths):
    """The logits after each part, and the places of the parts' last tokens."""
    logits = torch.stack([decoder(part) for part in tokens.split(lengths, dim=1)], dim=1)
    return logits, torch.tensor(lengths).cumsum(0) - 1
