"""The same samples through the backward pass: one step of SGD shows each input's gradient."""

import copy
import functools
import pickle
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file

from conformance.samples import Expected, Sample, Suite, is_plain, operators, read_expected, silence
from helpers import taper

# So large that a parameter's own value is lost in the rounding of its step.
RATE = 2.0**30
# Eager's gradient of its first operand is not the derivative, and op_db expects gradcheck to fail.
WRONG_IN_EAGER = {"as_strided_scatter"}
# Which of several equal elements these name, and so give the gradient, PyTorch leaves open.
OPEN_AT_TIES = {"topk", "kthvalue", "mode", "msort", "sort"}


def coarsened(x):
    """One of a few whole numbers, so that elements tie and sit on kinks."""
    x = x.detach()
    return x.clone().copy_((x / 4 if x.numel() and x.abs().max() > 2 else x).round())


class DifferentiableSample(Sample):
    def __init__(self, op, sample, ties):
        super().__init__(op, sample)
        self.wanted = [x.requires_grad for x in self.leaves if isinstance(x, torch.Tensor)]
        if ties and all(map(is_plain, self.tensors)):
            pairs = zip(self.tensors, self.wanted, strict=True)
            self.tensors = [coarsened(x) if wanted else x for x, wanted in pairs]

    def results(self, tensors):
        return [y for y in self(tensors) if y.is_floating_point()]

    def differentiate(self, tensors=None):
        """The weight that each element of the results has in the loss, and the gradients."""
        pairs = zip(copy.deepcopy(tensors or self.tensors), self.wanted, strict=True)
        tensors = [x.requires_grad_(wanted) for x, wanted in pairs]
        flat = torch.cat([y.reshape(-1) for y in self.results(tensors)])
        weights = 0.5 + torch.rand(len(flat), generator=torch.Generator().manual_seed(0))
        weights = weights * flat.isfinite()
        leaves = [x for x in tensors if x.requires_grad]
        return weights, torch.autograd.grad(
            flat, leaves, weights.to(flat.dtype), materialize_grads=True
        )

    def differentiate_in_float64(self):
        with silence():
            wide = [x.double() if x.is_floating_point() else x for x in self.tensors]
            return [g.double() for g in self.differentiate(wide)[1]]


class Trainee(torch.nn.Module):
    """The samples' tensors are its parameters. It gives zeros, with their results' slopes."""

    def __init__(self, samples, counts):
        super().__init__()
        self.samples = samples
        self.counts = torch.nn.Buffer(counts)
        for number, sample in enumerate(samples):
            for place, x in enumerate(copy.deepcopy(sample.tensors)):
                kind = torch.nn.Parameter if sample.wanted[place] else torch.nn.Buffer
                if sample.wanted[place] and not x.isfinite().all():  # as no parameter may be
                    setattr(
                        self, f"rest{number}_{place}", torch.nn.Buffer(x.where(~x.isfinite(), 0))
                    )
                    x = x.where(x.isfinite(), 0)
                setattr(self, f"x{number}_{place}", kind(x))

    def tensor(self, number, place):
        x, rest = getattr(self, f"x{number}_{place}"), getattr(self, f"rest{number}_{place}", None)
        return x if rest is None else x + rest

    def forward(self, x):
        results = []
        for number, sample in enumerate(self.samples):
            tensors = [self.tensor(number, place) for place in range(len(sample.tensors))]
            results += [y.reshape(-1) for y in sample.results(tensors)]
        flat = torch.cat(results).where(self.counts, 0)
        # A layer in training mode keeps taper from switching the samples' own layers to it.
        return torch.nn.functional.dropout(x + (flat - flat.detach()), 1e-30, training=True)


@dataclass
class BackwardSuite(Suite):
    ties: bool = False

    @property
    def folder(self):
        forward = super().folder
        return (
            forward.parent.with_name(f"{forward.parent.name}-backward{'-ties' * self.ties}")
            / self.name
        )

    @functools.cached_property
    def samples(self):
        op = operators()[self.name]
        if not (self.takes_dtype and op.supports_autograd) or self.name in WRONG_IN_EAGER:
            return []
        torch.manual_seed(0)
        with silence():
            inputs = op.reference_inputs if self.extreme else op.sample_inputs
            samples = inputs("cpu", getattr(torch, self.dtype), requires_grad=True)
            return [DifferentiableSample(op, sample, self.ties) for sample in samples]

    def kind_of(self, sample):
        """Samples that draw, or that have no gradient in eager, are left out."""
        is_open = self.name in OPEN_AT_TIES and not sample.arguments()[2].get("stable")
        if (self.ties and is_open) or super().kind_of(sample) != "fixed":
            return None
        try:
            weights, gradients = sample.differentiate()
        except Exception:
            return None
        return "fixed" if weights.any() and all(map(is_plain, gradients)) else None

    def write(self, samples, folder):
        weights, gradients = zip(*(sample.differentiate() for sample in samples), strict=True)
        weights, x = torch.cat(weights), torch.zeros(1, 1)
        try:
            trainee = Trainee(samples, weights > 0)
            torch.export.save(torch.export.export(trainee, (x,)), folder / "model.pt2")
        except Exception as error:
            (folder / "failure.txt").write_text(f"{type(error).__name__}: {error}"[:2000])
            return
        # These labels make the mean squared error's gradient equal the weights.
        np.savez(folder / "data.npz", x=x.numpy(), y=(weights[None] * -len(weights) / 2).numpy())
        torch.save({k: p.detach() for k, p in trainee.named_parameters()}, folder / "start.pt")
        expected = [
            Expected(sample.describe(), [(g.double().numpy(), self.dtype) for g in own])
            for sample, own in zip(samples, gradients, strict=True)
        ]
        (folder / "expected.pickle").write_bytes(pickle.dumps(expected))

    def run(self, folder, scratch, flags):
        path = scratch / "out.safetensors"
        step = ["--steps=1", "--batch=1", "--optimizer=sgd", "--loss=mse", f"--lr={RATE}"]
        files = [folder / "model.pt2", "--data", folder / "data.npz", "-o", path]
        before = torch.load(folder / "start.pt")
        process = taper("train", *files, *step, *flags, status=None)
        if "has no slope" in process.stderr:  # so it must go on without those that have none
            gradients = [g for expected in read_expected(folder) for g, _ in expected.results]
            flat = [name for name, g in zip(before, gradients, strict=True) if not g.any()]
            frozen = [f"--freeze={name}" for name in flat]
            process = taper("train", *files, *step, *flags, *frozen, status=None)
        if process.returncode:
            return process, None
        after = load_file(path)
        return process, [((x.double() - after[k]) / RATE).numpy() for k, x in before.items()]
