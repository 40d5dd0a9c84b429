"""The forms that data may take in Python, as the library's arrays or batches."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any

import numpy as np

from taper._arrays import as_array, borrow, is_array, is_tensor

EXAMPLE_ROWS = 32  # the library's usual batch
PEEKED_BATCHES, PEEKED_BYTES = 8, 64 << 20


def is_numeric(value: object) -> bool:
    dtype = getattr(value, "dtype", None)
    return is_array(value) and not (isinstance(dtype, np.dtype) and dtype.kind in "OSUVMm")


def detached(value: Any) -> Any:
    return value.detach() if is_tensor(value) else as_array(value)


def parts_of(batch: Any) -> list[Any]:
    return list(batch) if isinstance(batch, list | tuple) else [batch]


def by_name(batch: Any, input_count: int) -> dict[str, Any]:
    """As a .npz file would name its values. Those that follow a dictionary of the inputs are
    numbered from `input_count`."""
    values: dict[str, Any] = {}
    place = 0
    for index, part in enumerate(parts_of(batch)):
        if not isinstance(part, Mapping):
            for value in parts_of(part):
                values[f"arr_{place}"] = detached(value)
                place += 1
            continue
        if twice := values.keys() & part.keys():
            raise ValueError(f"a batch has {sorted(twice)} twice")
        values |= {key: detached(x) if is_numeric(x) else x for key, x in part.items()}
        place = place if index else input_count
    return values


def borrowed(arrays: Mapping[str, Any]) -> tuple[list[bytes], list[object]]:
    return [os.fsencode(str(name)) for name in arrays], list(map(borrow, arrays.values()))


def mapped(function: Callable[[Any], Any], batch: Any) -> Any:
    """The batch's structure, with that done to each array that has rows."""
    if isinstance(batch, Mapping):
        return {key: mapped(function, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return tuple(mapped(function, value) for value in batch)
    return function(detached(batch)) if is_numeric(batch) and detached(batch).ndim else batch


def rows_of(batch: Any) -> int:
    lengths: list[int] = []
    mapped(lambda array: lengths.append(len(array)), batch)
    return lengths[0] if lengths else 1


def is_table(data: object) -> bool:
    """Whether it is arrays with a row for each sample, and not an iterable of batches."""
    columns = data if isinstance(data, tuple) else (data,)
    return isinstance(data, Mapping) or all(map(is_array, columns))


class Table:
    """Arrays with a row for each sample, which the library cuts into batches."""

    def __init__(self, arrays: Any, batch: int | None) -> None:
        self.arrays = dict(arrays) if isinstance(arrays, Mapping) else arrays  # read a .npz once
        self.first = mapped(lambda array: array[: int(batch or EXAMPLE_ROWS)], self.arrays)

    def peek(self) -> list[Any]:
        return [self.first]


class Batches:
    """Passes over an iterable. Its first batch is read at once, and still begins the first."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches
        self.repeats = not isinstance(batches, Iterator)
        rest = self.epoch(0)
        self.first = next(rest, None)
        if self.first is None:
            raise ValueError("the data is empty")
        self.rest: Iterator[Any] = chain([self.first], rest)
        self.is_fresh = True

    def epoch(self, number: int) -> Iterator[Any]:
        # A DistributedSampler would repeat its order, and the user has no loop to tell it in.
        sampler = getattr(getattr(self.batches, "batch_sampler", None), "sampler", None)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(number)  # type: ignore[union-attr]
        return iter(self.batches)

    def peek(self) -> list[Any]:
        """The first few batches, which are still to come. They are copied, since an iterator may
        fill one array again and again."""
        arrays: list[Any] = []

        def copy(array: Any) -> Any:
            arrays.append(array.clone() if is_tensor(array) else array.copy())
            return arrays[-1]

        peeked = []
        for batch in islice(self.rest, PEEKED_BATCHES):
            peeked.append(mapped(copy, batch))
            if sum(array.nbytes for array in arrays) > PEEKED_BYTES:
                break
        self.first, self.rest = peeked[0], chain(peeked, self.rest)
        return peeked

    def length(self) -> int:
        """In batches, or 0 if it is not known."""
        try:
            return len(self.batches) if isinstance(self.batches, Sized) else 0
        except TypeError:  # a DataLoader over a stream
            return 0

    def start(self, epoch: int) -> None:
        if epoch or not self.is_fresh:
            self.rest = self.epoch(epoch)

    def take(self) -> Any:
        self.is_fresh = False
        return next(self.rest, None)
