"""Speech models from the waveform to the answer, each as a module and its example inputs."""

import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Wav2Vec2ForCTC, WhisperFeatureExtractor, WhisperModel

from speech_onnx import convolving_log_mel

# From Debian's pocketsphinx-testdata: "he was not an ill disposed young man".
RECORDING = Path(
    "/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0880.wav"
)
WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"

Case = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


def recording() -> torch.Tensor:
    """A batch of one, at 16 kHz."""
    with wave.open(str(RECORDING)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    return torch.from_numpy(samples.astype(np.float32))[None] / 32768


class LogMelEncoder(torch.nn.Module):
    def __init__(self, extractor: Any, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.size, self.hop, self.encoder = extractor.n_fft, extractor.hop_length, encoder
        self.extractor = extractor
        self.window = torch.nn.Buffer(torch.hann_window(self.size))
        self.filters = torch.nn.Buffer(torch.from_numpy(extractor.mel_filters.T.copy()).float())

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(audio, self.size, self.hop, window=self.window, return_complex=True)
        levels = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return self.encoder((torch.maximum(levels, levels.max() - 8) + 4) / 4).last_hidden_state

    def for_onnx(self) -> torch.nn.Module:
        """ONNX Runtime's STFT is far slower than a convolution that does the same."""
        return torch.nn.Sequential(convolving_log_mel(self.extractor), self.encoder).eval()


class GreedyCtc(torch.nn.Module):
    """The letters of one recording: each frame's likeliest, without repeats and then blanks."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.blank = model, model.config.pad_token_id

    def without_repeats(self, letters: torch.Tensor) -> torch.Tensor:
        return torch.unique_consecutive(letters)

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        audio = (audio - audio.mean()) / (audio.var(correction=0) + 1e-7).sqrt()
        letters = self.without_repeats(self.model(audio).logits[0].argmax(-1))
        return letters[letters != self.blank]

    def for_onnx(self) -> torch.nn.Module:
        return GreedyCtcByMask(self.model).eval()


class GreedyCtcByMask(GreedyCtc):
    """ONNX has no unique_consecutive."""

    def without_repeats(self, letters: torch.Tensor) -> torch.Tensor:
        return letters[letters != torch.cat([letters[:1] + 1, letters[:-1]])]


def log_mel_whisper() -> Case:
    extractor = WhisperFeatureExtractor.from_pretrained(WHISPER)
    encoder = WhisperModel.from_pretrained(WHISPER, dtype=torch.float32).encoder
    audio = recording()
    audio = torch.nn.functional.pad(audio, (0, extractor.n_samples - audio.shape[1]))
    return LogMelEncoder(extractor, encoder).eval(), (audio,)


def wav2vec2_ctc() -> Case:
    return GreedyCtc(Wav2Vec2ForCTC.from_pretrained(WAV2VEC2)).eval(), (recording(),)
