"""Attention's gradients on GPUs, which recompute the scores, against eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from gpus import environment_for
from helpers import export, relative_error
from training import save_arrays, train

RECOMPUTED = ["causal", "padded", "added"]
STORED = {"dropout": "it has dropout", "learned": "its mask needs a gradient"}


class Attention(nn.Module):
    """Four heads in two groups. A padded sample has no key at all."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.project = nn.Linear(8, 8 * 16)
        self.bias = nn.Parameter(torch.randn(40, 40), requires_grad=kind == "learned")

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        masks = {"padded": x[:, None, None, :, 0] > 0, "added": self.bias, "learned": self.bias}
        y = F.scaled_dot_product_attention(
            *(q, k, v, masks.get(self.kind)),
            dropout_p=1e-9 if self.kind == "dropout" else 0.0,
            is_causal=self.kind == "causal",
            enable_gqa=True,
        )
        return y.transpose(1, 2).flatten(2)


def case(kind, device, autocast=None, *, quick=False):
    marks = () if quick else pytest.mark.full(seconds=15)
    return pytest.param(kind, device, autocast, marks=marks)


@pytest.mark.parametrize(
    ("kind", "device", "autocast"),
    [
        case("causal", "cuda", "bf16", quick=True),
        case("padded", "hip", "bf16"),
        case("added", "cuda", "fp16"),
        case("padded", "cuda", "tf32"),
        case("causal", "opencl"),
        *(case(kind, "cuda") for kind in [*RECOMPUTED, *STORED]),
    ],
)
def test_a_step_takes_eager_gradients(kind, device, autocast, tmp_path, monkeypatch):
    for name, value in environment_for(device).items():
        monkeypatch.setenv(name, value)
    torch.manual_seed(0)
    model, x, y = Attention(kind), torch.randn(2, 40, 8), torch.randn(2, 40, 64)
    x[1, :, 0] = -1
    path = export(copy.deepcopy(model).train(), x, tmp_path / "model.pt2")
    data = save_arrays(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    flags = ["--steps", 1, "--batch", 2, "--optimizer", "sgd", "--lr", 100, "--loss", "mse"]
    flags += ["--device", device, *(["--autocast", autocast] if autocast else [])]
    said = train(path, data, tmp_path / "after.safetensors", *flags).stderr
    assert ("stores its scores" in said) == (kind in STORED) and STORED.get(kind, "") in said

    F.mse_loss(model(x), y).backward()
    after = load_file(tmp_path / "after.safetensors")
    rounding = {None: 2**-20, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8}[autocast]
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient = (parameter.detach() - after[name]) / 100
            assert relative_error(gradient, parameter.grad) < 4 * rounding, name
