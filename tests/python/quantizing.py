"""What the tests of quantization share: the C API's quantizer, and a look into its files."""

import ctypes
import functools
from collections import Counter

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators
from safetensors.torch import load_file
from torch import nn

from helpers import TAPER, as_tuple, export, randomize_norms, relative_error

DTYPE_CODES = {"i": 0, "u": 1, "f": 2}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class TaperError(Exception):
    pass


@functools.cache
def library():
    loaded = ctypes.CDLL(TAPER.with_name("libtaper.so"))
    loaded.taper_last_error.restype = loaded.taper_quantizer_note.restype = ctypes.c_char_p
    return loaded


def call(name, *arguments):
    if getattr(library(), f"taper_{name}")(*arguments):
        raise TaperError(library().taper_last_error().decode())


class Handle:
    """Made by the function `maker`, and freed as a `kind`."""

    def __init__(self, kind, maker, *arguments):
        self.free = getattr(library(), f"taper_{kind}_free")
        self._as_parameter_ = ctypes.c_void_p()
        call(maker, *arguments, ctypes.byref(self._as_parameter_))

    def __del__(self):
        if hasattr(self, "free"):  # a subclass may have failed before it came here
            self.free(self)


def options_of(values):
    options = Handle("options", "options_create")
    for name, value in ({"threads": 1} | values).items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        call("options_set", options, name.encode(), text.encode())
    return options


def views_of(tensors):
    arrays = [np.ascontiguousarray(tensor.numpy()) for tensor in as_tuple(tensors)]
    shapes = [np.array(array.shape, np.int64) for array in arrays]
    views = (DLTensor * len(arrays))()
    for view, array, shape in zip(views, arrays, shapes, strict=True):
        view.data, view.shape, view.ndim = array.ctypes.data, shape.ctypes.data, array.ndim
        view.device[:] = 1, 0
        view.dtype[:] = DTYPE_CODES[array.dtype.kind], 8 * array.itemsize, 1, 0
    views.owners = arrays, shapes
    return views


class Quantizer(Handle):
    """It saves whatever it has made, unless it is given `check=True`."""

    def __init__(self, path, **options):
        self.folder = path.parent
        model = Handle("model", "model_load", bytes(path))
        super().__init__(
            "quantizer", "quantizer_create", model, options_of({"check": False} | options)
        )

    def calibrate(self, *batches):
        for views in map(views_of, batches):
            call("quantizer_calibrate", self, views, len(views))
        return self

    def validate(self, inputs, labels=None):
        views = views_of(inputs)
        call(
            "quantizer_validate",
            self,
            views,
            len(views),
            None if labels is None else views_of(labels),
        )
        return self

    def notes(self):
        count = library().taper_quantizer_note_count(self)
        return [library().taper_quantizer_note(self, i).decode() for i in range(count)]

    def save(self):
        call("quantizer_save", self, bytes(self.folder / "int8.pt2"))
        return Converted(self.folder / "int8.pt2")


class Trainer(Handle):
    """Of a quantizer, or else in float of the model at a path."""

    def __init__(self, source, **options):
        if isinstance(source, Quantizer):
            self.folder, maker = source.folder, "quantizer_train"
        else:
            self.folder, maker = source.parent, "trainer_create"
            source = Handle("model", "model_load", bytes(source))
        super().__init__("trainer", maker, source, options_of({"optimizer": "sgd"} | options))

    def step(self, inputs, labels, rate=0.01):
        views, loss = views_of(inputs), ctypes.c_double()
        arguments = views, len(views), views_of(labels), ctypes.c_double(rate)
        call("trainer_step", self, *arguments, ctypes.byref(loss))
        return loss.value

    def accumulate(self, inputs, labels):
        views = views_of(inputs)
        call("trainer_accumulate", self, views, len(views), views_of(labels), None)

    def resume(self, path):
        call("trainer_resume", self, bytes(path))
        return self

    def write(self, function, name):
        call(function, self, bytes(self.folder / name))
        return self.folder / name

    def weights(self):
        return load_file(self.write("trainer_save", "weights.safetensors"))

    def state(self):
        return load_file(self.write("trainer_checkpoint", "state.checkpoint"))

    def save(self):
        return Converted(self.write("trainer_save", "int8.pt2"))


class Converted:
    """A quantized file, as PyTorch reads it."""

    def __init__(self, path):
        self.path, self.program = path, torch.export.load(path)
        self.module = self.program.module()
        self.tensors = self.program.state_dict | self.program.constants
        self.operators = Counter(map(operator_of, self.program.graph.nodes))

    def codes(self):
        """By the names that they are stored under, and no longer packed."""
        found, interpreter = {}, torch.fx.Interpreter(self.module, garbage_collect_values=False)
        for node in self.module.graph.nodes:
            is_frozen = all(source in interpreter.env for source in node.all_input_nodes)
            if node.op == "get_attr" or (node.op == "call_function" and is_frozen):
                interpreter.env[node] = interpreter.run_node(node)
            if is_frozen and operator_of(node).startswith("dequantize"):
                stored = node
                while stored.op != "get_attr":
                    stored = stored.all_input_nodes[0]
                found[stored.target] = interpreter.env[node.args[0]]
        return found

    def has_norm(self):
        return any("batch_norm" in name for name in self.operators) or any(
            "running_" in name for name in self.tensors
        )


def operator_of(node):
    return str(node.target).split(".")[1] if "." in str(node.target) else ""


def activation_grids(module):
    """The distinct scales and zero points of a converted graph, in order."""
    nodes = [node for node in module.graph.nodes if operator_of(node) == "quantize_per_tensor"]
    return list(dict.fromkeys(tuple(node.args[1:3]) for node in nodes))


def decibels(actual, expected):
    return -20 * np.log10(relative_error(actual.detach(), expected.detach()))


def calibrated(module, x, folder, decomposed=False, **options):
    path = export(module, x, folder / "model.pt2", decomposed)
    return Quantizer(path, **options).calibrate(x)


def convolve(inputs, outputs, size, groups=1, bias=False):
    convolution = nn.Conv2d(inputs, outputs, size, 1, size // 2, groups=groups, bias=bias)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    """A small depthwise net, for pictures of three channels."""

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = convolve(3, 8, 3, bias=True), convolve(8, 8, 3, groups=8)
        self.narrow, self.classes = convolve(8, 8, 1), nn.Linear(8, 4)
        self.relu, self.clamp, self.pool = nn.ReLU(), nn.ReLU6(), nn.AdaptiveAvgPool2d(1)
        randomize_norms(self)

    def forward(self, x):
        x = self.relu(self.stem(x))
        x = self.narrow(self.clamp(self.depthwise(x))) + x
        return self.classes(self.pool(x).flatten(1))


def batches(count, rows=4):
    return [(torch.randn(rows, 3, 6, 6), torch.randint(4, (rows,))) for _ in range(count)]
