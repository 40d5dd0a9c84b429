"""The check of src/'s layout finds each kind of fault, and only those."""

import runpy

import pytest

from helpers import ROOT

faults = runpy.run_path(str(ROOT / "scripts" / "check_layout.py"))["faults"]


@pytest.mark.parametrize(
    ("path", "source", "fault"),
    [
        ("graph/a.c", '#include "base/arena.h"', None),
        ("graph/a.c", '#include "lower/lower.h"', "may not include lower/"),
        ("graph/a.c", '#include "../lower/lower.h"', "may not include ../"),
        ("quant/ptq/a.c", '#include "quant/plan.h"', None),
        ("quant/a.c", '#include "quant/ptq/judge.h"', "may not include quant/ptq/"),
        ("graph/inner/a.c", '#include "pt2/inner/a.h"', "graph/ may not include pt2/"),
        ("misc/a.c", "", "no place"),
        ("pt2/a.c", 'find("aten.add.Tensor");', None),
        ("lower/a.c", "/* like\n aten.add */ flatten.x = 1;", None),
        ("lower/a.c", '/* one\n two */\nfind("cudnn_batch_norm");', ":3: an ATen or vendor"),
        ("lower/fuse/a.c", "if (target.device->gpu)", "not for a property"),
        ("device/a.c", 'if (strcmp(name, "hip"))', None),
        ("codegen/a.c", 'if (strcmp(name, "hip"))', "device's name"),
        ("codegen/a.c", "if (!strcmp(device->kind, other))", "device's name"),
        ("cli/a.c", '#include "taper.h"\n#include "cli/bar.h"\n#include <sys/stat.h>', None),
        ("cli/a.c", '#include "workflow/job.h"', "uses taper.h alone"),
        ("cli/a.c", "#include <base/text.h>", "uses taper.h alone"),
        ("cli/a.c", 'printf("%s", device->kind);', None),
    ],
)
def test_layout(tmp_path, path, source, fault):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(source)
    found = list(faults(tmp_path))
    assert [fault in line for line in found] == ([True] if fault else [])
