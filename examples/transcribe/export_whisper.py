"""Exports Whisper with its caches and its spectrogram, and saves its tokenizer."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import taper


class LogMel(torch.nn.Module):
    """Whisper's spectrogram."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.size, self.hop = extractor.n_fft, extractor.hop_length
        self.window = torch.nn.Buffer(torch.hann_window(self.size))
        self.filters = torch.nn.Buffer(torch.from_numpy(extractor.mel_filters.T.copy()).float())

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(audio, self.size, self.hop, window=self.window, return_complex=True)
        levels = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


def export_whisper(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    processor = AutoProcessor.from_pretrained(name)
    processor.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    model = AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype="float32")
    extractor = processor.feature_extractor
    silence = torch.zeros(1, extractor.n_samples)
    taper.export(model, folder / "model.pt2", frontend=LogMel(extractor), example=silence)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for model.pt2 and tokenizer.json")
    parser.add_argument("--model", default="openai/whisper-tiny", help="on Hugging Face")
    options = parser.parse_args()
    export_whisper(options.model, options.folder)


if __name__ == "__main__":
    main()
