"""Writes docs/options.md and the stubs of Python's keywords from the library's table of options.

make python-build; PYTHONPATH=build/python scripts/python.sh test scripts/option_tables.py
"""

import re
from pathlib import Path

from taper import _native

ROOT = Path(__file__).resolve().parents[1]
TABLE = ROOT / "src" / "workflow" / "options.def"
PAGE = ROOT / "docs" / "options.md"
STUBS = ROOT / "python" / "taper" / "_keywords.pyi"
HANDLES = ("program", "trainer", "quantizer")

INTRODUCTION = """# Options

<!-- scripts/option_tables.py writes this page from src/workflow/options.def. -->

An option's name is its keyword in Python and its key for `taper_options_set` in C, where a switch
is `true` or `false` and a list has commas between its items. Defaults are in parentheses. The last
column names the commands and [C handles](c-api.md#handles) that read the option, where "all" leaves
out `devices`. `taper.load` takes the options of `program`, and `evaluate` is `taper eval`.

`taper COMMAND --help` lists one command's flags. Every command also takes `--json`, `--quiet`
(`-q`), `--help` (`-h`) and `--version`, and `-o` is short for `--output`.
"""

PREAMBLE = """# scripts/option_tables.py writes this file from src/workflow/options.def.
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from torch.export import ExportedProgram

from taper._sources import Path
"""

TYPES = {
    "switch": "bool",
    "loss": "Path | ExportedProgram | Callable[..., Any]",
    "text": "str",
    "file": "Path",
    "integer": "int",
    "real": "float",
    "reals": "float | Sequence[float] | Any",
    "shapes": "Sequence[Sequence[int]]",
    "data": "Any",
    "arrays": "Any",
    "texts": "Sequence[str]",
    "files": "Path | Sequence[Path]",
    "groups": "Mapping[str, Mapping[str, float]] | Sequence[str]",
}
POSITIONAL = {
    "train": ("data", "output"),
    "quantize": ("data", "output"),
    "evaluate": ("data",),
    "compile": ("output",),
}

Row = tuple[str, str | None, str, str | None, str, str]


def python_type(row: Row) -> str:
    name, _, kind, _, placeholder, _ = row
    if name == "teacher":
        return TYPES["loss"]
    if kind != "choice":
        return TYPES[kind]
    words = (word if word.isdigit() else f'"{word}"' for word in placeholder.split("|"))
    return f"Literal[{', '.join(words)}]"


def shared_groups(keywords: dict[str, dict[str, str]]) -> dict[tuple[str, ...], dict[str, str]]:
    """Keywords by the readers that have them, so that each is written once."""
    groups: dict[tuple[str, ...], dict[str, str]] = {}
    for own in keywords.values():
        for name, annotation in own.items():
            readers = tuple(reader for reader in keywords if name in keywords[reader])
            groups.setdefault(readers, {})[name] = annotation
    return groups


def stubs() -> str:
    keywords: dict[str, dict[str, str]] = {}
    for reader in (*_native.workflow_names(), "program"):
        own = {row[0]: python_type(row) for row in _native.options_of(reader)}
        own |= {"program": {"model_name": "str"}, "devices": {}}.get(reader, {"example": "Any"})
        keywords[reader] = {k: v for k, v in own.items() if k not in POSITIONAL.get(reader, ())}
    groups = shared_groups(keywords)
    lines = [PREAMBLE]
    for number, group in enumerate(groups.values()):
        lines.append(f"class _Shared{number}(TypedDict, total=False):")
        lines += [f"    {name}: {annotation} | None" for name, annotation in group.items()]
        lines.append("")
    for reader in keywords:
        bases = [f"_Shared{number}" for number, readers in enumerate(groups) if reader in readers]
        lines.append(f"class {reader.title()}({', '.join(bases)}): ...")
    return "\n".join(lines) + "\n"


def topics() -> dict[str, list[str]]:
    """The options' names under each heading of options.def."""
    parts = re.split(r"/\* ---- (.*) ---- \*/", TABLE.read_text())[1:]
    return {
        title: re.findall(r"^OPTION\((\w+),", rows, re.M)
        for title, rows in zip(parts[::2], parts[1::2], strict=True)
    }


def readers_text(readers: list[str], everyone: list[str]) -> str:
    others = [reader for reader in everyone if reader not in readers and reader != "devices"]
    if len(others) + 2 >= len(readers):
        return ", ".join(readers)
    text = f"all but {', '.join(others)}" if others else "all"
    return f"{text}, and devices" if "devices" in readers else text


def table_row(row: Row, readers: str) -> str:
    name, flag, _, default, placeholder, about = row
    spelt = f"`{f'{flag} {placeholder}'.strip()}`" if flag else ""
    meaning = f"{about} ({default})" if default and placeholder else about
    cells = (f"`{name}`", spelt, meaning, readers)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page() -> str:
    everyone = [*_native.workflow_names(), *HANDLES]
    readers: dict[Row, list[str]] = {}
    for reader in everyone:
        for row in _native.options_of(reader):
            readers.setdefault(row, []).append(reader)
    lines = [INTRODUCTION]
    for title, names in topics().items():
        lines += [f"## {title}\n", "| Name | Flag | Meaning | Read by |", "|---|---|---|---|"]
        rows = [row for name in names for row in readers if row[0] == name]
        lines += [*(table_row(row, readers_text(readers[row], everyone)) for row in rows), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
    STUBS.write_text(stubs())
