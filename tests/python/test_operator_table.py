"""The operator tables against PyTorch's registry and against their page."""

import runpy

import torch

from helpers import ROOT

script = runpy.run_path(str(ROOT / "scripts" / "operator_table.py"))
SUPPORTED = {name for names in script["supported"]().values() for name in names}
REFUSED = {name for names in script["refused"]().values() for name in names}


def test_the_page_is_current():
    assert script["PAGE"].read_text() == script["page"](), "run scripts/operator_table.py"


def test_each_name_is_an_operator():
    plain = {name for name in SUPPORTED | REFUSED if "." not in name}
    assert len(plain) > 500
    aten = torch.ops.aten
    assert not {name for name in plain if not (hasattr(aten, name) or hasattr(aten, name + "_"))}


def test_the_core_set_is_supported():
    lacking = set()
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        base, _, overload = name.partition(".")
        overload = overload or "default"
        if namespace == "aten" and not {base, f"{base}.{overload}"} & SUPPORTED:
            tags = getattr(getattr(torch.ops.aten, base), overload).tags
            lacking |= {base} if torch.Tag.core in tags else set()
    assert not lacking
