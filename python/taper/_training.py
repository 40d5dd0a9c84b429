"""Training: the loop around taper.h's trainer."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, cast

from taper import _native
from taper._arrays import borrow, converted, dtype_name
from taper._data import DEFAULT_BATCH, Batch, Data, require_counts, unpack, unused_values
from taper._errors import Error, note
from taper._sources import QUANTIZING_OPTIONS, Path, Source, is_module, make_options, refuse_options

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

RATES = {"adamw": 0.001, "sgd": 0.01}


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `train` or `quantize` did."""

    losses: list[float] = field(repr=False)
    """The mean loss of each step's batch."""


def check_request(output: Path, options: dict[str, object]) -> dict[str, object]:
    """Finds slips before the work and not after it. Returns the options that are not None."""
    folder = os.path.dirname(os.path.abspath(output))
    if os.path.isdir(output) or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise Error(f"{os.fspath(output)}: no file can be written there")
    _native.check_save_path(os.fsencode(output))
    if "accumulate" in options:
        raise TypeError("each batch is a step of its own, so there is no option 'accumulate'")
    refuse_options(options, ("mode", "input_shapes"), "taper.load")
    make_options(options)
    return {name: value for name, value in options.items() if value is not None}


def default_rate(lr: float | None, rates: dict[str, float], options: dict[str, object]) -> float:
    return rates[str(options.get("optimizer", "adamw"))] if lr is None else lr


def are_probabilities(labels: Any, axis: int) -> bool:
    if labels.ndim < 2 or labels.shape[axis] < 2:
        return False
    return bool((labels >= 0).all() and (abs(labels.sum(axis) - 1) <= 0.01).all())


class Plan:
    """How long to train, and at what rates."""

    def __init__(
        self, data: Data, epochs: int | None, steps: int | None, schedule: str, warmup: int
    ) -> None:
        require_counts(epochs=epochs, steps=steps, warmup=warmup or None)
        if epochs and steps:
            raise ValueError("give epochs or steps, not both")
        if schedule not in ("constant", "cosine"):
            raise ValueError(f"schedule must be 'constant' or 'cosine', not {schedule!r}")
        if (epochs or 1) > 1 and not data.repeats:
            raise ValueError("an iterator can be read only once: pass a list or a DataLoader")
        self.steps, self.epochs = steps, None if steps else epochs or 1
        self.data = data
        self.warmup, self.cosine = warmup, schedule == "cosine"
        if self.cosine and not self.total:
            raise ValueError("the data has no length, so a cosine schedule needs steps")

    @property
    def total(self) -> int:
        """How many steps there will be, or 0 if that is not known."""
        return self.steps or (self.epochs or 1) * self.data.length()

    def rate(self, peak: float, step: int) -> float:
        """`step` counts from 0."""
        if step < self.warmup:
            return peak * (step + 1) / self.warmup
        if not self.cosine:
            return peak
        share = (step - self.warmup) / max(self.total - self.warmup, 1)
        return peak * (1 + math.cos(math.pi * min(share, 1))) / 2


