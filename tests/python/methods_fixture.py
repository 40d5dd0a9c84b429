"""The two models in tests/fixtures/methods.pt2. Run this file to write that archive."""

import io

import torch
from torch import nn
from torch.export.pt2_archive._package import package_pt2

from layouts import example, store_fixture, wave


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(wave(5, 3))
        self.total = nn.Buffer(wave(3))

    def forward(self, x):
        return x @ self.weight + self.total


class Writer(Reader):
    def forward(self, x):
        self.total += (x @ self.weight).sum((0, 1, 2))


if __name__ == "__main__":
    saved = io.BytesIO()
    modules = {"write": Writer(), "read": Reader()}
    programs = {name: torch.export.export(each, (example(3),)) for name, each in modules.items()}
    package_pt2(saved, exported_programs=programs)
    store_fixture("methods.pt2", saved)
