"""Whisper for ONNX Runtime, as its users have it: an encoder that returns the keys and values of
cross-attention, and a decoder whose cache grows with the text."""

from pathlib import Path
from typing import Any

import numpy as np

from common import writing
from peers import onnxruntime_session

PARTS = ("encoder", "decoder")


def convolving_log_mel(extractor: Any) -> Any:
    """The spectrogram as convolutions, which ONNX Runtime runs far faster than its STFT."""
    import torch

    class LogMel(torch.nn.Module):
        def __init__(self) -> None:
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
            parts = torch.conv1d(padded[..., :-1], self.waves, stride=self.hop)
            real, imaginary = parts.chunk(2, 1)
            levels = torch.conv1d(real**2 + imaginary**2, self.filters).clamp(min=1e-10).log10()
            return (torch.maximum(levels, levels.max() - 8) + 4) / 4

    return LogMel()


def export_onnx(model: Any, frontend: Any, audio: np.ndarray, folder: Path, opset: int) -> None:
    import torch
    from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

    def flat(cache: Any) -> list[torch.Tensor]:
        return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    def cache_of(tensors: list[torch.Tensor]) -> Any:
        layers = [DynamicLayer() for _ in tensors[::2]]
        for layer, keys, values in zip(layers, tensors[::2], tensors[1::2], strict=True):
            layer.keys, layer.values, layer.is_initialized = keys, values, True
        return Cache(layers=layers)

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.frontend = model, frontend

        def forward(self, audio: torch.Tensor) -> list[torch.Tensor]:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
            token = torch.zeros(1, 1, dtype=torch.int64)
            self.model(self.frontend(audio), decoder_input_ids=token, cache=cache, use_cache=True)
            return flat(cache.cross_attention_cache)

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, tokens: Any, past: Any, cross: Any) -> list[torch.Tensor]:
            cache = EncoderDecoderCache(cache_of(past), cache_of(cross))
            hidden = torch.zeros(1, cross[0].shape[2], model.config.d_model)
            decoded = self.model.get_decoder()(
                tokens, encoder_hidden_states=hidden, cache=cache, use_cache=True
            )
            logits = self.model.proj_out(decoded.last_hidden_state[:, -1])
            return [logits, *flat(cache.self_attention_cache)]

    with torch.no_grad():
        cross = Encoder()(torch.from_numpy(audio))
    past, dynamic = [each[:, :, :5].clone() for each in cross], torch.export.Dim.DYNAMIC
    shapes = ({1: dynamic}, [{2: dynamic}] * len(past), [None] * len(cross))
    exports: dict[str, Any] = {
        "encoder": (Encoder(), (torch.from_numpy(audio),), None),
        "decoder": (Decoder(), (torch.zeros(1, 3, dtype=torch.int64), past, cross), shapes),
    }
    for part, (module, inputs, sizes) in exports.items():
        with writing(folder / f"{part}-{opset}-float32.onnx") as partial:
            flags: Any = {"opset_version": opset, "external_data": False, "verbose": False}
            torch.onnx.export(module.eval(), inputs, partial, dynamic_shapes=sizes, **flags)


def quantize_onnx(folder: Path, opset: int) -> None:
    """Dynamically, as ONNX Runtime advises for transformers, and with the 7-bit weights that keep
    its sums from saturating without VNNI. Convolutions stay in float."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    for part in PARTS:
        model = onnx.load(folder / f"{part}-{opset}-float32.onnx")
        del model.graph.value_info[:]  # which goes stale when the tool turns Gemm into MatMul
        with writing(folder / f"{part}-{opset}-int8.onnx") as partial:
            quantize_dynamic(
                model, partial, ["MatMul", "Gather"], per_channel=True, reduce_range=True
            )


class OnnxWhisper:
    def __init__(self, folder: Path, opset: int, dtype: str, threads: int) -> None:
        paths = [folder / f"{part}-{opset}-{dtype}.onnx" for part in PARTS]
        self.encoder, self.decoder = (onnxruntime_session(path, threads) for path in paths)
        self.names = [port.name for port in self.decoder.get_inputs()]
        self.bytes = sum(path.stat().st_size for path in paths)

    def encode(self, audio: np.ndarray) -> None:
        self.cross = self.encoder.run(None, {"audio": audio})
        self.past = [each[:, :, :0] for each in self.cross]

    def decode(self, tokens: np.ndarray) -> Any:
        inputs = dict(zip(self.names, [tokens, *self.past, *self.cross], strict=True))
        logits, *self.past = self.decoder.run(None, inputs)
        return logits