class Job:
    """A model with its data."""

    def __init__(
        self,
        model: Path | ExportedProgram | Module,
        data: Data,
        trains: bool,
        options: Mapping[str, object],
    ) -> None:
        self.defaults: dict[str, object] = {}  # for the trainer's options
        self.module = cast("Module", model) if is_module(model) else None
        self.resizes = bool(options.get("resize"))
        if self.module is not None:
            from taper._export import export, has_frozen_norms

            if trains and has_frozen_norms(self.module):
                self.defaults["freeze_norms"] = True
            model = export(self.module, data.first, trains)
        self.source, self.data = Source(model, options), data
        if data.arrays is not None:
            self.cut_arrays(options)
        self.first = self.unpack(data.first)
        if trains and self.first.labels is None:
            if any(port.name == "labels" for port in self.source.inputs):
                raise ValueError(
                    "training needs labels, and 'labels' is one of the model's inputs. taper "
                    "computes the loss itself: export the model without that input"
                )
            raise ValueError("training needs labels: give (x, y), or batches that are such pairs")
        if trains and "loss" not in options:
            self.choose_loss()
        self.notes: set[str] = set()
        self.tried_rows: set[int] = set()
        others = unused_values(data.first, [port.name for port in self.source.inputs])
        if unused := [name for name in others if name not in self.source.constants]:
            note(f"the model has no input for {unused}, which the data also holds")

    def cut_arrays(self, options: Mapping[str, object]) -> None:
        """A static export goes at its own batch, and state through the samples in their order."""
        shapes = [port.shape for port in self.source.inputs if port.shape]
        exported = shapes[0][0] if shapes and not options.get("resize") else None
        in_order = self.source.carries_state and options.get("state") != "reset"
        self.data.cut(exported or DEFAULT_BATCH, shuffle=not in_order)
        if exported and self.data.batch in (None, exported) and self.lacks_only_rows(exported):
            self.defaults["resize"] = True  # the only batch is a short last one

    def lacks_only_rows(self, exported: int) -> bool:
        """Whether the first batch is short, and has the export's sizes otherwise."""
        batch = self.unpack(self.data.first)
        return batch.rows < exported and all(
            wanted in (None, given)
            for array, port in zip(batch.inputs, self.source.inputs, strict=True)
            for given, wanted in zip(array.shape[1:], port.shape[1:], strict=False)
        )

    def unpack(self, batch: Any) -> Batch:
        names = [port.name for port in self.source.inputs]
        self.source.require_constants(unused_values(batch, names))
        return unpack(batch, names)

    def inputs_of(self, batch: Batch) -> list[object]:
        pairs = zip(batch.inputs, self.source.inputs, strict=True)
        return [borrow(converted(array, port.dtype)) for array, port in pairs]

    def choose_loss(self) -> None:
        """Real labels are for regression, unless they may as well be classes' probabilities."""
        labels = self.first.labels
        if "float" not in dtype_name(labels):
            return
        if are_probabilities(labels, 1) or are_probabilities(labels, -1):
            raise Error(
                "the labels are floats that add up to 1, as one-hot or soft labels do. Give "
                "loss='cross-entropy' if the model gives scores for classes, or loss='mse' to fit "
                "its output to them"
            )
        self.defaults["loss"] = "mse"

    def tell(self, *notes: str) -> None:
        for text in notes:
            if text not in self.notes:
                self.notes.add(text)
                note(text)

    def tensors_of(self, batch: Batch) -> list[object]:
        if batch.labels is None:
            raise ValueError("a batch has no labels")
        real = "float" in dtype_name(batch.labels)
        labels = converted(batch.labels, self.source.outputs[0].dtype if real else "int64")
        return [*self.inputs_of(batch), borrow(labels)]

    def require_rows(self, rows: int) -> None:
        """A file cannot show that a number in it was `len(x)`, but the module can."""
        is_static = all(port.shape[0] is not None for port in self.source.inputs if port.shape)
        if self.module is None or self.resizes or not is_static or rows in self.tried_rows:
            return
        from taper._export import depends_on_batch

        if depends_on_batch(self.module, self.data.first, rows):
            raise Error(
                "the module's results depend on the size of the batch, which the export has "
                "fixed. x.shape[0] stays dynamic, where len(x) does not"
            )
        self.tried_rows.add(rows)

    def steps(self, trainer: _native.TrainerHandle, plan: Plan, peak: float) -> Iterator[float]:
        """Trains, and yields each step's loss."""
        done = 0
        for _ in range(plan.epochs) if plan.epochs else count():
            batches, before = map(self.unpack, self.data), done
            for batch in batches:
                try:
                    if batch.rows < self.first.rows:
                        _native.trainer_prepare(trainer, self.tensors_of(batch))
                        self.require_rows(batch.rows)
                except Error as error:
                    # As with one sample through a batch norm.
                    if next(batches, None):
                        raise
                    self.tell(f"the last batch, of {batch.rows}, is left out: {error}")
                    break
                loss = _native.trainer_step(trainer, self.tensors_of(batch), plan.rate(peak, done))
                self.tell(*_native.trainer_notes(trainer))
                done += 1
                yield loss
                if done == plan.steps:
                    return
            if done == before:
                if done:
                    self.tell(f"the data ran out after {done} steps")
                return

    def train(
        self,
        trainer: _native.TrainerHandle,
        plan: Plan,
        peak: float,
        on_step: Callable[[int, float], object] | None,
    ) -> Report:
        losses = []
        for loss in self.steps(trainer, plan, peak):
            losses.append(loss)
            if on_step:
                on_step(len(losses), loss)
        if not losses:
            raise ValueError("the data has no batch left to train on")
        return Report(losses=losses)


def train(
    model: Path | ExportedProgram | Module,
    data: Any,
    output: Path,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch: int | None = None,
    shuffle: bool | None = None,
    lr: float | None = None,
    schedule: Literal["constant", "cosine"] = "constant",
    warmup: int = 0,
    seed: int = 0,
    on_step: Callable[[int, float], object] | None = None,
    **options: object,
) -> Report:
    """Trains a copy of the model, and writes it to `output`: a .pt2 file, or a .safetensors file
    of its weights.

    `data` is a tuple `(x, y)` or a dictionary of arrays, which `batch` and `shuffle` cut up; or any
    iterable of such batches, as a DataLoader is. `on_step` gets each step's number and loss. The
    other keywords mean what the flags of `taper train` do.
    """
    options = check_request(output, options)
    refuse_options(options, QUANTIZING_OPTIONS, "taper.quantize")
    batches = Data(data, batch, shuffle, seed)
    plan = Plan(batches, epochs, steps, schedule, warmup)
    job = Job(model, batches, True, options)
    settings = make_options({"seed": seed} | job.defaults | options)
    trainer = _native.trainer_create(job.source.handle, settings)
    report = job.train(trainer, plan, default_rate(lr, RATES, options), on_step)
    _native.trainer_save(trainer, os.fsencode(output))
    return report
