"""The options, a kernel cache of the tests' own, and a fixed seed for every test."""

import os
from pathlib import Path

import pytest
import torch

from rotation import share_of

pytest.register_assert_rewrite("helpers")

os.environ["TAPER_CACHE"] = str(Path(__file__).resolve().parents[2] / "build" / "test-cache")


def pytest_configure():
    if "TAPER_TEST_TARGET" in os.environ:
        from gpus import environment_for  # only now, so that its helpers' asserts are rewritten

        os.environ.update(environment_for(os.environ["TAPER_TEST_TARGET"]))


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked full")
    parser.addoption("--share", metavar="SEED", help="also run this seed's share of those")
    parser.addoption("--picture-size", type=int, default=96, help="for the torchvision family")


@pytest.hookimpl(tryfirst=True)  # before -k and -m take tests away
def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    marks = {item.nodeid: item.get_closest_marker("full") for item in items}
    costs = {name: mark.kwargs.get("seconds") for name, mark in marks.items() if mark}
    seed = config.getoption("--share")
    share = [] if seed is None else share_of(costs, seed)
    for item in items:
        if item.nodeid in share:
            item.add_marker("share")
        elif item.nodeid in costs:
            item.add_marker(pytest.mark.skip(reason="needs --full"))


def pytest_terminal_summary(terminalreporter, config):
    seed = config.getoption("--share")
    if seed is not None and not config.getoption("--full"):
        again = f"make test-python SHARE={seed} PYTEST_FLAGS='-m share -v'"
        terminalreporter.line(f"To repeat this run's share of the full tests: {again}")


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)
