"""Turns keywords into the library's options, by the library's own table of them."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from taper import _native

LIST_KINDS = ("texts", "files", "groups")


@functools.cache
def kinds_of(reader: str) -> dict[str, str]:
    return {name: kind for name, _, kind, *_ in _native.options_of(reader)}


def refuse_foreign(name: str) -> None:
    """The library ignores an option that is not for the work at hand, which would hide a slip."""
    readers = {"load": "program"} | {name: name for name in _native.workflow_names()}
    if homes := [f"taper.{home}" for home, reader in readers.items() if name in kinds_of(reader)]:
        raise TypeError(f"{name} goes with {', '.join(homes)}")


def option_text(value: Any, nested: bool = False) -> str:
    """["a", "b"] reads a,b and [(1, 3), (2,)] reads [1,3],[2]."""
    if hasattr(value, "tolist") and not isinstance(value, np.floating):
        value = value.tolist()
    if isinstance(value, list | tuple):
        items = ",".join(option_text(item, nested=True) for item in value)
        return f"[{items}]" if nested else items
    if isinstance(value, bool):
        return "true" if value else "false"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def group_text(pattern: str, settings: Mapping[str, float]) -> str:
    return ":".join([pattern, *(f"{name}={option_text(x)}" for name, x in settings.items())])


def make_options(reader: str, keywords: Mapping[str, Any]) -> _native.OptionsHandle:
    """None and an empty list leave the default."""
    options, kinds = _native.options_create(), kinds_of(reader)
    for name, value in keywords.items():
        kind = kinds.get(name)
        if kind == "groups" and isinstance(value, Mapping):
            value = [group_text(*group) for group in value.items()]
        if kind == "integer" and isinstance(value, float) and value.is_integer():
            value = int(value)
        is_list = isinstance(value, list | tuple)
        if value is None or (is_list and not value):
            continue
        if kind is None:
            refuse_foreign(name)
        adds = is_list and kind in LIST_KINDS
        for item in value if adds else [value]:
            _native.options_set(options, name, os.fsencode(option_text(item)), adds)
    return options
