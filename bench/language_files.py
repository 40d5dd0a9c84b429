"""Makes and keeps what language.py measures: tokens, the float model's answers, and each tool's
files. A file that is there is not made again, so torch is imported only when one is missing."""

import functools
import json
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from common import CACHE, ROOT, TAPER, output_and_peak_bytes, run, writing

ENGINES = Path(__file__).with_name("engines")
JUDGED_TEXT = Path("/usr/share/games/fortunes/literature")
CALIBRATION_SHAPE = (64, 128)
JUDGED_SHAPE = (4, 512)
CONTEXT = 2048
GGUF_TYPES = ("Q4_0", "Q4_K_M", "Q8_0")
TAPER_FLAGS = {"int4": ("--weight-bits", "4"), "int8": ()}


@functools.cache
def llama_home() -> Path:
    return Path(run(ROOT / "scripts" / "llama_cpp.sh").strip())


def built(name: str, *arguments: object) -> Path:
    """Compiled each time, since the library may have changed."""
    path = TAPER.parent / "engines" / name
    with writing(path) as partial:
        run(os.environ.get("CC", "cc"), "-O2", *arguments, "-o", partial)
    return path


@functools.cache
def with_llama(*sources: str) -> Path:
    home = llama_home()
    libraries = home / "build" / "bin"
    return built(
        Path(sources[0]).stem,
        *(ENGINES / source for source in sources),
        *(f"-I{home / folder}" for folder in ("include", "ggml/include")),
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml-cpu", "-lggml-base"),
    )


@functools.cache
def with_taper(*sources: str) -> Path:
    """The static library, which is built whenever the command is."""
    needed = run("pkg-config", "--libs", "--static", TAPER.with_name("taper.pc")).split()
    return built(
        Path(sources[0]).stem,
        *(ENGINES / source for source in sources),
        f"-I{ROOT / 'include'}",
        TAPER.with_name("libtaper.a"),
        *(flag for flag in needed if flag != "-ltaper"),
    )


def runner_for(file: Path) -> Path:
    if file.suffix == ".gguf":
        return with_llama("llama_engine.c", "runner.c")
    return with_taper("taper_engine.c", "runner.c")


def cost_of(file: Path) -> dict[str, float]:
    """What making it took, if it was made here."""
    path = file.with_name(f"{file.name}.cost.json")
    return json.loads(path.read_text()) if path.exists() else {}


def keep_cost(file: Path, *command: object) -> None:
    start = time.perf_counter()
    _, peak = output_and_peak_bytes(*command)
    cost = {"seconds": time.perf_counter() - start, "peak_bytes": peak}
    file.with_name(f"{file.name}.cost.json").write_text(json.dumps(cost))


def rows_from(tokens: list[int], shape: tuple[int, int]) -> np.ndarray:
    """Spread evenly over the text."""
    starts = np.linspace(0, len(tokens) - shape[1], shape[0]).astype(int)
    return np.array([tokens[start : start + shape[1]] for start in starts])


class Files:
    def __init__(self, name: str, threads: int) -> None:
        self.name, self.threads = name, threads
        self.folder = CACHE / "language" / name.strip("/").replace("/", "--")

    @functools.cached_property
    def source(self) -> Path:
        from huggingface_hub import snapshot_download

        if Path(self.name).is_dir():
            return Path(self.name)
        wanted = ["config.json", "model*.safetensors*", "tokenizer*", "vocab.json", "merges.txt"]
        return Path(snapshot_download(self.name, allow_patterns=wanted))

    @functools.cached_property
    def model(self) -> Any:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.source, dtype="float32")

    def tokens_of(self, text: str) -> list[int]:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.source)
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def sizes(self) -> dict[str, int]:
        path = self.folder / "sizes.json"
        if not path.exists():
            config = self.model.config
            context = min(CONTEXT, config.max_position_embeddings)
            with writing(path) as partial:
                partial.write_text(json.dumps({"context": context, "logits": config.vocab_size}))
        return dict(json.loads(path.read_text()))

    def calibration(self) -> Path:
        """Python's own manual."""
        path = self.folder / "calibration.npz"
        if not path.exists():
            tokens = self.tokens_of("\n".join(topics[name] for name in sorted(topics)))
            with writing(path) as partial:
                np.savez(partial, tokens=rows_from(tokens, CALIBRATION_SHAPE))
        return path

    def judged(self) -> Path:
        """Quotations from English literature, as int32."""
        path = self.folder / "judged.bin"
        if not path.exists():
            tokens = self.tokens_of(JUDGED_TEXT.read_text().replace("\n%\n", "\n\n"))
            with writing(path) as partial:
                rows_from(tokens, JUDGED_SHAPE).astype(np.int32).tofile(partial)
        return path

    def judged_rows(self) -> np.ndarray:
        return np.fromfile(self.judged(), np.int32).reshape(JUDGED_SHAPE)

    def float_logits(self) -> np.ndarray:
        """Eager PyTorch's, for each judged token."""
        path = self.folder / "float-logits.npy"
        if not path.exists():
            import torch

            with torch.no_grad(), writing(path) as partial:
                rows = torch.from_numpy(self.judged_rows()).long().split(1)
                np.save(partial, np.concatenate([self.model(row).logits.numpy() for row in rows]))
        return np.load(path, mmap_mode="r")

    def exported(self) -> Path:
        path = self.folder / "float.pt2"
        if not path.exists():
            sys.path.insert(0, str(TAPER.parent / "python"))
            import taper

            taper.export(self.model, path, context=self.sizes()["context"])
        return path

    def by_taper(self, kind: str) -> Path:
        """Made again for a newer command."""
        path = self.folder / f"{kind}.pt2"
        if not path.exists() or path.stat().st_mtime < TAPER.stat().st_mtime:
            flags = ("--data", self.calibration(), "--threads", self.threads, *TAPER_FLAGS[kind])
            keep_cost(path, TAPER, "quantize", self.exported(), *flags, "-o", path)
        return path

    def by_llama(self, kind: str) -> Path:
        path, floats = self.folder / f"{kind}.gguf", self.folder / "float.gguf"
        if not floats.exists():
            with writing(floats) as partial:
                run(
                    *("env", f"PYTHONPATH={llama_home() / 'python'}", sys.executable),
                    *(llama_home() / "convert_hf_to_gguf.py", self.source),
                    *("--outtype", "f32", "--outfile", partial),
                )
        if not path.exists():
            with writing(path) as partial:
                keep_cost(path, with_llama("llama_quantize.c"), floats, partial, kind, self.threads)
        return path

    def quantized(self, kind: str) -> Path:
        return self.by_llama(kind) if kind in GGUF_TYPES else self.by_taper(kind)
