"""Prints what is said in WAV files, with a model from export_whisper.py."""

import argparse
import wave
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import taper

RATE, SECONDS = 16000, 30
MOST_TOKENS = 224  # for that much speech


def windows_of(path: Path) -> Iterator[np.ndarray]:
    """Mono, and filled up with silence."""
    try:
        with wave.open(str(path)) as file:
            if (file.getframerate(), file.getsampwidth()) != (RATE, 2):
                raise wave.Error("it must have 16-bit samples at 16 kHz")
            while frames := file.readframes(RATE * SECONDS):
                channels = np.frombuffer(frames, "<i2").reshape(-1, file.getnchannels())
                samples = channels.mean(1, dtype=np.float32) / 32768
                yield np.pad(samples, (0, RATE * SECONDS - len(samples)))[None]
    except (OSError, EOFError, wave.Error) as error:
        raise SystemExit(f"{path}: {str(error) or 'it is cut short'}") from error


class Transcriber:
    def __init__(
        self, models: Mapping[str, Callable[[np.ndarray], Any]], folder: Path, language: str
    ) -> None:
        self.models, self.tokenizer = models, Tokenizer.from_file(str(folder / "tokenizer.json"))
        words = ("startoftranscript", language, "transcribe", "notimestamps", "endoftext")
        vocabulary = self.tokenizer.get_vocab()
        if f"<|{language}|>" not in vocabulary:
            raise SystemExit(f"the model does not know the language {language!r}")
        *self.prompt, self.end = (vocabulary[f"<|{word}|>"] for word in words)

    def tokens_for(self, audio: np.ndarray) -> list[int]:
        """The prompt, and then always the likeliest token."""
        self.models["encoder"](audio)
        tokens, fed = list(self.prompt), 0
        while len(tokens) < MOST_TOKENS:
            logits = self.models["decoder"](np.array([tokens[fed:]]))
            fed, best = len(tokens), int(logits[0, : self.end + 1].argmax())  # text, or its end
            if best == self.end:
                break
            tokens.append(best)
        return tokens

    def text_of(self, path: Path) -> str:
        tokens = (self.tokens_for(audio)[len(self.prompt) :] for audio in windows_of(path))
        return "".join(map(self.tokenizer.decode, tokens)).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="with tokenizer.json beside it")
    parser.add_argument("recordings", nargs="+", type=Path)
    parser.add_argument("--language", default="en")
    options = parser.parse_args()
    transcriber = Transcriber(taper.load_all(options.model), options.model.parent, options.language)
    for path in options.recordings:
        print(transcriber.text_of(path), flush=True)


if __name__ == "__main__":
    main()
