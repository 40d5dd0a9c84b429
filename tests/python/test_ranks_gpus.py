"""Ranks on GPUs give what one process does on a CPU. The stand-in has the GPUs and their NCCL."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from gpus import OPENCL, STAND_IN
from helpers import TAPER, export, randomize_norms, taper
from ranks import each, finish, messages, mpirun, start
from test_ranks import SGD, assert_same_tensors, save_images
from training import ANY_BATCH, assert_says, save_arrays, save_samples

full = pytest.mark.full(seconds=10)
GPUS = STAND_IN | {"STAND_IN_GPUS": "sm_80,sm_80,sm_80"}
ONE_GPU = STAND_IN | {"STAND_IN_GPUS": "sm_80"}
THROUGH_HOST = "exchange through host memory"


def training(model, data, out, *flags):
    return ["train", model, "--data", data, "-o", out, *SGD, "--no-shuffle", *flags]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its last batch leaves a rank idle. Returns the command for an output, and a CPU's weights."""
    folder = tmp_path_factory.mktemp("job")
    layers = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))
    model = export(layers, torch.randn(4, 6), folder / "model.pt2", dynamic_shapes=ANY_BATCH)
    data = save_samples(folder / "data.npz", 7)

    def command(out):
        return training(model, data, out, "--batch", 2)

    taper(*command(folder / "cpu.safetensors"))
    return command, load_file(folder / "cpu.safetensors")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.mark.parametrize(
    ("device", "env", "obstacle"),
    [
        ("cuda", GPUS, None),
        ("cuda", ONE_GPU, "some of them share a GPU"),
        pytest.param("cuda:1", GPUS, "some of them share a GPU", marks=full),
        pytest.param("cuda", GPUS | {"STAND_IN_NCCL_FAILS": 0}, "ncclCommInitRank", marks=full),
        pytest.param(
            "hip", STAND_IN | {"STAND_IN_GPUS": "gfx1036,gfx942,gfx90a"}, None, marks=full
        ),
        pytest.param("opencl", OPENCL, "only CUDA and HIP", marks=full),
    ],
)
def test_ranks_on_gpus_match_a_cpu(job, device, env, obstacle, out, tmp_path):
    command, expected = job
    log = tmp_path / "log"
    log.touch()
    result = mpirun(2, *command(out), "--device", device, env=env | {"STAND_IN_LOG": log})
    assert_same_tensors(load_file(out), expected)
    assert ("call ncclAllReduce" in log.read_text()) == (THROUGH_HOST not in result.stderr)
    assert obstacle in result.stderr if obstacle else THROUGH_HOST not in result.stderr


@full
def test_without_nccl_they_go_through_the_host(job, out, tmp_path):
    for name in ("libcuda.so.1", "libnvrtc.so.13"):
        (tmp_path / name).symlink_to(f"{STAND_IN['TAPER_GPU_LIBRARIES']}/{name}")
    env = GPUS | {"TAPER_GPU_LIBRARIES": tmp_path}
    assert_says(mpirun(2, *job[0](out), "--device", "cuda", env=env), THROUGH_HOST, "libnccl.so.2")
    assert_same_tensors(load_file(out), job[1])


@full
def test_a_cpu_does_not_train_beside_a_gpu(job, out):
    (message,) = messages(each(job[0](out), [*job[0](out), "--device", "cuda"], env=GPUS, status=1))
    assert "differ in their devices: rank 0 has 'cpu' where rank 1 has 'cuda'" in message


@full
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_whose_nccl_fails_leaves_none_waiting(job, rank, out):
    """The other's all-reduce has begun, and can only be aborted."""
    command = [TAPER, *job[0](out), "--device", "cuda", "--checkpoint-every", 1]
    commands = [command, command]
    commands[rank] = ["env", "STAND_IN_NCCL_FAILS=6", *command]
    (message,) = messages(finish(start(commands, GPUS), 1))
    assert "ncclAllReduce failed" in message and ("rank 1 on" in message) == bool(rank)
    mpirun(2, *command[1:], "--resume", env=GPUS)
    assert_same_tensors(load_file(out), job[1])


class LookUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 3)

    def forward(self, x):
        return self.table(x + 1)


@full
@pytest.mark.parametrize("env", [GPUS, ONE_GPU])
def test_no_rank_takes_a_step_in_which_another_has_a_bad_index(env, out, tmp_path):
    model = export(LookUp(), torch.arange(2), tmp_path / "model.pt2", dynamic_shapes=ANY_BATCH)
    x = np.array([0, 1, 2, 3, 1, 2, 0, 4])
    data = save_arrays(tmp_path / "x.npz", x=x, y=x % 3)
    command = training(model, data, out, "--batch", 4, "--checkpoint-every", 1)
    states = []
    for device in ("cpu", "cuda"):
        state = tmp_path / device
        result = mpirun(2, *command, "--device", device, "--checkpoint", state, env=env, status=1)
        assert_says(result, "rank 1 on", "index 5 is out of range", "holds step 1")
        states.append(load_file(state))
    assert_same_tensors(states[1], states[0])


@pytest.mark.full(seconds=40)
@pytest.mark.parametrize("env", [GPUS, ONE_GPU])
def test_qat_with_shared_norms_matches_ranks_on_cpus(env, tmp_path):
    layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
    module = randomize_norms(nn.Sequential(*layers, nn.Linear(16, 3)))
    model = export(module.train(), torch.randn(4, 3, 4, 4), tmp_path / "model.pt2")
    data = save_images(tmp_path / "x.npz", 12, size=4)
    states = []
    for device in ("cpu", "cuda"):
        flags = "--steps", 4, "--batch", 6, "--sync-bn", "--no-check", "--resize", "--profile"
        files = "-o", tmp_path / f"{device}.pt2", "--checkpoint", tmp_path / device
        mpirun(
            3, "quantize", model, "--data", data, *SGD, *flags, *files, "--device", device, env=env
        )
        states.append(load_file(tmp_path / device))
    # A range's gradient is a sum of rounding errors, which nearly cancel.
    sums = [{name: s.pop(name) for name in list(s) if "/stretch/" in name} for s in states]
    assert_same_tensors(sums[1], sums[0], 1e-3)
    assert_same_tensors(states[1], states[0])


@pytest.mark.full(seconds=20)
def test_several_buckets_are_under_way_at_once(out, tmp_path):
    layers = nn.Sequential(nn.Linear(6, 1100), nn.Tanh(), nn.Linear(1100, 1000), nn.Linear(1000, 3))
    model = export(layers, torch.randn(4, 6), tmp_path / "wide.pt2")
    command = training(model, save_samples(tmp_path / "data.npz", 8), out, "--batch", 4)
    taper(*command)
    expected = {name: tensor.clone() for name, tensor in load_file(out).items()}
    for env in (GPUS, ONE_GPU):
        mpirun(2, *command, "--device", "cuda", env=env)
        assert_same_tensors(load_file(out), expected)
