"""Hands a workflow what Python has in memory: modules as files, and data as arrays or batches."""

import inspect
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from taper import _native
from taper._data import (
    Batches,
    Table,
    borrowed,
    by_name,
    count_ones,
    is_numeric,
    is_table,
    is_torch_dataset,
    mapped,
    read_apart,
    rows_of,
    tidied,
)
from taper._errors import Error, note
from taper._options import kinds_of, make_options
from taper._report import Listener, Report
from taper._sources import Signature, Source, is_module, saved

DATA_OPTIONS = ("data", "val")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def call(
    workflow: str,
    model: str | None,
    options: Mapping[str, Any],
    data: list[tuple[object, ...]],
    listener: Listener,
) -> Report:
    index, path = _native.workflow_names().index(workflow), model and os.fsencode(model)
    try:
        text, values, page = _native.workflow_run(
            index, path or None, make_options(workflow, options), data, listener
        )
    except Error as error:
        error.args = (listener.reworded(str(error)),)
        raise
    finally:
        listener.close()
    return Report(losses=listener.losses, text=text, json=json.loads(values), html=page)


def is_exported_here(loss: Any) -> bool:
    return callable(loss) and not hasattr(loss, "graph_signature")


def arguments_of(loss: Any) -> list[str]:
    """The names of a loss's arguments after its first, which is an output."""
    if isinstance(loss, type):
        raise TypeError(f"the loss is a class: give {loss.__name__}()")
    if is_exported_here(loss):
        return list(inspect.signature(loss.forward if is_module(loss) else loss).parameters)[1:]
    if hasattr(loss, "graph_signature"):
        return list(loss.graph_signature.user_inputs)[1:]
    is_file = is_path(loss) and os.fspath(loss).endswith(".pt2")
    return [port.name for port in Source(loss, {}).inputs[1:]] if is_file else []


class Reader:
    """Batches as the extension asks for them."""

    def __init__(self, job: "Job", batches: Batches) -> None:
        self.job, self.batches, self.start = job, batches, batches.start

    def next(self) -> object:
        batch = self.batches.take()
        if batch is not None and self.job.is_tied(rows_of(batch)):
            self.job.leave_out(rows_of(batch), self.batches.take() is None)
            return None
        return None if batch is None else borrowed(self.job.arrays_of(batch))


