"""The library's workflows. Each does what the command of its name does, and takes its flags as
keywords. A model is a path, an ExportedProgram or an nn.Module; a module is exported on the first
batch of the data, or on `example`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

from taper import _native
from taper._job import carry_out
from taper._report import Report
from taper._sources import Path

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

    from taper import _keywords as keywords

    AnyModel: TypeAlias = Path | ExportedProgram | Module

OnStep: TypeAlias = Callable[[int, float], object] | None


def train(
    model: AnyModel,
    data: Any,
    output: Path,
    *,
    on_step: OnStep = None,
    progress: bool = False,
    **options: Unpack[keywords.Train],
) -> Report:
    """Trains a copy of the model, and writes it to `output`: a .pt2 file, or a .safetensors file
    of its weights.

    `data` and `val` are a tuple `(x, y)` or a dictionary of arrays; an iterable of such batches, as
    a DataLoader is; or the path of a file of arrays or a folder of pictures. `loss` is a name, a
    path, an nn.Module or a function, which takes the model's outputs and then the targets.
    `on_step` gets each step's number and loss.
    """
    return carry_out("train", model, {**options, "data": data, "output": output}, progress, on_step)


def quantize(
    model: AnyModel,
    data: Any,
    output: Path,
    *,
    on_step: OnStep = None,
    progress: bool = False,
    **options: Unpack[keywords.Quantize],
) -> Report:
    """Writes the model in 8 bits to `output`, a .pt2 file. It calibrates on `data`, which needs no
    labels, and may be None for `weights_only=True`. Given `epochs` or `steps`, it then trains.

    Layers are widened until the model keeps `max_drop` and `min_snr`. If it cannot, that is an
    Error, unless `check=False`.
    """
    keywords = {**options, "data": data, "output": output}
    return carry_out("quantize", model, keywords, progress, on_step)


def evaluate(
    model: AnyModel, data: Any, *, progress: bool = False, **options: Unpack[keywords.Evaluate]
) -> Report:
    """Measures the loss, and the metrics that fit the task, on `data`, which is as for `train`."""
    return carry_out("evaluate", model, {**options, "data": data}, progress)


def tune(
    model: AnyModel | None, *, progress: bool = False, **options: Unpack[keywords.Tune]
) -> Report:
    """Finds the fastest schedules for inference, or with `data` for training. Later compilations
    on this machine use them."""
    return carry_out("tune", model, options, progress)


def compile(model: AnyModel, output: Path, **options: Unpack[keywords.Compile]) -> Report:
    """Writes a C library that needs no taper into the folder `output`."""
    return carry_out("compile", model, {**options, "output": output})


def inspect(model: AnyModel, **options: Unpack[keywords.Inspect]) -> Report:
    """Describes the model, or with `stage` a stage of its compilation."""
    return carry_out("inspect", model, options)


def run(model: AnyModel, **options: Unpack[keywords.Run]) -> Report:
    """Runs the model on the files of `inputs`, such as pictures. For arrays, see `load`."""
    return carry_out("run", model, options)


def bench(model: AnyModel, **options: Unpack[keywords.Bench]) -> Report:
    """Times the model."""
    return carry_out("bench", model, options)


def verify(model: AnyModel, **options: Unpack[keywords.Verify]) -> Report:
    """Checks the compiled model against the interpreter, and raises Error if they differ."""
    return carry_out("verify", model, options)


def devices(**options: Unpack[keywords.Devices]) -> Report:
    """Lists the targets, the C compiler and the cache."""
    return carry_out("devices", None, options)


def ranks() -> tuple[int, int]:
    """Which of the copies that mpirun or srun started this process is, and how many there are."""
    return _native.ranks_join()
