"""A loaded model in other processes: after a fork, and through a pickle."""

import copy
import os
import pickle
import sys

import pytest
import torch
from torch import nn

import taper
from helpers import assert_close, export
from installing import run
from libraries import Folder
from test_package import WITH_PACKAGE
from training import perceptron

FORKS = """if True:
    import os, signal, sys, threading
    import numpy, taper
    model, x = taper.load(sys.argv[1], threads=2), numpy.ones((50000, 6), "f4")
    y, done = model(x), threading.Event()

    def keep_busy():
        while not done.is_set():
            model(x)

    thread = threading.Thread(target=keep_busy)
    thread.start()
    statuses = []
    for _ in range(8):
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(0 if (model(x) == y).all() else 1)
        statuses.append(os.wait()[1])
    done.set()
    sys.exit(any(statuses))
"""


class Features(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.model(torch.full((50000, 6), float(index)))[-1]


@pytest.fixture
def path(tmp_path):
    return export(perceptron(), torch.randn(50000, 6), tmp_path / "model.pt2")


def test_a_fork_while_another_thread_runs_the_model(path):
    run(sys.executable, "-W", "ignore", "-c", FORKS, path, env=WITH_PACKAGE, timeout=600)


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_in_a_data_loaders_workers(path):
    features = Features(taper.load(path, threads=2))
    features[0]
    loader = torch.utils.data.DataLoader(features, 2, num_workers=2, timeout=300)
    expected = perceptron()(torch.arange(4.0)[:, None].expand(4, 6))
    assert_close(torch.cat(list(loader)), expected)


def test_a_pickle_holds_the_model_and_its_options(tmp_path):
    x = torch.randn(4, 6)
    path = export(perceptron(), x[:2].clone(), tmp_path / "model.pt2")
    models = [taper.load(source, resize=True) for source in (path, torch.export.load(path))]
    os.remove(path)
    for model in models:
        for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
            assert_close(other(x), perceptron()(x))


def test_a_pickle_never_stands_for_other_weights(tmp_path):
    x = torch.randn(4, 6)
    path = export(perceptron(), x, tmp_path / "model.pt2")
    model, pickled = taper.load(path), pickle.dumps(taper.load(Folder(path, tmp_path / "out").path))
    assert_close(pickle.loads(pickled)(x), perceptron()(x))
    Folder(export(perceptron(5), x, path), tmp_path / "out")
    with pytest.raises(taper.Error, match="overwritten"):
        pickle.dumps(model)
    with pytest.raises(taper.Error, match="compiled again"):
        pickle.loads(pickled)


def test_state_is_not_lost_in_a_pickle(tmp_path):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            return self.total.add_(x) * 1

    x = torch.ones(2)
    path = export(Total(), x, tmp_path / "model.pt2")
    for source in (path, Folder(path, tmp_path / "out").path):
        model = taper.load(source)
        first = model(x)
        with pytest.raises(TypeError, match="state"):
            pickle.dumps(model)
        model.reset()
        assert_close(pickle.loads(pickle.dumps(model))(x), first)
