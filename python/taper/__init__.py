"""Runs, trains and quantizes PyTorch models as fused native kernels. PyTorch itself is optional."""

from taper import _native
from taper._ctc import exporting_ctc
from taper._errors import Error, Note, UnsupportedError
from taper._language import export
from taper._methods import Methods, load_all
from taper._model import Method, Model, load
from taper._report import Report
from taper._sources import Port
from taper._workflows import (
    bench,
    compile,
    devices,
    evaluate,
    inspect,
    quantize,
    ranks,
    run,
    train,
    tune,
    verify,
)

__all__ = [
    "Error",
    "Method",
    "Methods",
    "Model",
    "Note",
    "Port",
    "Report",
    "UnsupportedError",
    "bench",
    "compile",
    "devices",
    "evaluate",
    "export",
    "exporting_ctc",
    "inspect",
    "load",
    "load_all",
    "quantize",
    "ranks",
    "run",
    "train",
    "tune",
    "verify",
]
__version__: str = _native.version

# So that tracebacks show the public names.
Error.__module__ = UnsupportedError.__module__ = Note.__module__ = __name__
