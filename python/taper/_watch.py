"""Tells when a weight has changed. A tensor's version misses writes through `.data`, a fused
optimizer's and a batch norm's. So its storage is marked as copy-on-write, which PyTorch undoes
whenever it hands out a pointer to write through, and only then are the contents compared."""

import ctypes
import zlib

import torch

# By a storage's address. One that takes a dead one's place is not marked, so its entry is renewed.
checksums: dict[int, int] = {}


def can_watch(tensor: torch.Tensor) -> bool:
    """Not if NumPy, a mapped file or another process shares its memory."""
    storage = tensor.untyped_storage()
    return storage.resizable() and (tensor.is_cuda or not storage.is_shared())  # as all CUDA's is


def stamp_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Equal for as long as the tensor's values are."""
    storage = tensor.untyped_storage()
    key = storage._cdata
    is_marked = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    if not (is_marked and key in checksums):
        on_host = storage.cpu()
        contents = (ctypes.c_char * on_host.nbytes()).from_address(on_host.data_ptr())
        checksums[key] = zlib.crc32(contents)
        if can_watch(tensor):
            torch._lazy_clone(tensor.detach())  # which is dropped, so no copy is ever made
    return checksums[key], int(tensor.storage_offset())
