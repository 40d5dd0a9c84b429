"""Bad data, interruptions and full disks: a clear message, nothing lost, the same bits after."""

import resource
import signal
import subprocess

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from helpers import TAPER, taper
from training import (
    assert_says,
    export_convolutional,
    export_perceptron,
    read_log,
    samples,
    save_arrays,
    save_pictures,
    save_samples,
    train,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = export_perceptron(tmp_path_factory.mktemp("model"))
    before = path.read_bytes()
    yield path
    assert path.read_bytes() == before


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return export_convolutional(tmp_path_factory.mktemp("seer"))


@pytest.fixture
def data(tmp_path):
    return save_samples(tmp_path / "data.npz")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "results").mkdir()
    return tmp_path / "results" / "out.pt2"


def files_beside(out):
    return {path.name: path.read_bytes() for path in out.parent.iterdir()}


def assert_refused(model, data, out, flags, *words):
    before = files_beside(out)
    result = train(model, data, out, *flags, "--quiet", status=1)
    assert result.stderr.startswith("taper: ") and result.stdout == ""
    assert_says(result, *words)
    assert files_beside(out) == before


def with_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


X, Y = samples()
BAD_ARRAYS = {
    "the label 3 of sample 21 is out of range": {"x": X, "y": with_value(Y, 21, 3)},
    "the label -1 of sample 5 is out of range": {"x": X, "y": with_value(Y, 5, -1)},
    "which int64 cannot": {"x": X, "y": with_value(Y.astype(np.uint64), 0, 2**64 - 100)},
    "every label is the ignored one": {"x": X, "y": np.full(22, -100)},
    "'x' has 22 samples, and 'y' has 21": {"x": X, "y": Y[:-1]},
    "it has no labels": {"x": X, "answers": Y},
    "no array for the input 'input'": {"images": X, "y": Y},
    "holds no samples": {"x": X[:0], "y": Y[:0]},
    "but is float32[22, 5]": {"x": X[:, :5], "y": Y},
    "scale it as the model expects": {"x": X.astype(np.uint8), "y": Y},
    "less its axis of classes": {"x": X, "y": np.eye(3, dtype=np.int64)[Y]},
    "mse takes targets shaped like that": {"x": X, "y": Y.astype(np.float32)},
}


@pytest.mark.parametrize("words", BAD_ARRAYS)
def test_bad_arrays_are_refused_before_any_training(words, model, data, out, tmp_path):
    bad = save_arrays(tmp_path / "bad.npz", **BAD_ARRAYS[words])
    assert_refused(model, bad, out, ("--steps", 1, "--no-shuffle"), bad, words)
    assert_says(taper("eval", model, "--data", bad, status=1), bad, words)
    assert_refused(model, data, out, ("--val", bad), bad)


def test_files_that_are_not_data(model, data, out, tmp_path):
    bad, whole = tmp_path / "bad", data.read_bytes()
    assert_refused(model, bad, out, (), bad, "No such file")
    tensors = safetensors.numpy.save({"x": X, "y": Y})
    for contents, words in [
        (b"", "empty"),
        (b"x,y\n1,2\n", "not a .npz or .safetensors file"),
        (whole[:-30], "damaged or cut short"),
        (whole[:300] + bytes([whole[300] ^ 1]) + whole[301:], "CRC"),
        (tensors[:-1], "cut short"),
    ]:
        bad.write_bytes(contents)
        assert_refused(model, bad, out, (), bad, words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-o o", "--data is needed"),
        ("--data d", "-o is needed"),
        ("--data d -o o --epochs 1 --steps 1", "not both"),
        ("--data d -o o --optimizer adam", "sgd|adamw"),
        ("--data d -o o --lr -1", "not negative"),
        ("--data d -o o --momentum 1", "below 1"),
        ("--data d -o o --seed 1.5", "whole number"),
        ("--data d -o o --loss mse --label-smoothing 0.1", "not with mse"),
    ],
)
def test_wrong_usage(flags, words, model):
    assert_says(taper("train", model, *flags.split(), status=2), words)


def test_outputs_are_checked_before_training(model, data, out):
    forever = ("--steps", 100000000)
    missing = out.parent / "none" / "file"
    for flag in ("-o", "--log", "--checkpoint"):
        assert_refused(model, data, out, (*forever, flag, missing), missing, "No such file")
        assert_refused(model, data, out, (*forever, flag, out.parent), "Is a directory")
        for source in (model, data):
            (link := data.with_name(f"{flag}-{source.stem}")).symlink_to(source)
            assert_refused(model, data, out, (*forever, flag, link), f"{flag} would overwrite")
    assert_refused(model, data, out, (*forever, "--checkpoint", out), "would have this name")
    assert_refused(model, data, out, (*forever, "--freeze", "nothing"), "'nothing'")


