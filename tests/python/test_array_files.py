"""One rule says which array is which input, and an output has the format of its name."""

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

import taper as package
from helpers import assert_close, export, taper
from training import (
    ANY_BATCH,
    assert_says,
    evaluate,
    export_convolutional,
    export_perceptron,
    perceptron,
    samples,
    save_arrays,
    save_samples,
)


def output_of(model, folder, *inputs):
    taper("run", model, *inputs, "-o", folder / "out.npy")
    return np.load(folder / "out.npy")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_perceptron(tmp_path_factory.mktemp("model"), dynamic_shapes=ANY_BATCH)


class Masked(nn.Module):
    def forward(self, tokens, mask):
        return 10 * tokens + mask


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    example = torch.tensor([1, 2, 3]), torch.tensor([0, 1, 1])
    return export(Masked(), example, tmp_path_factory.mktemp("masked") / "model.pt2")


def test_run_takes_the_files_that_eval_takes(model, tmp_path):
    x, y = samples()
    expected = perceptron()(torch.from_numpy(x))
    loss = nn.functional.cross_entropy(expected, torch.from_numpy(y)).item()
    np.savez(tmp_path / "named.npz", y=y.astype(np.int32), x=x.astype(np.float64))
    np.savez(tmp_path / "ordered.npz", x.astype(">f8"), y.astype(np.uint16))
    safetensors.numpy.save_file({"input": x, "y": y.astype(np.uint32)}, tmp_path / "a.safetensors")
    for name in ("named.npz", "ordered.npz", "a.safetensors"):
        assert_close(output_of(model, tmp_path, tmp_path / name), expected)
        assert evaluate(model, tmp_path / name)["loss"] == pytest.approx(loss, 1e-5)
    np.save(tmp_path / "x.npy", x.astype(np.float64))
    assert_close(output_of(model, tmp_path, tmp_path / "x.npy"), expected)
    taper("verify", model, tmp_path / "x.npy")
    for wide in (x.astype(np.float64), torch.from_numpy(x).double()):
        assert_close(package.load(model)(wide), expected)


@pytest.mark.parametrize("keys", [("x", "labels"), ("input", "target"), ("arr_0", "arr_1")])
def test_python_and_the_command_train_on_the_same_arrays(keys, model, tmp_path):
    data = save_arrays(tmp_path / "data.npz", **dict(zip(keys, samples(), strict=True)))
    report = package.train(model, np.load(data), tmp_path / "out.pt2", steps=1)
    assert report.losses == [pytest.approx(evaluate(model, data)["loss"], 1e-5)]


@pytest.mark.parametrize("dtype", ["int32", "uint8", "uint16", ">u4", "uint64"])
def test_integers_become_the_models(dtype, masked, tmp_path):
    arrays = {"tokens": np.array([7, 0, 200], dtype), "mask": np.array([True, False, True])}
    path = save_arrays(tmp_path / "inputs.npz", **arrays)
    assert output_of(masked, tmp_path, path).tolist() == [71, 0, 2001]
    assert package.load(masked)(**arrays).tolist() == [71, 0, 2001]


def test_a_conversion_that_would_change_a_value_is_refused(model, tmp_path):
    narrow = export(lambda x: x + 1, torch.zeros(2, dtype=torch.int16), tmp_path / "narrow.pt2")
    for path, array, words, error in [
        (narrow, np.array([1, 40000]), "40000, which int16 cannot", ValueError),
        (model, np.full((2, 6), 1e300), "1e+300, which float32 cannot", ValueError),
        (narrow, np.array([1.5, 2]), "convert it", package.Error),
        (model, np.zeros((2, 6), np.uint8), "scale it as the model expects", package.Error),
    ]:
        np.save(tmp_path / "x.npy", array)
        assert_says(taper("run", path, tmp_path / "x.npy", status=1), "x.npy", words)
        with pytest.raises(error):
            package.load(path)(array)


def test_files_named_after_inputs_go_by_name(masked, tmp_path):
    def files(**arrays):
        for name, array in arrays.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            np.save(tmp_path / f"{name}.npy", array)
        return [tmp_path / f"{name}.npy" for name in arrays]

    tokens, mask = [4, 5, 6], [1, 0, 1]
    for paths in [
        files(mask=mask, tokens=tokens),
        files(Mask=mask, TOKENS=tokens),
        files(tokens=tokens, mask=mask),
        files(ids=tokens, mask=mask),
        files(masked=tokens, mask_of_tokens=mask),
        files(**{"a/mask": tokens, "b/mask": mask}),
    ]:
        assert output_of(masked, tmp_path, *paths).tolist() == [41, 50, 61]
    for name in ("mask", "val_mask", "mask2"):
        result = taper("run", masked, *files(**{name: mask, "ids": tokens}), status=1)
        assert_says(result, "named after the input 'mask'", "in the place of 'tokens'")


