"""Exports Whisper with its caches and its spectrogram, and saves its tokenizer."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import taper


class LogMel(torch.nn.Module):
    """Whisper's spectrogram, with the Fourier transform as a convolution."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        size, self.hop = extractor.n_fft, extractor.hop_length
        times, rates = torch.arange(size).double(), torch.arange(size // 2 + 1).double()
        angles = 2 * torch.pi / size * torch.outer(rates, times)
        waves = torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(size)
        self.waves = torch.nn.Buffer(waves.float()[:, None])
        filters = torch.from_numpy(extractor.mel_filters).float()
        self.filters = torch.nn.Buffer(filters.T.contiguous()[..., None])

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        margin = self.waves.shape[-1] // 2
        padded = torch.nn.functional.pad(audio[:, None], (margin, margin), mode="reflect")
        real, imaginary = torch.conv1d(padded[..., :-1], self.waves, stride=self.hop).chunk(2, 1)
        levels = torch.conv1d(real**2 + imaginary**2, self.filters).clamp(min=1e-10).log10()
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
