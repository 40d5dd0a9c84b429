"""Rewrites the tables at the end of docs/operators.md from the rows in src/pt2/ops."""

import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FAMILIES = ROOT / "src" / "pt2" / "ops"
PAGE = ROOT / "docs" / "operators.md"
MARK = "<!-- scripts/operator_table.py writes what follows. -->\n"
ROW = re.compile(r'\{\s*((?:"[^"]*"\s*)+),\s*(\w+)')


def rows_of(family: str) -> list[tuple[list[str], str]]:
    """Each row's names and handler."""
    table = (FAMILIES / f"{family}.c").read_text().split(f"{family}_operators[] =")[1]
    return [
        ("".join(re.findall(r'"([^"]*)"', strings)).split(), handler)
        for strings, handler in ROW.findall(table)
    ]


def supported() -> dict[str, list[str]]:
    """The names by family."""
    families = re.findall(r"^ +X\((\w+)\)", (FAMILIES / "families.h").read_text(), re.M)
    return {
        family: [name for names, _ in rows_of(family) for name in names]
        for family in families
        if family != "refusal"
    }


def refused() -> dict[str, list[str]]:
    """The names by reason."""
    reasons: dict[str, list[str]] = defaultdict(list)
    for names, handler in rows_of("refusal"):
        reasons[handler.replace("_", " ")] += names
    return reasons


def table(title: str, heading: str, groups: dict[str, list[str]]) -> str:
    lines = [f"\n## {title}\n", f"| {heading} | Operators |", "|---|---|"]
    for group, names in groups.items():
        listed = ", ".join(f"`{name}`" for name in sorted(names, key=lambda n: (n.strip("_"), n)))
        lines.append(f"| {group} | {listed} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    prose = PAGE.read_text().split(MARK)[0]
    tables = table("Supported", "Family", supported()) + table("Refused", "Reason", refused())
    return prose + MARK + tables


if __name__ == "__main__":
    PAGE.write_text(page())
