"""Whisper in float32 and int8, in taper and in ONNX Runtime: transcripts and speed. It fails if
taper's int8 does not give eager PyTorch's words."""

import functools
import importlib
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from common import CACHE, ROOT, TAPER, Table, make_parser, print_report, save_results, writing
from speech_onnx import OnnxWhisper, convolving_log_mel, export_onnx, quantize_onnx

DATA = Path("/usr/share/pocketsphinx/test/data")
OPSETS = (20, 23)
DTYPES = ("float32", "int8")

Record = dict[str, Any]


def example(name: str) -> Any:
    """A module of examples/transcribe, or taper itself."""
    folders = (ROOT / "examples" / "transcribe", TAPER.parent / "python")
    sys.path[:0] = [str(folder) for folder in folders if str(folder) not in sys.path]
    return importlib.import_module(name)


def recordings(folder: str) -> list[Path]:
    return sorted((DATA / folder).glob("*.wav"))


@functools.cache
def eager_whisper(name: str) -> tuple[Any, Any]:
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    model = AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype="float32")
    return model, AutoProcessor.from_pretrained(name)


def eager_transcripts(name: str, folder: Path) -> list[str]:
    """By transformers' own spectrogram and search."""
    path = folder / "transcripts.json"
    if not path.exists():
        model, processor = eager_whisper(name)
        audio = [next(example("transcribe").windows_of(wav))[0] for wav in recordings("librivox")]
        inputs = processor(audio, sampling_rate=16000, return_tensors="pt")
        tokens = model.generate(**inputs, language="en", task="transcribe")
        texts = processor.batch_decode(tokens, skip_special_tokens=True)
        with writing(path) as partial:
            partial.write_text(json.dumps([text.strip() for text in texts]))
    return list(json.loads(path.read_text()))


def taper_file(name: str, folder: Path, dtype: str) -> Path:
    floats, codes = folder / "model.pt2", folder / "int8.pt2"
    if not floats.exists():
        example("export_whisper").export_whisper(name, folder)
    if dtype == "float32":
        return floats
    if not codes.exists() or codes.stat().st_mtime < TAPER.stat().st_mtime:
        done = example("quantize_whisper").quantize_whisper(floats, codes, recordings("cards"))
        codes.with_suffix(".txt").write_text(done.text)
    return codes


def prepare_onnx(name: str, folder: Path, opset: int) -> None:
    if not (folder / f"decoder-{opset}-float32.onnx").exists():
        model, processor = eager_whisper(name)
        extractor = processor.feature_extractor
        silence = np.zeros((1, extractor.n_samples), np.float32)
        export_onnx(model, convolving_log_mel(extractor), silence, folder, opset)
    if not (folder / f"decoder-{opset}-int8.onnx").exists():
        quantize_onnx(folder, opset)


class Contestant:
    """Transcribes with an encoder and a decoder, and times their calls."""

    def __init__(self, folder: Path, size: int, **models: Callable[[np.ndarray], Any]) -> None:
        self.record: Record = {"bytes": size, "encoder": [], "decoder": [], "seconds": []}
        timed = {part: functools.partial(self.call, part, model) for part, model in models.items()}
        self.transcriber = example("transcribe").Transcriber(timed, folder, "en")
        self.record["texts"] = self.transcribe()  # which warms it up
        for part in models:
            self.record[part].clear()

    def call(self, part: str, model: Callable[[np.ndarray], Any], array: np.ndarray) -> Any:
        start = time.perf_counter()
        result = model(array)
        self.record[part].append(time.perf_counter() - start)
        return result

    def transcribe(self) -> list[str]:
        return [self.transcriber.text_of(path) for path in recordings("librivox")]

    def take_turn(self) -> None:
        time.sleep(0.2)  # until the threads of the one before have stopped spinning
        start = time.perf_counter()
        self.transcribe()
        self.record["seconds"].append(time.perf_counter() - start)

    def summary(self) -> Record:
        medians = ("encoder", "decoder", "seconds")
        return self.record | {key: statistics.median(self.record[key]) for key in medians}


def words_of(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def agreeing(texts: list[str], expected: list[str], form: Callable[[str], Any]) -> int:
    return sum(form(text) == form(other) for text, other in zip(texts, expected, strict=True))


def report(record: Record) -> list[Table | str]:
    expected = record["expected"]
    times = ["Encoder, ms", "A token, ms", f"{len(expected)} recordings, s"]
    rows = [[Path(record["model"]).name, "MB", *times, "With eager's words", "To the letter"]]
    rows += [
        [
            name,
            f"{row['bytes'] / 1e6:.0f}",
            f"{1e3 * row['encoder']:.0f}",
            f"{1e3 * row['decoder']:.2f}",
            f"{row['seconds']:.2f}",
            *(str(agreeing(row["texts"], expected, form)) for form in (words_of, str)),
        ]
        for name, row in record["runtimes"].items()
    ]
    return [rows]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny", help="on Hugging Face")
    parser.add_argument("--opsets", nargs="*", type=int, default=OPSETS, help="for ONNX Runtime")
    options = parser.parse_args()
    name, folder = options.model, CACHE / "speech" / options.model.replace("/", "--")
    os.environ["TAPER_CACHE"] = str(CACHE / "taper")

    entries: dict[str, list[Contestant]] = {}
    for dtype in DTYPES:
        file = taper_file(name, folder, dtype)
        models = example("taper").load_all(file, threads=options.threads)
        entries[f"taper {dtype}"] = [Contestant(folder, file.stat().st_size, **models)]
        for opset in options.opsets:
            prepare_onnx(name, folder, opset)
            peer = OnnxWhisper(folder, opset, dtype, options.threads)
            contestant = Contestant(folder, peer.bytes, encoder=peer.encode, decoder=peer.decode)
            entries.setdefault(f"ONNX Runtime {dtype}", []).append(contestant)
    expected = eager_transcripts(name, folder)
    for _ in range(options.rounds):
        for contestants in entries.values():
            for contestant in contestants:
                contestant.take_turn()

    runtimes = {
        label: min(map(Contestant.summary, contestants), key=lambda row: row["seconds"])
        for label, contestants in entries.items()
    }
    versions = {"onnxruntime": importlib.import_module("onnxruntime").__version__}
    record = {"model": name, "expected": expected, "runtimes": runtimes, "versions": versions}
    print_report(report(record))
    save_results(options, "speech", record)
    for text, wanted in zip(runtimes["taper int8"]["texts"], expected, strict=True):
        if words_of(text) != words_of(wanted):
            sys.exit(f"taper's int8 heard {text!r}, and eager PyTorch {wanted!r}")


if __name__ == "__main__":
    main()
