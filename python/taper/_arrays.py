"""NumPy's, torch's and other libraries' arrays, in the forms that the extension takes. These are
on the path of every call, and none imports torch: whoever holds a tensor has done so."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

Allocator = Callable[[list[tuple[int, ...]], list[str]], tuple[list[Any], list[object]]]

DLPACK_CUDA, DLPACK_ROCM = 2, 10


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.generic) or hasattr(value, "__dlpack__")


def is_foreign_on_gpu(value: Any) -> bool:
    """Whether it is the device array of another library than torch, such as CuPy."""
    if type(value) is np.ndarray or is_tensor(value) or not hasattr(value, "__dlpack_device__"):
        return False
    return value.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_ROCM)


def gpu_among(values: Sequence[Any]) -> Any:
    """The device of the first torch tensor that is on a GPU, or None."""
    for value in values:
        if is_tensor(value) and value.is_cuda:
            return value.device
    return None


def current_stream(gpu: Any) -> int | None:
    """As torch.cuda.current_stream(gpu).cuda_stream, which takes many times as long."""
    return None if gpu is None else sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu.index)


def as_array(value: Any) -> Any:
    """A tensor as it is, and any other array as NumPy's, without a copy."""
    if is_tensor(value):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if is_array(value):
        return np.from_dlpack(value)
    raise TypeError(
        f"expected a NumPy array, a tensor or a DLPack array, got {type(value).__name__}"
    )


def borrow(value: Any, stream: int | None = None) -> object:
    """A buffer or a DLPack capsule with the array's own memory, or with a copy if that is not
    dense, row-major and aligned. Another library's device array is made ready for the stream."""
    if type(value) is np.ndarray:
        flags, dtype = value.flags, value.dtype
        if flags.c_contiguous and flags.aligned and dtype.isnative:
            return value
        return value.astype(dtype.newbyteorder("="), order="C")
    if not is_tensor(value):
        if is_foreign_on_gpu(value):
            return value.__dlpack__(stream=stream or None)  # None is the legacy default stream
        return borrow(as_array(value))
    torch = sys.modules["torch"]
    if value.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            "no gradient flows through taper: detach the tensor, or use torch.no_grad()"
        )
    if value.is_neg():  # DLPack cannot say that a view is negated
        value = value.resolve_neg()
    return torch.utils.dlpack.to_dlpack(value.contiguous())


@contextmanager
def writing_to(values: Sequence[Any], written: Sequence[int]) -> Iterator[list[Any]]:
    """The values, with arrays at those places that `borrow` takes as they are. What is written to
    such an array reaches the value that it stands for."""
    given = {
        index: as_array(values[index]) for index in written if not is_foreign_on_gpu(values[index])
    }
    arrays = list(values)
    for index, array in given.items():
        if not (is_tensor(array) or array.flags.writeable):
            raise ValueError(f"the model writes to its input number {index}, which is read-only")
        arrays[index] = array.resolve_neg().contiguous() if is_tensor(array) else borrow(array)
    yield arrays
    for index, array in given.items():
        if arrays[index] is not array:
            array[...] = arrays[index]
        elif is_tensor(array):
            sys.modules["torch"].autograd.graph.increment_version(array)


def new_arrays(shapes: list[tuple[int, ...]], dtypes: list[str]) -> tuple[list[Any], list[object]]:
    """Uninitialized arrays, and the same as `borrow` gives them."""
    if "bfloat16" in dtypes:
        raise TypeError("the model has a bfloat16 output, which NumPy lacks: pass torch tensors")
    arrays: list[Any] = list(map(np.empty, shapes, dtypes))
    return arrays, arrays


def new_tensors(
    devices: Iterable[Any], shapes: list[tuple[int, ...]], dtypes: list[str]
) -> tuple[list[Any], list[object]]:
    """As `new_arrays`."""
    torch = sys.modules["torch"]
    tensors = [
        torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        for shape, dtype, device in zip(shapes, dtypes, devices, strict=False)
    ]
    return tensors, list(map(torch.utils.dlpack.to_dlpack, tensors))


@functools.cache
def tensors_on(gpu: Any) -> Allocator:
    return functools.partial(new_tensors, itertools.repeat("cpu" if gpu is None else gpu))


def given_outputs(outputs: Sequence[Any], stream: int | None) -> Allocator:
    """The library checks their shapes and dtypes."""
    memory = []
    for index, output in enumerate(outputs):
        array = output if is_foreign_on_gpu(output) else as_array(output)
        if is_tensor(array):
            is_fit = array.is_contiguous() and not array.is_neg()
            sys.modules["torch"].autograd.graph.increment_version(array)
        else:
            is_fit = type(array) is not np.ndarray or (
                array.flags.writeable and borrow(array) is array
            )
        if not is_fit:
            raise ValueError(f"output number {index} is not dense, row-major and writable")
        memory.append(borrow(array, stream))
    return lambda _shapes, _dtypes: (list(outputs), memory)


def cut_to(array: Any, shape: tuple[int, ...]) -> Any:
    """An output that fills only the start of its room. A copy lets that room go."""
    if tuple(array.shape) == shape:
        return array
    filled = array.reshape(-1)[: math.prod(shape)].reshape(shape)
    return filled.clone() if is_tensor(filled) else filled.copy()


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.") if is_tensor(array) else array.dtype.name


def as_tensor(array: Any) -> Any:
    import torch

    return array.detach() if is_tensor(array) else torch.from_numpy(np.array(borrow(array)))


def kind_of(dtype: str) -> str:
    if "float" in dtype:
        return "float"
    return "integer" if "int" in dtype or dtype == "bool" else dtype


def count_infinities(array: Any) -> int:
    return int((array.isinf() if is_tensor(array) else np.isinf(array)).sum())


def on_host(array: Any) -> Any:
    return array.cpu() if is_tensor(array) else array


def converted(value: Any, dtype: str) -> Any:
    """Floats go to another float dtype, and integers to another that holds their values. The rest
    stay as they are, for the library to refuse: it is not known how integers should be scaled."""
    if is_foreign_on_gpu(value):
        return value
    array = as_array(value)
    given = dtype_name(array)
    if given == dtype or kind_of(given) != kind_of(dtype):
        return value
    if is_tensor(array) or dtype == "bfloat16":
        if not is_tensor(array):
            array = as_tensor(array)
        result = array.to(getattr(sys.modules["torch"], dtype))
    else:
        with np.errstate(over="ignore"):
            result = array.astype(dtype)
    if kind_of(dtype) == "integer" and not np.array_equal(on_host(result), on_host(array)):
        raise ValueError(f"the data has integers that do not fit in the model's {dtype}")
    if kind_of(dtype) == "float" and count_infinities(result) != count_infinities(array):
        raise ValueError(f"the data has floats that do not fit in the model's {dtype}")
    return result