def test_channels_at_the_other_end_are_told_to_transpose(tmp_path):
    first = export_convolutional(tmp_path)
    free = ({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},)
    signal = export(nn.Conv1d(2, 2, 3), torch.randn(2, 2, 9), tmp_path / "a.pt2", False, free)
    last = export(lambda x: x.sum(3), torch.randn(1, 5, 6, 3), tmp_path / "b.pt2")
    single = export(lambda x: x.sum(0), torch.randn(3, 5, 6), tmp_path / "c.pt2")
    for path, shape, order in [
        (first, (5, 8, 8, 3), "0, 3, 1, 2"),
        (signal, (4, 30, 2), "0, 2, 1"),
        (last, (2, 3, 5, 6), "0, 2, 3, 1"),
        (single, (5, 6, 3), "2, 0, 1"),
    ]:
        x, advice = np.zeros(shape, np.float32), f"x.transpose({order})"
        data = save_arrays(tmp_path / "data.npz", x=x, y=np.zeros(len(x), int))
        result = taper("run", path, data, "--mode", "eval", status=1)
        assert advice in result.stderr and "DYNAMIC" not in result.stderr
        if path != single:
            assert_says(taper("eval", path, "--data", data, status=1), advice)
        with pytest.raises(package.Error) as error:
            package.load(path, mode="eval")(x)
        assert advice in str(error.value)


def test_outputs_are_written_in_the_format_of_their_name(tmp_path):
    x = torch.randn(5)
    np.save(tmp_path / "x.npy", x)
    one = export(lambda x: x.bfloat16(), x, tmp_path / "one.pt2")
    assert_close(output_of(one, tmp_path, tmp_path / "x.npy"), x.bfloat16().float(), 0)
    two = export(lambda x: (x.bfloat16(), x > 0), x, tmp_path / "two.pt2")
    taper("run", two, tmp_path / "x.npy", "-o", tmp_path / "out.safetensors")
    found = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert torch.equal(found["out0"], x.bfloat16()) and torch.equal(found["out1"], x > 0)
    result = taper("run", two, tmp_path / "x.npy", "-o", tmp_path / "two.npy", status=1)
    assert_says(result, "2 outputs", ".npz")
    assert not (tmp_path / "two.npy").exists()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run -o scores.csv", ".npz, .npy or .safetensors"),
        ("run -o picture.PNG", ".npz, .npy or .safetensors"),
        ("run -o scores.pt", ".npz, .npy or .safetensors"),
        ("train --data d -o weights.pth", "load_state_dict"),
        ("train --data d -o weights.npz", "load_state_dict"),
        ("train --data d -o m.pt2 --log log.csv", "JSON object on each line"),
        ("quantize --data d -o int8.onnx", "must be a .pt2 file"),
        ("quantize --data d -o int8.pt2 --report report.json", ".html"),
        ("compile -o libmodel.so", "names a folder"),
        ("inspect --stage binary -o kernels.c", "names a folder"),
    ],
)
def test_a_name_of_another_format_is_refused_before_any_work(command, words):
    assert_says(taper(*command.split(), "missing.pt2", status=2), words)


def test_python_refuses_such_a_name_before_it_reads_data(model, tmp_path):
    def batches():
        raise AssertionError("the data was read")
        yield

    for function in (package.train, package.quantize):
        with pytest.raises(package.Error, match="does not write that format"):
            function(model, batches(), tmp_path / "weights.pth")


def test_the_case_of_an_ending_does_not_count(model, tmp_path):
    out = tmp_path / "WEIGHTS.SAFETENSORS"
    taper("train", model, "--data", save_samples(tmp_path / "data.npz"), "-o", out)
    perceptron().load_state_dict(safetensors.torch.load_file(out))


def test_a_model_that_computes_its_own_loss_is_told_so(tmp_path):
    class Scored(nn.Linear):
        def forward(self, x, labels):
            return nn.functional.cross_entropy(super().forward(x), labels)

    arrays = {"x": torch.randn(2, 3), "labels": torch.tensor([0, 1])}
    path = export(Scored(3, 2), tuple(arrays.values()), tmp_path / "model.pt2")
    data = save_arrays(tmp_path / "data.npz", **arrays)
    assert_says(taper("eval", path, "--data", data, status=1), "without that input")
    with pytest.raises(package.Error, match="without that input"):
        package.train(path, arrays, tmp_path / "out.pt2")
