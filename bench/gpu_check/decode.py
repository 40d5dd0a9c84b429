"""Usage: decode.py MODEL TOKENS.npy LOGITS.npy LENGTH,LENGTH,... [TARGET]
Gives a language model the tokens in parts of these lengths, and saves its logits after each."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent / "python"))

import taper


def main(path: str, tokens: str, logits: str, lengths: str, target: str | None = None) -> None:
    model = taper.load(path, target=target) if target else taper.load(path)
    ends = np.cumsum([int(length) for length in lengths.split(",")])
    parts = np.split(np.load(tokens), ends, axis=1)[:-1]
    np.save(logits, np.concatenate([model(part) for part in parts]))


if __name__ == "__main__":
    main(*sys.argv[1:])
