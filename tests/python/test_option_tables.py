"""What is generated from the table of options is up to date."""

import runpy

from helpers import ROOT

script = runpy.run_path(str(ROOT / "scripts" / "option_tables.py"))


def test_the_page_and_the_stubs_are_those_of_the_table():
    assert script["PAGE"].read_text() == script["page"](), "run scripts/option_tables.py"
    assert script["STUBS"].read_text() == script["stubs"](), "run scripts/option_tables.py"
