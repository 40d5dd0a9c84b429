"""Exports the modules of _language_modules, checks them against the model, and writes them."""

import json
import os
import tempfile
from contextlib import nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader, PT2ArchiveWriter
from torch.export.pt2_archive._package import package_pt2

from taper._errors import UnsupportedError
from taper._export import EXPORTING, in_eval_mode
from taper._language_modules import CrossDecoder, Decoder, Encoder, call

EXAMPLE_LENGTH = 32  # taper schedules a dynamic size for its example's value
WRITERS_OWN = ("archive_format", "archive_version", "byteorder", ".data/")


def some_tokens(model: Any, length: int) -> torch.Tensor:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    return torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(length))


def example_source(model: Any, context: int) -> torch.Tensor:
    config = model.config
    if model.main_input_name == "input_ids":
        return some_tokens(model, min(EXAMPLE_LENGTH, context))
    if config.model_type == "whisper":
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        return torch.zeros(shape, dtype=model.dtype)
    raise ValueError(f"give an `example` of the model's {model.main_input_name}")


def traced(module: torch.nn.Module, example: torch.Tensor, context: int) -> ExportedProgram:
    length = torch.export.Dim("length", min=1, max=context)
    shapes = None if example.is_floating_point() else ({1: length},)
    program = torch.export.export(module, (example,), dynamic_shapes=shapes)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    return program


def require_same_logits(decoder: ExportedProgram, tokens: torch.Tensor, expected: Any) -> None:
    """A trace would keep whatever the model counts in Python at its first value."""
    step, done = decoder.module(), 0
    tolerance = max(1e-3, 16 * torch.finfo(expected.dtype).eps)
    for part in tokens.split(3, dim=1):
        done += part.shape[1]
        found, wanted = step(part).flatten(0, -2)[-1].float(), expected[0, done - 1].float()
        if not (found - wanted).norm() <= tolerance * wanted.norm():
            raise UnsupportedError(f"with a fixed cache, it gives other logits for token {done}")


def store_shared_weights_once(source: str, output: str) -> None:
    """package_pt2 writes a tensor for each model that has it. Here a name means one tensor."""
    with PT2ArchiveReader(source) as reader, PT2ArchiveWriter(output) as writer:
        members = [name for name in reader.get_file_names() if not name.startswith(WRITERS_OWN)]
        entries: dict[str, Any] = {}
        payloads = set()
        for member in filter(lambda name: name.endswith("_weights_config.json"), members):
            table = json.loads(reader.read_string(member))["config"]
            table = {name: entries.setdefault(name, entry) for name, entry in table.items()}
            payloads |= {f"data/weights/{entry['path_name']}" for entry in table.values()}
            writer.write_string(member, json.dumps({"config": table}))
        for member in members:
            if member in payloads or not member.startswith("data/weights/"):
                writer.write_bytes(member, reader.read_bytes(member))


def write_causal(model: Any, path: str, context: int, all_logits: bool) -> None:
    tokens = some_tokens(model, min(7, context))
    with torch.no_grad():
        result, filled = call(model, None, input_ids=tokens)
    decoder = Decoder(model, filled, context, all_logits)
    program = traced(decoder, some_tokens(model, min(EXAMPLE_LENGTH, context)), context)
    torch.export.save(program, path)
    with torch.no_grad():  # after saving, since it fills the cache
        require_same_logits(program, tokens, result.logits)


def write_pair(encoder: Encoder, path: str, source: Any, context: int, all_logits: bool) -> None:
    model, decoder = encoder.model, CrossDecoder(encoder, context, all_logits)
    programs = {
        "encoder": traced(encoder, source, context),
        "decoder": traced(decoder, some_tokens(model, min(EXAMPLE_LENGTH, context)), context),
    }
    if source.is_floating_point():  # a user's recording would go into the file
        programs["encoder"].example_inputs = None
    twice = os.path.join(os.path.dirname(path), "twice.pt2")
    package_pt2(twice, exported_programs=programs)
    store_shared_weights_once(twice, path)
    tokens = some_tokens(model, min(7, context))
    with torch.no_grad():
        expected = model(**encoder.inputs_for(source), decoder_input_ids=tokens).logits
        programs["encoder"].module()(source)
        require_same_logits(programs["decoder"], tokens, expected)


def write_model(
    model: Any,
    output: str,
    context: int,
    all_logits: bool,
    frontend: torch.nn.Module | None,
    source: torch.Tensor | None,
) -> None:
    """Leaves `output` as it was or complete."""
    if model.device.type != "cpu":
        raise ValueError(f"the model is on {model.device}; move it to the CPU")
    if model.config.is_encoder_decoder and source is None:
        source = example_source(model, context)
    with (
        EXPORTING,
        in_eval_mode(model),
        nullcontext() if frontend is None else in_eval_mode(frontend),
        tempfile.TemporaryDirectory(prefix=".taper-", dir=os.path.dirname(output) or ".") as folder,
    ):
        path = os.path.join(folder, "model.pt2")
        try:
            if source is None:
                write_causal(model, path, context, all_logits)
            else:
                with torch.no_grad():
                    encoder = Encoder(model, frontend, source, context)
                write_pair(encoder, path, source, context, all_logits)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # torch.export and transformers raise many kinds
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            name = type(model).__name__
            raise UnsupportedError(f"{name} cannot be exported with a cache: {cause}") from error
        os.replace(path, output)
