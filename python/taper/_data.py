"""The forms that data may take in Python, as the library's arrays or batches."""

import copy
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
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


def holds_only(value: Any, kind: Any) -> bool:
    """Whether it is a list of that kind, or of such lists."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(item, kind) or holds_only(item, kind) for item in value)
    )


def is_text(value: Any) -> bool:
    is_array_of_text = isinstance(value, np.ndarray) and value.dtype.kind in "SU"
    return is_array_of_text or holds_only(value, str | bytes | os.PathLike)


def with_arrays(value: Any) -> Any:
    """A list of numbers becomes an array, unless it is ragged."""
    if isinstance(value, Mapping):
        return {key: with_arrays(item) for key, item in value.items()}
    if holds_only(value, int | float | np.number | np.bool_):
        with suppress(ValueError):
            return np.array(value)
    return value


class Items(tuple[Any, ...]):
    """A batch's values in order, each with its name in a named tuple or else None."""

    _fields: list[str | None]

    def __new__(cls, pairs: list[tuple[str | None, Any]]) -> "Items":
        items = super().__new__(cls, (value for _, value in pairs))
        items._fields = [field for field, _ in pairs]
        return items


def with_fields(values: Any) -> list[tuple[str | None, Any]]:
    parts = parts_of(values)
    return list(zip(getattr(values, "_fields", [None] * len(parts)), parts, strict=True))


def tidied(batch: Any, tell: Callable[[str], None]) -> Any:
    """The batch with arrays for its lists of numbers, and without the text that it has in order."""
    if batch is None:
        raise TypeError("a batch is None: leave it out of the data")
    if not isinstance(batch, list | tuple):
        return with_arrays(batch)
    pairs = with_fields(batch)
    kept = [(field, with_arrays(part)) for field, part in pairs if not is_text(part)]
    if not kept or is_text(batch):
        raise TypeError("a batch has no arrays")
    if len(kept) < len(pairs):
        tell("the lists of text in the data are passed over")
    return Items(kept)


def by_name(batch: Any, input_count: int, targets: Collection[str] = ()) -> dict[str, Any]:
    """As a .npz file would name its values. Those that follow a dictionary of the inputs are
    numbered from `input_count`. After the inputs, a field among `targets` keeps its name."""
    values: dict[str, Any] = {}
    place = 0
    for index, (name, part) in enumerate(with_fields(batch)):
        if not isinstance(part, Mapping):
            for field, value in (
                with_fields(part) if isinstance(part, list | tuple) else [(name, part)]
            ):
                if field and field in targets and place >= input_count:
                    values[field] = detached(value)
                else:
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
        return Items([(field, mapped(function, value)) for field, value in with_fields(batch)])
    return function(detached(batch)) if is_numeric(batch) and detached(batch).ndim else batch


def rows_of(batch: Any) -> int:
    lengths: list[int] = []
    mapped(lambda array: lengths.append(len(array)), batch)
    return lengths[0] if lengths else 1


def count_ones(batch: Any) -> int:
    """An export fixes each extent that is 1 in its example."""
    extents: list[int] = []
    mapped(lambda array: extents.extend(array.shape), batch)
    return extents.count(1)


def is_table(data: object) -> bool:
    """Whether it is arrays with a row for each sample, and not an iterable of batches."""
    columns = data if isinstance(data, tuple) else (data,)
    return isinstance(data, Mapping) or any(map(is_array, columns))


def is_torch_dataset(data: object) -> bool:
    """One that a DataLoader would index, whose items are samples as a rule."""
    module = sys.modules.get("torch.utils.data")
    is_dataset = module is not None and isinstance(data, module.Dataset)
    return is_dataset and not hasattr(data, "__iter__")


def read_apart(batches: Any) -> Any:
    """A DataLoader with persistent workers has one iterator, which two passes cannot share."""
    if getattr(batches, "persistent_workers", False):
        batches = copy.copy(batches)
        batches._iterator = None
    return batches


class Table:
    """Arrays with a row for each sample, which the library cuts into batches."""

    def __init__(self, arrays: Any, batch: int | None) -> None:
        self.arrays = arrays
        self.first = mapped(lambda array: array[: int(batch or EXAMPLE_ROWS)], self.arrays)

    def peek(self) -> list[Any]:
        return [self.first]


class Batches:
    """Passes over an iterable. Its first batch is read at once, and still begins the first."""

    def __init__(self, batches: Iterable[Any], tidy: Callable[[Any], Any]) -> None:
        self.batches, self.tidy = batches, tidy
        self.repeats = not isinstance(batches, Iterator)
        rest = self.epoch(0)
        self.first = next(rest, None)
        if self.first is None:
            raise ValueError("the data is empty")
        self.rest: Iterator[Any] = chain([self.first], rest)
        self.is_fresh = True

    def epoch(self, number: int) -> Iterator[Any]:
        # A DistributedSampler would repeat its order, and the user has no loop to tell it in.
        outer = [getattr(self.batches, name, None) for name in ("batch_sampler", "sampler")]
        samplers: list[Any] = [*outer, *(getattr(each, "sampler", None) for each in outer)]
        for sampler in samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)
                break
        return map(self.tidy, self.batches)

    def peek(self) -> list[Any]:
        """The first few batches, which are still to come. They are copied, since an iterator may
        fill one array again and again."""
        arrays: list[Any] = []

        def kept(array: Any) -> Any:
            arrays.append(array.clone() if is_tensor(array) else array.copy())
            return arrays[-1]

        peeked = []
        for batch in islice(self.rest, PEEKED_BATCHES):
            peeked.append(mapped(kept, batch))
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
