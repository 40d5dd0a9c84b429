"""Writes docs/options.md and the stubs of Python's keywords from the library's table of options.

make python-build; PYTHONPATH=build/python scripts/python.sh test scripts/option_tables.py
"""

from pathlib import Path

from taper import _native

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "options.md"
STUBS = ROOT / "python" / "taper" / "_keywords.pyi"
HANDLES = ("program", "trainer", "quantizer")

INTRODUCTION = """# Options

<!-- scripts/option_tables.py writes this page from src/workflow/options.def. -->

Each option has one name, for `taper_options_set` and as a Python keyword, and most have a flag.
A switch is `true` or `false`, and a list has commas between its items. A default stands in
brackets. The workflows come first, and then
[the C API's handles](c-api.md); `taper.load` takes those of `program`.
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


def table_row(row: Row) -> str:
    name, flag, _, default, placeholder, about = row
    spelt = f"`{f'{flag} {placeholder}'.strip()}`" if flag else ""
    cells = (f"`{name}`", spelt, f"{about} ({default})" if default and placeholder else about)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page() -> str:
    tables = {reader: _native.options_of(reader) for reader in _native.workflow_names()}
    tables |= {reader: _native.options_of(reader) for reader in HANDLES}
    common = [
        row
        for row in tables["train"]
        if all(row in rows for reader, rows in tables.items() if reader != "devices")
    ]
    sections = {"Wherever a model is compiled": common} | {
        reader: [row for row in rows if reader == "devices" or row not in common]
        for reader, rows in tables.items()
    }
    lines = [INTRODUCTION]
    for title, rows in sections.items():
        lines += [f"## {title}\n", "| Name | Flag | Meaning |", "|---|---|---|"]
        lines += [*map(table_row, rows), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
    STUBS.write_text(stubs())
