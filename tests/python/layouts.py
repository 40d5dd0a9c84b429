"""The model in tests/fixtures/torch-*.pt2. Run this file with a torch version to write its archive.

The weights come from a formula, so any version of eager PyTorch can say what the archives compute.
"""

import io
import json
import zipfile
from pathlib import Path

import torch
from torch import nn

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def wave(*shape, phase=0):
    return (torch.arange(torch.Size(shape).numel()) * 0.7 + phase).sin().reshape(shape)


class Model(nn.Module):
    """Has each kind of weight that an archive stores in a way of its own."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(4)
        self.lstm = nn.LSTM(4, 2, batch_first=True, bidirectional=True)
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.narrow = nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))
        with torch.no_grad():
            for phase, tensor in enumerate(self.state_dict().values()):
                tensor.copy_(wave(*tensor.shape, phase=phase))
            self.norm.running_var.abs_().add_(0.5)
        self.first.bias.has_an_attribute = True
        self.marked = nn.Buffer(wave(4))
        self.register_buffer("strided", wave(11)[3::2])
        self.register_buffer("keep", torch.tensor([True, False, True, True]), persistent=False)
        self.order = torch.tensor([2, 0, 3, 1])

    def forward(self, x):
        x = self.norm(self.conv(x)).relu_().flatten(2).transpose(1, 2)
        x = self.tied(self.first(x) * self.narrow + self.strided - self.marked)
        steps, (h, _) = self.lstm(x[:, :, self.order])
        return {"scores": steps.masked_fill(~self.keep, -torch.inf).softmax(-1), "state": h}


def example(batch):
    return wave(batch, 2, 4, 5)


def without_paths(node):
    node.pop("stack_trace", None)
    node.pop("from_node", None)
    return node


def write_fixture(name, module, inputs):
    saved = io.BytesIO()
    torch.export.save(torch.export.export(module, inputs, strict=False), saved)
    store_fixture(name, saved)


def store_fixture(name, saved):
    path = FIXTURES / name
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data, compression = old.read(name), zipfile.ZIP_STORED
            if name.endswith(".json"):
                data = json.dumps(json.loads(data, object_hook=without_paths))
                compression = zipfile.ZIP_DEFLATED
            new.writestr(zipfile.ZipInfo(name), data, compression)


if __name__ == "__main__":
    write_fixture(f"torch-{torch.__version__.rsplit('.', 1)[0]}.pt2", Model().eval(), (example(3),))
