"""Compiles a model to a folder, and runs its library from C, natively or under QEMU."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np

from helpers import ROOT, as_tuple, taper_json, to_numpy
from installing import STRICT, run

DRIVER = ROOT / "tests" / "c" / "tools" / "drive.c"
CROSS_GCC = ("aarch64-linux-gnu-gcc",)


def emulated(cpu):
    return ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu)


class Folder:
    def __init__(self, model, path, *flags, **options):
        self.path = Path(path)
        self.report = taper_json("compile", model, "-o", path, *flags, **options)
        self.manifest = json.loads((self.path / "model.json").read_text())

    def copied(self, path):
        other = copy.deepcopy(self)
        other.path = shutil.copytree(self.path, path)
        return other

    def link(self, *flags, compiler=("cc",), library="libmodel.a"):
        """Builds the driver, inside the folder."""
        sources = (DRIVER, self.path / library, "-lm", "-pthread", f"-Wl,-rpath,{self.path}")
        run(*compiler, *STRICT, *flags, "-I", self.path, *sources, "-o", self.path / "drive")
        return self

    def drive(self, inputs, *options, callers=1, through=(), status=0):
        """The target that ran and the outputs, at the example's sizes; or the error."""
        for index, tensor in enumerate(as_tuple(inputs)):
            to_numpy(tensor).tofile(self.path / f"in{index}")
        said = run(*through, self.path / "drive", self.path, callers, *options, status=status)
        if status:
            return said
        return said.strip(), [
            np.fromfile(self.path / f"out{index}", port["dtype"]).reshape(
                [extent if isinstance(extent, int) else -1 for extent in port["shape"]]
            )
            for index, port in enumerate(self.manifest["outputs"])
        ]