def test_classes_are_never_guessed(seer, out, tmp_path):
    two, labels = save_pictures(tmp_path / "two", ["blue", "red"]), tmp_path / "labels.txt"
    assert_refused(seer, two, out, (), "2 class folders", "3 classes", "--labels", "--classes 2")
    for text, words in [
        ("blue\nred\n", "2 labels"),
        ("blue\ngreen\nRed\n", "'red' is none of the 3 classes"),
        ("red\nblue\nred\n", "class 0 or class 2"),
    ]:
        labels.write_text(text)
        assert_refused(seer, two, out, ("--labels", labels), words)
    assert_refused(seer, two / "red", out, (), "no pictures in class folders")

    labels.write_text("red\ngreen\nblue\n")
    assert_says(train(seer, two, out, "--labels", labels), "2 = blue (6)  0 = red (6)")
    other = save_pictures(tmp_path / "other", ["blue", "grey", "red"])
    assert_refused(seer, two, out, ("--labels", labels, "--val", other), other, "'grey'")
    assert_says(taper("eval", out, "--data", other, status=1), "'grey' is none of the 3 classes")


@pytest.mark.parametrize("damaged", ["train/red/3.jpg", "val/red/2.png"])
def test_an_unreadable_picture_can_be_mended_and_the_run_resumed(damaged, seer, out, tmp_path):
    folder, val = save_pictures(tmp_path / "train"), save_pictures(tmp_path / "val", seed=1)
    flags = ("--batch", 3, "--accumulate", 2, "--epochs", 2, "--no-shuffle", "--val", val, "--log")
    train(seer, folder, tmp_path / "whole.pt2", *flags, tmp_path / "whole.log")

    picture = tmp_path / damaged
    whole = picture.read_bytes()
    picture.write_bytes(whole[:-60] + whole[-12:])  # only decoding finds a hole
    flags += (tmp_path / "broken.log",)
    assert_says(train(seer, folder, out, *flags, status=1), picture, "cannot be read", "--resume")
    assert list(files_beside(out)) == ["out.pt2.checkpoint"]
    picture.write_bytes(whole)

    seen = folder / "blue" / "0.png"
    seen.write_bytes(seen.read_bytes() + b"\0")
    assert_refused(seer, folder, out, (*flags, "--resume"), "other data")
    seen.write_bytes(seen.read_bytes()[:-1])
    train(seer, folder, out, *flags, "--resume")
    assert files_beside(out) == {"out.pt2": (tmp_path / "whole.pt2").read_bytes()}
    assert read_log(tmp_path / "broken.log") == read_log(tmp_path / "whole.log")


