"""Exports a causal language model with its KV cache, and its vocabulary, for generate.c."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import taper

ROWS, LENGTH = 64, 128  # of the tokens to calibrate on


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


def save_calibration(tokens: list[int], length: int, path: Path) -> None:
    """Rows that are spread over the text."""
    if len(tokens) < length:
        raise SystemExit(f"the text has {len(tokens)} tokens, and should have thousands")
    starts = np.linspace(0, len(tokens) - length, ROWS).astype(int)
    np.savez(path, tokens=[tokens[start : start + length] for start in starts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for model.pt2 and vocabulary.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, help="the tokens that the cache holds")
    parser.add_argument("--text", type=Path, help="also write calibration.npz, from this file")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    save_vocabulary(vocabulary_of(tokenizer), options.folder / "vocabulary.txt")
    if options.text:
        tokens = tokenizer.encode(options.text.read_text(), verbose=False)
        length = min(LENGTH, options.context or LENGTH)
        save_calibration(tokens, length, options.folder / "calibration.npz")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    taper.export(model, options.folder / "model.pt2", context=options.context)


if __name__ == "__main__":
    main()
