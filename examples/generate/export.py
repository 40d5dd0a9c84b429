"""Exports a causal language model with a static KV cache, and its vocabulary, for generate.c."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache


class Decoder(torch.nn.Module):
    """Takes the next tokens, and gives the scores of the one after them. What came before is in
    buffers: each layer's keys and values, and how many of them there are."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        config = model.config
        heads = config.num_attention_heads
        self.model = model
        self.cache = StaticCache(config=config, max_cache_len=context)
        self.cache.early_initialization(
            batch_size=1,
            num_heads=getattr(config, "num_key_value_heads", heads),
            head_dim=getattr(config, "head_dim", config.hidden_size // heads),
            dtype=torch.float32,
            device=torch.device("cpu"),
        )
        for index, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}_{index}", getattr(layer, name))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        # Export swaps the buffers for stand-ins, and the cache must write to those.
        for index, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                setattr(layer, name, getattr(self, f"{name}_{index}"))
        result = self.model(tokens, past_key_values=self.cache, use_cache=True, logits_to_keep=1)
        return result.logits[:, -1]


def export_decoder(model: Any, context: int, path: Path) -> None:
    length = torch.export.Dim("length", max=context - 1)
    program = torch.export.export(
        Decoder(model.eval(), context),
        (torch.zeros(1, 3, dtype=torch.int64),),
        dynamic_shapes=({1: length},),
    )
    torch.export.save(program, path)


def vocabulary_of(tokenizer: Any) -> list[bytes]:
    """Each token's bytes, for a byte-level BPE tokenizer. The token that ends a text has none."""
    # Such a tokenizer spells a byte as itself if it is visible, and the others as U+0100 onward.
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible}
    byte_of |= {chr(256 + index): byte for index, byte in enumerate(hidden)}
    return [
        b"" if token == tokenizer.eos_token else bytes(byte_of[letter] for letter in token)
        for token in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    ]


def save_vocabulary(vocabulary: list[bytes], path: Path) -> None:
    path.write_text("".join(token.hex() + "\n" for token in vocabulary))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for model.pt2 and vocabulary.txt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on Hugging Face")
    parser.add_argument("--context", type=int, default=256, help="the tokens that the cache holds")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    save_vocabulary(vocabulary_of(tokenizer), options.folder / "vocabulary.txt")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    export_decoder(model, options.context, options.folder / "model.pt2")


if __name__ == "__main__":
    main()
