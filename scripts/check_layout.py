"""Checks the rules that keep src/ apart: the order of its folders, and who may name what."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder includes only itself and those before it. A sub-folder that is not listed counts as part
# of its parent.
FOLDERS = [
    "runtime",
    "base",
    "ranks",
    "graph",
    "execute",
    "passes",
    "pt2",
    "data",
    "autograd",
    "step",
    "device",
    "lower",
    "lower/int8",
    "lower/decompose",
    "lower/memory",
    "lower/fuse",
    "codegen",
    "codegen/cpu",
    "codegen/gpu",
    "cache",
    "compile",
    "program",
    "tune",
    "evaluate",
    "quant",
    "quant/ptq",
    "train",
    "standalone",
    "workflow",
    "api",
    "cli",
]

STRING_OR_COMMENT = re.compile(
    r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|/\*.*?\*/|//[^\n]*""", re.S
)
INCLUDE = re.compile(r'#\s*include\s*["<]([^">]+)/')
OPERATOR = re.compile(r"torch\.ops|\baten(\.|::)|(cudnn|miopen|mkldnn)_(batch_norm|rnn|conv)")
COMPARISON = re.compile(r"\b(strn?(case)?cmp|strstr|memcmp|\w*(equals?|starts_with|ends_with))\(")
DEVICE_NAME = re.compile(r'"(cpu|cuda|hip|opencl|x86-64[-\w]*|aarch64|sm_\d*|gfx\w*)"')
DEVICE_FIELD = re.compile(r"device(->|\.)(kind|target)\b")
IS_GPU = re.compile(r"(->|\.)gpu\b")


def without_comments(source: str) -> str:
    return STRING_OR_COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), source)


def listed_folder(path: str) -> str:
    """The innermost listed folder that holds the path, or else its first part."""
    holders = [folder for folder in FOLDERS if f"{path}/".startswith(f"{folder}/")]
    return max(holders, key=len, default=path.split("/")[0])


def faults_in(folder: str, line: str) -> Iterator[str]:
    match = INCLUDE.search(line)
    included = match and listed_folder(match[1])
    if included in FOLDERS or included == "..":
        if folder == "cli" and included != folder:
            yield f"cli/ may not include {included}/: the command uses taper.h alone"
        elif included not in FOLDERS[: FOLDERS.index(folder) + 1]:
            yield f"{folder}/ may not include {included}/"
    if folder != "pt2" and OPERATOR.search(line):
        yield "an ATen or vendor operator is named outside src/pt2/"
    if folder.startswith("lower") and IS_GPU.search(line):
        yield "lowering asks whether the device is a GPU, and not for a property"
    # An archive's device labels and Linux's "cpu" controller say nothing of where the model runs.
    has_own_names = folder in ("pt2", "runtime")
    named = DEVICE_FIELD.search(line) or (not has_own_names and DEVICE_NAME.search(line))
    if folder != "device" and named and COMPARISON.search(line):
        yield "a device's name is tested outside src/device/"


def faults(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*")):
        if path.suffix not in (".c", ".h", ".def"):
            continue
        folder = listed_folder(path.relative_to(root).as_posix())
        if folder not in FOLDERS:
            yield f"{path}: its folder has no place in the order of folders"
            continue
        for number, line in enumerate(without_comments(path.read_text()).splitlines(), 1):
            yield from (f"{path}:{number}: {fault}" for fault in faults_in(folder, line))


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parents[1] / "src")) or 0)
