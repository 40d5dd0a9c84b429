"""What a pickled model holds: the bytes of its archive, or the path of its compiled folder."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from taper._errors import Error

Stamp: TypeAlias = tuple[int, int]
Stored: TypeAlias = bytes | tuple[str, Stamp]

CHUNK_BYTES = 1 << 28


def manifest_of(folder: str) -> str:
    return os.path.join(folder, "model.json")


def stamp_of(file: int | str) -> Stamp:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


class Origin:
    """Keeps a model's file open, so that it may be renamed or deleted."""

    def __init__(self, path: str) -> None:
        self.path, self.is_folder = os.path.abspath(path), os.path.isdir(path)
        self.descriptor = os.open(manifest_of(path) if self.is_folder else path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.stamp = stamp_of(self.descriptor)

    def stored(self) -> Stored:
        if self.is_folder:
            return self.path, self.stamp
        starts = range(0, self.stamp[0], CHUNK_BYTES)
        contents = b"".join(os.pread(self.descriptor, CHUNK_BYTES, start) for start in starts)
        if stamp_of(self.descriptor) != self.stamp:
            raise Error(f"{self.path}: it has been overwritten since the model was loaded")
        return contents


@contextmanager
def restored(stored: Stored) -> Iterator[str]:
    """A path to load the model from."""
    if isinstance(stored, tuple):
        folder, stamp = stored
        if stamp_of(manifest_of(folder)) != stamp:
            raise Error(f"{folder}: it has been compiled again since the model was loaded")
        yield folder
        return
    with tempfile.NamedTemporaryFile(prefix="taper-", suffix=".pt2") as file:
        file.write(stored)
        file.flush()
        yield file.name