def interrupt(command, number):
    """Sends the signal once the log has grown. The log is a pipe, which holds the run back."""
    process = subprocess.Popen(
        [TAPER, *map(str, command), "--log", "/dev/stdout"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert all(process.stdout.readline() for _ in range(30))
    process.send_signal(number)
    errors = process.communicate()[1]
    return process.returncode, errors


def test_an_interrupted_run_resumes_to_the_same_bits(seer, out, tmp_path):
    folder = save_pictures(tmp_path / "pictures")
    flags = ("--batch", 4, "--steps", 4000, "--schedule", "cosine", "--warmup", 30, "--seed", 7)
    flags += ("--checkpoint-every", 20, "--checkpoint", tmp_path / "state")
    command = ("train", seer, "--data", folder, "-o", out, "--threads", 2, *flags)
    steps = []
    for number, more in [(signal.SIGINT, ()), (signal.SIGTERM, ("--resume",))]:
        status, errors = interrupt((*command, *more), number)
        assert status == 1 and "stopped by a signal" in errors and "--resume" in errors
        with safetensors.safe_open(tmp_path / "state", "numpy") as checkpoint:
            steps.append(int(checkpoint.metadata()["batches_done"]))
    assert interrupt((*command, "--resume"), signal.SIGKILL)[0] == -signal.SIGKILL
    assert 0 < steps[0] < steps[1] and not out.exists()
    taper(*command, "--resume", "--checkpoint-every", 100000)
    train(seer, folder, tmp_path / "whole.pt2", *flags[:-4])
    assert out.read_bytes() == (tmp_path / "whole.pt2").read_bytes()


@pytest.fixture
def checkpoint(model, data, out):
    """Of three steps at the defaults, in batches of 8."""
    path = out.parent / "out.pt2.checkpoint"
    train(model, data, out, "--batch", 8, "--checkpoint", path)
    return path


def test_a_finished_run_can_be_made_longer(model, data, out, checkpoint, tmp_path):
    assert_refused(model, data, out, ("--batch", 8, "--steps", 2, "--resume"), "beyond")
    train(model, data, out, "--batch", 8, "--epochs", 3, "--resume")
    train(model, data, tmp_path / "whole.pt2", "--batch", 8, "--epochs", 3)
    assert files_beside(out) == {"out.pt2": (tmp_path / "whole.pt2").read_bytes()}
    assert_refused(model, data, out, ("--resume",), "there is no checkpoint")


def test_resuming_refuses_another_run(model, data, out, checkpoint, tmp_path):
    same = ("--batch", 8, "--epochs", 2, "--resume")
    for flags, words in [
        ("--lr 0.002", "lr '0.001', and this run has '0.002'"),
        ("--batch 11", "batch '8'"),
        ("--seed 1", "seed '0'"),
        ("--optimizer sgd", "optimizer 'adamw'"),
        ("--schedule cosine", "schedule 'constant'"),
        ("--weight-decay 0", "weight_decay '0.01'"),
        ("--freeze 0", "freeze ''"),
        ("--accumulate 2", "accumulate '1'"),
        ("--no-shuffle", "shuffle '1'"),
    ]:
        assert_refused(model, data, out, (*same, *flags.split()), checkpoint, words)
    other = save_arrays(tmp_path / "other.npz", x=with_value(X, (21, 5), 0), y=Y)
    assert_refused(model, other, out, same, "other data")
    (tmp_path / "other.pt2").write_bytes(out.read_bytes())
    assert_refused(tmp_path / "other.pt2", data, out, same, "another model")
    assert_says(train(model, data, out, *same, "--threads", 1), "rounding may differ")


def test_a_checkpoint_that_is_damaged_or_newer(model, data, out, checkpoint):
    whole = checkpoint.read_bytes()
    with safetensors.safe_open(checkpoint, "numpy") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load(whole)
    for contents, words in [
        (whole[:-1] + bytes([whole[-1] ^ 1]), "checksum"),
        (whole[:-4], "cut short"),
        (safetensors.numpy.save(tensors, metadata | {"batches_done": "2"}), "checksum"),
        (safetensors.numpy.save(tensors, metadata | {"taper_checkpoint": "4"}), "version 4"),
        (safetensors.numpy.save(tensors), "not a checkpoint"),
    ]:
        checkpoint.write_bytes(contents)
        assert_refused(model, data, out, ("--batch", 8, "--resume"), checkpoint, words)


def test_a_finished_runs_checkpoint_is_set_aside(model, data, out, checkpoint):
    before = checkpoint.read_bytes()
    assert_says(train(model, data, out, "--batch", 8, "--checkpoint-every", 1), "checkpoint.old")
    assert files_beside(out)["out.pt2.checkpoint.old"] == before


def test_a_nan_loss_keeps_the_last_good_checkpoint(model, out, tmp_path):
    data = save_arrays(tmp_path / "nan.npz", x=with_value(X, (19, 2), np.nan), y=Y)
    flags = ("--batch", 8, "--no-shuffle", "--checkpoint-every", 1)
    result = train(model, data, out, *flags, status=1)
    assert_says(result, "step 3: the loss is NaN", "sample 19 of 'x'", "holds step 2")
    (saved,) = files_beside(out).values()
    assert all(np.isfinite(array).all() for array in safetensors.numpy.load(saved).values())
    assert_refused(model, data, out, (*flags, "--resume"), "step 3: the loss is NaN")


def test_weights_that_overflow_are_never_written(model, data, out):
    flags = ("--batch", 8, "--optimizer", "sgd", "--lr", 1e39, "--checkpoint-every", 1)
    for steps in (1, 5):
        assert_refused(model, data, out, (*flags, "--steps", steps), "after step 1", "infinity")


def test_a_full_disk_loses_nothing(model, data, out, checkpoint):
    """A limit on the size of files fails a write part way, as a full disk does."""
    before = files_beside(out)

    def with_room_for(size, *flags):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

        command = [TAPER, "train", model, "--data", data, "-o", out, "--batch", 8, "--threads", 2]
        command = list(map(str, [*command, "--epochs", 2, "--resume", *flags]))
        result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
        assert result.returncode == 1 and files_beside(out) == before
        return result

    assert_says(with_room_for(100, "--epochs", 100000000), out, "File too large")
    result = with_room_for(1000, "--checkpoint-every", 1)
    assert_says(result, f"{checkpoint}: cannot write it", "holds step 3")
    assert_says(with_room_for(1000), f"{out}: cannot write it", "holds step 3")


def test_a_run_whose_model_cannot_be_written_is_kept(model, data, out, tmp_path):
    flags = ("--batch", 8, "--checkpoint", tmp_path / "state")
    result = train(model, data, "/dev/full", *flags, status=1)
    assert_says(result, "No space left on device", "holds step 3")
    train(model, data, out, *flags, "--resume")
    train(model, data, tmp_path / "whole.pt2", "--batch", 8)
    assert out.read_bytes() == (tmp_path / "whole.pt2").read_bytes()
