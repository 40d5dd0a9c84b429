"""The options, a kernel cache of the tests' own, and a fixed seed for every test."""

import os
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("helpers")

os.environ["TAPER_CACHE"] = str(Path(__file__).resolve().parents[2] / "build" / "test-cache")


def pytest_configure():
    if "TAPER_TEST_TARGET" in os.environ:
        from gpus import environment_for  # only now, so that its helpers' asserts are rewritten

        os.environ.update(environment_for(os.environ["TAPER_TEST_TARGET"]))


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked full")
    parser.addoption("--picture-size", type=int, default=96, help="for the torchvision family")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    for item in items:
        if item.get_closest_marker("full"):
            item.add_marker(pytest.mark.skip(reason="needs --full"))


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)
