"""The data for training and calibration: its batches, and which array of a batch is what."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from taper._arrays import as_array, is_array, is_tensor

DEFAULT_BATCH = 32
LABEL_KEYS = ("labels", "y", "target")


@dataclass
class Batch:
    inputs: list[Any]
    labels: Any  # None if it has none

    @property
    def rows(self) -> int:
        return len(self.inputs[0]) if self.inputs and self.inputs[0].ndim else 1


def require_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        if value is not None and (value < 1 or value != int(value)):
            raise ValueError(f"{name} must be a whole number above 0, not {value}")


def detached(value: Any) -> Any:
    return value.detach() if is_tensor(value) else as_array(value)


def input_keys(arrays: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """The key of each input's array, as the command finds it."""

    def choices(index: int) -> list[str]:
        name, by_position = names[index], f"arr_{index}"
        if len(names) > 1:
            return [name, by_position]
        only = list(arrays) if len(arrays) == 1 else []
        return ["x" if name == "y" else name, "x", by_position, name, *only]

    keys = [[key for key in choices(index) if key in arrays][:1] for index in range(len(names))]
    if missing := [name for name, found in zip(names, keys, strict=True) if not found]:
        raise ValueError(f"the data has {list(arrays)}, and lacks the model's inputs {missing}")
    return [found[0] for found in keys]


def by_name(arrays: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    return [arrays[key] for key in input_keys(arrays, names)]


def label_keys(arrays: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """One key, or none."""
    used = input_keys(arrays, names)
    return [key for key in (*LABEL_KEYS, f"arr_{len(names)}") if key in arrays and key not in used][
        :1
    ]


def unpack(batch: Any, names: Sequence[str]) -> Batch:
    """Finds the inputs of those names, and the labels if there are any."""
    if isinstance(batch, Mapping):
        inputs = by_name(batch, names)
        labels = [batch[key] for key in label_keys(batch, names)]
    else:
        items = list(batch) if isinstance(batch, list | tuple) else [batch]
        if items and isinstance(items[0], Mapping):
            inputs, labels = by_name(items[0], names), items[1:]
        elif items and isinstance(items[0], list | tuple):
            inputs, labels = list(items[0]), items[1:]
        else:
            inputs, labels = items[: len(names)], items[len(names) :]
    if len(inputs) != len(names) or len(labels) > 1:
        raise ValueError(
            f"a batch should hold the model's inputs {list(names)} and then the labels, "
            f"but it has {len(inputs) + len(labels)} items"
        )
    return Batch(list(map(detached, inputs)), detached(labels[0]) if labels else None)


def unused_values(batch: Any, names: Sequence[str]) -> dict[str, Any]:
    """Of the arrays that a batch holds by name, those that `unpack` passes over."""
    arrays = batch[0] if isinstance(batch, list | tuple) and batch else batch
    if not isinstance(arrays, Mapping):
        return {}
    used = (*input_keys(arrays, names), *label_keys(arrays, names))
    return {key: arrays[key] for key in arrays if key not in used}


def is_table(data: object) -> bool:
    """Whether it is arrays with a row for each sample, and not an iterable of batches."""
    columns = data if isinstance(data, tuple) else (data,)
    return isinstance(data, Mapping) or all(map(is_array, columns))


class Table:
    """Arrays with a row for each sample, as an iterable of batches."""

    def __init__(self, arrays: Any, batch: int, order: np.random.Generator | None) -> None:
        self.keys = list(arrays) if isinstance(arrays, Mapping) else None
        if self.keys is not None:
            arrays = tuple(arrays.values())
        self.columns = list(map(detached, arrays if isinstance(arrays, tuple) else [arrays]))
        lengths = [len(column) if column.ndim else None for column in self.columns]
        if len(set(lengths)) != 1 or lengths[0] is None:
            raise ValueError(f"each array needs a row for each sample, but they have {lengths}")
        self.samples, self.batch, self.order = lengths[0], batch, order

    def __len__(self) -> int:
        return math.ceil(self.samples / self.batch)

    def __iter__(self) -> Iterator[Any]:
        order = self.order.permutation(self.samples) if self.order else None
        for start in range(0, self.samples, self.batch):
            span = slice(start, start + self.batch)
            rows = [column[span if order is None else order[span]] for column in self.columns]
            yield rows if self.keys is None else dict(zip(self.keys, rows, strict=True))


class Data:
    """Passes over the user's data. The first batch is read at once, and still begins the first."""

    def __init__(self, data: Any, batch: int | None, shuffle: bool | None, seed: int) -> None:
        if isinstance(data, str | bytes | os.PathLike):
            raise TypeError("the data is arrays or batches, not a path; numpy.load opens a .npz")
        if data is None:
            raise TypeError("data is needed: arrays, or an iterable of batches")
        require_counts(batch=batch)
        self.arrays = data if is_table(data) else None
        self.batch, self.shuffle, self.seed = batch, shuffle, seed
        if self.arrays is not None:
            self.cut(DEFAULT_BATCH, shuffle=True)
        elif batch is not None or shuffle is not None:
            raise TypeError("batch and shuffle go with arrays; batches are taken as they come")
        else:
            self.begin(data)

    def cut(self, batch: int, shuffle: bool) -> None:
        """Cuts arrays into batches, with these defaults for what the user left open."""
        shuffles = shuffle if self.shuffle is None else self.shuffle
        order = np.random.default_rng(self.seed) if shuffles else None
        self.begin(Table(self.arrays, self.batch or batch, order))

    def begin(self, batches: Iterable[Any]) -> None:
        self.batches = batches
        self.repeats = not isinstance(batches, Iterator)
        rest = iter(batches)
        self.first = next(rest, None)
        if self.first is None:
            raise ValueError("the data is empty")
        self.begun: Iterator[Any] | None = chain([self.first], rest)

    def length(self) -> int:
        """In batches, or 0 if it is not known."""
        try:
            return len(self.batches) if isinstance(self.batches, Sized) else 0
        except TypeError:  # a DataLoader over a stream
            return 0

    def __iter__(self) -> Iterator[Any]:
        begun, self.begun = self.begun, None
        return begun or iter(self.batches)