class Job:
    """One call of a workflow. What it exports goes into `folder`."""

    def __init__(self, workflow: str, options: dict[str, Any], folder: str) -> None:
        self.workflow, self.options, self.folder = workflow, options, folder
        self.told: set[str] = set()
        self.targets = arguments_of(options.get("loss"))
        self.tidy = partial(tidied, tell=self.tell)
        self.example = self.tidy(options.pop("example")) if "example" in options else None
        given = {name: options[name] for name in DATA_OPTIONS if name in options}
        if "val" in given and given["val"] is given.get("data"):
            options["val"] = read_apart(given["val"])
        self.data = {name: self.open(name) for name, data in given.items() if not is_path(data)}
        self.trains = workflow == "train" or bool(
            options.keys() & {"epochs", "steps"} or (workflow == "tune" and given)
        )
        self.has_data = bool(given)
        self.tied: Callable[[int], bool] | None = None

    def open(self, name: str) -> Table | Batches:
        data = self.options.pop(name)
        if is_table(data):
            return Table(self.tidy(data), self.options.get("batch"))
        if is_torch_dataset(data):
            self.tell("each of a Dataset's items is taken for a batch; a DataLoader makes batches")
        return Batches(data, self.tidy)

    @cached_property
    def examples(self) -> list[Any]:
        """The batch to export on, and then others that show which sizes vary."""
        peeked = [data.peek() for data in self.data.values()]
        if self.example is None and not peeked:
            raise TypeError("a module or a function is exported on a batch: give example=")
        first = min(peeked[0], key=count_ones) if self.example is None else self.example
        return [first, *(batch for batches in peeked for batch in batches)]

    def file_of(self, model: Any, name: str) -> str:
        return os.fspath(model) if is_path(model) else saved(model, f"{self.folder}/{name}.pt2")

    def signature(self) -> Signature:
        """Where several models are quantized together, the first one's."""
        if self.workflow != "quantize" or "model_name" in self.options:
            return Source(self.path, self.options)
        whole = _native.model_load_all(os.fsencode(self.path))
        methods = {} if self.options.get("all_models") else dict(_native.model_methods(whole))
        return Signature(methods.get("model", whole))

    def load(self, model: Any) -> None:
        """Each of the model, the teacher and the loss may need those before it to be exported."""
        options, module = self.options, model if is_module(model) else None
        if module is not None or is_module(options.get("teacher")):
            from taper._export import Exporter, has_frozen_norms

            exporter = Exporter(self.examples, self.workflow, options, self.has_data)
        if module is not None:
            if self.trains and has_frozen_norms(module):
                options.setdefault("freeze_norms", True)
            model = exporter.export(module, keeps_mode=self.trains)
        self.path = self.file_of(model, "model")
        self.source = self.signature() if self.data or module is not None else None
        if self.source and module is not None and self.is_static() and not options.get("resize"):
            self.tied = exporter.batch_test(module)
        if "teacher" in options:
            teacher = options["teacher"]
            teacher = exporter.export(teacher, keeps_mode=False) if is_module(teacher) else teacher
            options["teacher"] = self.file_of(teacher, "teacher")
        loss: Any = options.get("loss")
        if is_exported_here(loss):
            from taper._loss import export_loss

            loss = export_loss(loss, self, module)
        if loss is not None:
            options["loss"] = self.file_of(loss, "loss")

    def outputs_for(self, path: str, shapes: list[tuple[int, ...]]) -> list[dict[str, Any]]:
        """The dtype and shape of each of a model's outputs, as `inspect` lists them."""
        name = self.options.get("model_name") if path == self.path else None
        options = {"input_shapes": shapes, "resize": True, "model_name": name}
        quiet = Listener(progress=False, on_step=None, warns=False, folder=self.folder)
        outputs: list[dict[str, Any]] = call("inspect", path, options, [], quiet)["outputs"]
        return outputs

    def is_static(self) -> bool:
        inputs = self.source.inputs if self.source else ()
        return all(port.shape[0] is not None for port in inputs if port.shape)

    def is_tied(self, rows: int) -> bool:
        """Whether so few rows would get wrong results. A file cannot show that a number in it was
        `len(x)`, but the module can."""
        return self.tied is not None and self.tied(rows)

    def leave_out(self, rows: int, is_last: bool) -> None:
        cause = (
            "the module's results depend on the size of the batch, which the export has fixed. "
            "x.shape[0] stays dynamic, where len(x) does not"
        )
        if not is_last:
            raise Error(cause)
        self.tell(f"the last batch, of {rows}, is left out: {cause}")

    def tell(self, text: str) -> None:
        if text not in self.told:
            self.told.add(text)
            note(text)

    def arrays_of(self, batch: Any) -> dict[str, Any]:
        """The library checks the arguments that an export has fixed, if they are arrays."""
        self.source = self.source or self.signature()
        values = by_name(batch, len(self.source.inputs), self.targets)
        others = {name: value for name, value in values.items() if not is_numeric(value)}
        self.source.require_constants(others)
        if unused := [name for name in others if name not in self.source.constants]:
            self.tell(f"{unused} in the data are no arrays of numbers, and are passed over")
        return {name: value for name, value in values.items() if name not in others}

    def whole_batches(self, name: str, table: Table) -> Any:
        if self.tied is None:
            return table.arrays
        count, batch = rows_of(table.arrays), rows_of(self.examples[0])
        if not (count % batch and self.is_tied(count % batch)):
            return table.arrays
        self.leave_out(count % batch, is_last=count > batch)
        if name == "data" and self.trains and self.workflow != "tune":
            self.options["drop_last"] = True
            return table.arrays
        return mapped(lambda array: array[: count - count % batch], table.arrays)

    def feeds(self) -> Iterator[tuple[object, ...]]:
        shares = self.tied and self.data and _native.ranks_join()[1] > 1
        if shares and self.is_tied(1):
            self.leave_out(1, is_last=False)
        for name, data in self.data.items():
            if isinstance(data, Table):
                yield name, borrowed(self.arrays_of(self.whole_batches(name, data)))
            else:
                yield name, Reader(self, data), data.length(), data.repeats
        takes_example = "example" in kinds_of(self.workflow) and not self.trains
        if takes_example and self.example is not None and "inputs" not in self.options:
            yield "example", borrowed(self.arrays_of(self.example))


def check_early(workflow: str, options: Mapping[str, Any]) -> None:
    """Finds slips before an export, which takes long, and before any data is read."""
    in_memory = ("example", *DATA_OPTIONS, "loss", "teacher")
    make_options(workflow, {name: x for name, x in options.items() if name not in in_memory})
    if "output" in options:
        files = {"output": options["output"], "data": "-" if "data" in options else None}
        weights_only = options.get("weights_only")
        _native.options_check(
            make_options(workflow, files | {"weights_only": weights_only}), workflow
        )


def carry_out(
    workflow: str,
    model: Any,
    keywords: Mapping[str, Any],
    progress: bool = False,
    on_step: Callable[[int, float], object] | None = None,
) -> Report:
    options = {name: value for name, value in keywords.items() if value is not None}
    check_early(workflow, options)
    if model is None:
        return call(workflow, None, options, [], Listener(progress, on_step))
    with tempfile.TemporaryDirectory(prefix="taper-") as folder:
        job = Job(workflow, options, folder)
        job.load(model)
        if not is_path(model) and "cache_limit" in kinds_of(workflow):
            options["cache_limit"] = 0  # no later start would find this file again
        if job.trains and workflow != "tune" and not options.get("resume"):
            options.setdefault("restart", True)  # a cell or a script is often run again
        listener = Listener(progress, on_step, folder=folder)
        return call(workflow, job.path, options, list(job.feeds()), listener)
