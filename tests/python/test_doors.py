"""One job through the command, C and Python: the same bytes, and one kind of checkpoint."""

import contextlib
import itertools
from pathlib import Path

import pytest
import torch
from torch import nn

import helpers
import taper
from installing import Installation, run
from objectives import linear, save, save_data

pytestmark = pytest.mark.filterwarnings("ignore::taper.Note")


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.sharpness = nn.Parameter(torch.ones(()))

    def forward(self, scores, y):
        return nn.functional.cross_entropy(scores * self.sharpness, y)


class Doors:
    """Each takes a workflow, its output, the step to stop after, and options."""

    def __init__(self, folder):
        torch.manual_seed(0)
        self.x, self.y = torch.randn(24, 6), torch.randint(3, (24,))
        self.model = save(linear(), [self.x[:8]], folder / "model.pt2")
        self.files = {
            "loss": save(Tempered(), [self.x[:8, :3], self.y[:8]], folder / "loss.pt2"),
            "teacher": save(linear(), [self.x[:8]], folder / "teacher.pt2"),
        }
        self.data = save_data(folder / "data.npz", {"x": self.x, "y": self.y})
        self.samples = folder / "samples"
        self.samples.write_bytes(self.x.numpy().tobytes() + self.y.numpy().tobytes())
        run("cmake", "--install", helpers.TAPER.parent, "--prefix", folder)
        self.program = Installation(folder).link(Path(__file__).with_name("door.c"), folder / "c")

    def command(self, workflow, output, stop=0, **options):
        """Its steps are too quick for a signal, so a shorter run stands for one that stopped."""
        options |= {"steps": stop, "checkpoint": f"{output}.checkpoint"} if stop else {}
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in options.items()
        ]
        helpers.taper(workflow, self.model, "--data", self.data, "-o", output, *flags)

    def c(self, workflow, output, stop=0, **options):
        pairs = [f"{name}={'true' if x is True else x}" for name, x in options.items()]
        with self.samples.open("rb") as samples:
            words = workflow, self.model, stop, f"output={output}", *pairs
            run(self.program, *words, stdin=samples, status=int(stop > 0))

    def python(self, workflow, output, stop=0, **options):
        def on_step(step, _):
            if step == stop:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt) if stop else contextlib.nullcontext():
            data = self.x, self.y
            getattr(taper, workflow)(self.model, data, output, on_step=on_step, **options)


NAMES = ("command", "c", "python")


@pytest.fixture(scope="module")
def doors(tmp_path_factory):
    return Doors(tmp_path_factory.mktemp("doors"))


@pytest.mark.parametrize(
    ("workflow", "options"),
    [
        ("train", {"epochs": 2, "seed": 5}),
        ("train", {"steps": 7, "optimizer": "sgd", "schedule": "cosine", "warmup": 2}),
        ("train", {"steps": 4, "loss": None, "teacher": None, "decay": "weights"}),
        ("quantize", {"weight_bits": 4}),
        ("quantize", {"epochs": 3}),
    ],
)
def test_every_door_writes_the_same_bytes(doors, tmp_path, workflow, options):
    options = {name: value or doors.files[name] for name, value in options.items()}
    for name in NAMES:
        getattr(doors, name)(workflow, tmp_path / f"{name}.pt2", batch=8, **options)
    written = {(tmp_path / f"{name}.pt2").read_bytes() for name in NAMES}
    assert len(written) == 1 and written != {doors.model.read_bytes()}


def test_every_door_resumes_every_others_checkpoint(doors, tmp_path):
    options = {"steps": 7, "batch": 8, "loss": doors.files["loss"]}
    doors.command("train", tmp_path / "unbroken.pt2", **options)
    for first, second in itertools.permutations(NAMES, 2):
        output = tmp_path / f"{first}-{second}.pt2"
        getattr(doors, first)("train", output, stop=4, **options)
        getattr(doors, second)("train", output, resume=True, **options)
        assert output.read_bytes() == (tmp_path / "unbroken.pt2").read_bytes(), output.name
