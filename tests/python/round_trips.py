"""Trains a file for a step, and judges what taper writes by PyTorch and the original module."""

import copy

import numpy as np
import torch
from torch.utils import _pytree as pytree

from helpers import (
    as_tuple,
    assert_all_close,
    run_eager,
    run_model,
    taper,
    taper_json,
    tensors_in,
    to_numpy,
)


def train_a_step(source, target, module, inputs, *flags, **options):
    """One small step toward random values of the shape of the module's first output."""
    names = [item["name"] for item in taper_json("inspect", source)["inputs"]]
    arrays = dict(zip(names, map(to_numpy, tensors_in(as_tuple(inputs))), strict=True))
    labels = np.random.default_rng(0).normal(size=run_eager(in_eval(module), inputs)[0].shape)
    data = source.with_name("data.npz")
    np.savez(data, **arrays, y=labels.astype(np.float32))
    step = ("--steps", 1, "--batch", len(labels), "--loss", "mse", "--optimizer", "adamw")
    rate = () if "--lr" in flags else ("--lr", 1e-4)
    return taper("train", source, "--data", data, "-o", target, *step, *rate, *flags, **options)


def in_eval(module):
    return copy.deepcopy(module).eval()


def assert_acts_as(path, module, *cases):
    """PyTorch and taper get from the file what the module gives, in eval mode, with the file's
    state; and running it changes no state. Returns the loaded program."""
    program = torch.export.load(path)
    state = copy.deepcopy(program.state_dict)
    module = in_eval(module)
    module.load_state_dict(state)
    loaded = program.module()
    for inputs in cases:
        with torch.no_grad():
            actual, expected = loaded(*as_tuple(inputs)), module(*as_tuple(inputs))
        assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
        assert_all_close(tensors_in(actual), tensors_in(expected), what="PyTorch's output")
        assert_all_close(run_model(path, inputs), tensors_in(expected), what="taper's output")
    assert not program.graph_signature.buffers_to_mutate
    after = loaded.state_dict()
    assert all(torch.equal(after[name], value) for name, value in state.items())
    return program


def round_trip(source, module, inputs, *flags, other_inputs=()):
    """Returns the written file's path."""
    target = source.with_name("written.pt2")
    train_a_step(source, target, module, inputs, *flags)
    state = assert_acts_as(target, module, inputs, *other_inputs).state_dict
    assert any(not torch.equal(state[name], old) for name, old in module.named_parameters())
    return target


def assert_sound_metas(program, inputs):
    """Each tensor has, for the example's inputs, the shape that the file records."""

    class Checker(torch.fx.Interpreter):
        def run_node(self, node):
            value, recorded = super().run_node(node), node.meta.get("val")
            if isinstance(value, torch.Tensor) and isinstance(recorded, torch.Tensor):
                hints = [
                    getattr(getattr(size, "node", None), "hint", size) for size in recorded.shape
                ]
                assert list(value.shape) == hints, node.name
            return value

    with torch.no_grad():
        module = program.module(check_guards=False)
        Checker(module).run(*tensors_in(as_tuple(inputs)), enable_io_processing=False)
