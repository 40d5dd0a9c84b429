"""Quantizes an exported Whisper to int8, on recordings and its own transcripts of them."""

import argparse
from pathlib import Path

import numpy as np

import taper
from transcribe import Transcriber, windows_of


def quantize_whisper(
    model: Path, output: Path, recordings: list[Path], language: str = "en"
) -> taper.Report:
    transcriber = Transcriber(taper.load_all(model), model.parent, language)
    batches = [
        {"source": audio, "tokens": np.array([transcriber.tokens_for(audio)])}
        for path in recordings
        for audio in windows_of(path)
    ]
    skip = ["encoder.frontend"]
    return taper.quantize(model, batches, output, skip=skip, group_size=32, progress=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="with tokenizer.json beside it")
    parser.add_argument("output", type=Path)
    parser.add_argument("recordings", nargs="+", type=Path)
    parser.add_argument("--language", default="en")
    print(quantize_whisper(**vars(parser.parse_args())).text)


if __name__ == "__main__":
    main()
