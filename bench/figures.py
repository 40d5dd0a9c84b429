"""Runs the benchmarks behind docs/benchmarks.md, and writes that page's tables from their JSON.

Each table comes from the latest JSON of its benchmark, whether or not this run made it. A table
that has no JSON stays as it is.
"""

import argparse
import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from common import CACHE, ROOT, TAPER, Table, processor, report_text, run, writing

PAGE = ROOT / "docs" / "benchmarks.md"


class Section(NamedTuple):
    script: str  # in this folder. Its JSON has the same name
    reporter: str  # the module whose `report` makes tables of that JSON
    flags: str = ""
    slow_peers_off: str = ""  # flags that leave out the peers which compile for minutes


SECTIONS = {
    "inference": Section(
        "compare", "compare", "--rounds 3 --seconds 0.5", "--peers eager onnxruntime openvino"
    ),
    "training": Section("training", "training", "--rounds 2", "--peers eager torchao"),
    "startup": Section("startup", "startup", "--rounds 3"),
    "standalone": Section("standalone", "standalone", "--rounds 3 --seconds 1"),
    "language": Section(
        "language",
        "language",
        "--rounds 3 --model HuggingFaceTB/SmolLM2-135M-Instruct EleutherAI/pythia-410m",
    ),
    "speech": Section("speech", "speech"),
    "whole": Section("whole", "whole", "--rounds 3"),
    "ptq": Section("accuracy", "accuracy_report"),
    "qat": Section("accuracy_fashion", "accuracy_fashion"),
}


def results_of(section: Section) -> Path:
    return CACHE / f"{section.script}.json"


def measure(name: str, options: argparse.Namespace) -> bool:
    """Whether the benchmark succeeded. One that misses a target fails, but leaves its JSON."""
    section = SECTIONS[name]
    words = f"{section.flags} {'' if options.inductor else section.slow_peers_off}".split()
    words += [str(options.pictures)] if name == "ptq" else []
    command = [sys.executable, str(Path(__file__).with_name(f"{section.script}.py")), *words]
    print(f"{name}: {shlex.join(command[1:])}", flush=True)
    start = time.monotonic()
    status = subprocess.run(command).returncode
    print(f"{name}: {time.monotonic() - start:.0f} s, exit status {status}", flush=True)
    return status == 0


def save_machine() -> None:
    devices = json.loads(run(TAPER, "devices", "--json"))
    target = next(d for d in devices["devices"] if d["device"] == "cpu" and d["default"])
    record = {
        "processor": processor(),
        "target": target["target"],
        "about": target["about"],
        "taper": run(TAPER, "--version").strip(),
        "compiler": run(*devices["compiler"].split(), "--version").splitlines()[0],
    }
    with writing(CACHE / "machine.json") as partial:
        partial.write_text(json.dumps(record, indent=1) + "\n")


def machine_text(record: dict[str, Any]) -> str:
    return (
        "These figures are of {taper} on an {processor}, with the target `{target}`"
        " ({about}) and the compiler `{compiler}`."
    ).format(**record)


def section_text(name: str, record: dict[str, Any]) -> str:
    parts: list[Table | str] = importlib.import_module(SECTIONS[name].reporter).report(record)
    if name == "inference":
        shutil.copyfile(CACHE / "compare.png", PAGE.with_name("compare.png"))
        parts.insert(0, "![Each runtime's speed over the fastest peer's](compare.png)")
    versions = ", ".join(map(" ".join, record.get("versions", {}).items()))
    setting = "This was measured in {rounds} rounds on {threads} thread{plural} of an {processor}"
    parts.append(
        setting.format(**record, plural="s" * (record["threads"] > 1))
        + (f", with {versions}." if versions else ".")
    )
    return report_text(parts)


def with_block(page: str, name: str, text: str) -> str:
    """The page with `text` between the markers of that name."""
    begin, end = f"<!-- figures: {name} -->", "<!-- end -->"
    block = f"{begin}\n\n{text}\n\n{end}"
    page, count = re.subn(f"{begin}.*?{end}", lambda _: block, page, flags=re.S)
    if count != 1:
        sys.exit(f"{PAGE} must have one {begin}, and has {count}")
    return page


def write_tables() -> None:
    page = PAGE.read_text()
    if (machine := CACHE / "machine.json").exists():
        page = with_block(page, "machine", machine_text(json.loads(machine.read_text())))
    for name, section in SECTIONS.items():
        path = results_of(section)
        if path.exists():
            page = with_block(page, name, section_text(name, json.loads(path.read_text())))
        else:
            print(f"{name}: there is no {path}, so its table stays as it was")
    PAGE.write_text(page)
    print(f"Wrote {PAGE}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--only", nargs="+", choices=SECTIONS, help="measure these sections alone")
    chosen.add_argument("--tables-only", action="store_true", help="measure nothing")
    parser.add_argument("--pictures", type=Path, help="ImageNet's, without which ptq is left out")
    parser.add_argument("--inductor", action="store_true", help="also time PyTorch's compiler")
    options = parser.parse_args()
    if "ptq" in (options.only or []) and not options.pictures:
        parser.error("ptq needs --pictures")

    failed = []
    if not options.tables_only:
        save_machine()
        names = options.only or [name for name in SECTIONS if name != "ptq" or options.pictures]
        failed = [name for name in names if not measure(name, options)]
    write_tables()
    sys.exit(f"These failed or missed a target: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
