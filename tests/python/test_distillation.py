"""--teacher, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import export, taper, taper_json
from objectives import BATCH, SAMPLES, assert_trains_as_eager, linear, save, save_data
from training import assert_says, evaluate, export_convolutional, save_pictures, train


def divergence(scores, taught, temperature):
    logs = [(each / temperature).log_softmax(-1) for each in (scores, taught)]
    return temperature**2 * functional.kl_div(*logs, reduction="batchmean", log_target=True)


def teacher_of(outputs=3):
    """It is left in train mode, which a teacher must not run in."""
    layers = nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Dropout(0.5), nn.Linear(9, outputs)
    layers[1].running_mean.normal_()
    layers[3].weight.data *= 6
    return nn.Sequential(*layers)


@pytest.fixture
def pair(tmp_path):
    model, teacher, x = linear(), teacher_of(), torch.randn(BATCH, 6)
    paths = save(model, [x], tmp_path / "model.pt2"), save(teacher, [x], tmp_path / "teacher.pt2")
    return model, teacher.eval().requires_grad_(False), *paths


@pytest.mark.parametrize(
    ("flags", "loss"),
    [
        ((), lambda scores, taught: divergence(scores, taught, 2)),
        (("--temperature", 0.7), lambda scores, taught: divergence(scores, taught, 0.7)),
        (("--loss", "mse"), functional.mse_loss),
        (("--loss", "cosine"), lambda a, b: 1 - functional.cosine_similarity(a, b).mean()),
        (
            ("--loss", "bce"),
            lambda a, b: 4 * functional.binary_cross_entropy_with_logits(a / 2, (b / 2).sigmoid()),
        ),
    ],
    ids=["kl", "temperature", "mse", "cosine", "bce"],
)
def test_without_labels(tmp_path, pair, flags, loss):
    model, teacher, path, taught = pair
    arrays = {"x": torch.randn(SAMPLES + 1, 6)}

    def loss_of(batch):
        return loss(model(batch["x"]), teacher(batch["x"]))

    assert_trains_as_eager(tmp_path, model, path, arrays, loss_of, "--teacher", taught, *flags)


@pytest.mark.parametrize("weights", [None, (0.5, 1, 4)], ids=["plain", "class weights"])
def test_with_labels_a_temperature_and_a_weight(tmp_path, pair, weights):
    model, teacher, path, taught = pair
    arrays = {"x": torch.randn(SAMPLES, 6), "y": torch.randint(3, (SAMPLES,))}
    arrays["y"][5] = -100

    def loss_of(batch):
        scores, counts = model(batch["x"]), batch["y"] >= 0
        own = functional.cross_entropy(scores, batch["y"], weights and torch.tensor(weights))
        return 0.3 * own + 0.7 * divergence(scores[counts], teacher(batch["x"])[counts], 4)

    flags = "--teacher", taught, "--temperature", 4, "--teacher-weight", 0.7
    flags += ("--class-weights", "0.5,1,4") if weights else ()
    whole = evaluate(path, save_data(tmp_path / "all.npz", arrays), "--batch", 7, *flags)
    assert whole["loss"] == pytest.approx(loss_of(arrays).item(), rel=1e-5)
    result = assert_trains_as_eager(tmp_path, model, path, arrays, loss_of, *flags)
    assert_says(result, "0.3 of cross-entropy with 0.7 of KL divergence")


def test_next_tokens_with_a_teacher_that_masks_a_word(tmp_path):
    model, teacher = (nn.Sequential(nn.Embedding(11, 5), nn.Linear(5, 11)) for _ in range(2))
    teacher[1].bias.data[3] = -torch.inf
    tokens = torch.randint(11, (SAMPLES, 6))
    arrays = {"x": tokens, "labels": tokens.where(torch.rand(SAMPLES, 6) < 0.8, -100)}
    path, taught = (
        save(module, [tokens[:BATCH]], tmp_path / f"{name}.pt2")
        for name, module in (("model", model), ("teacher", teacher))
    )

    def loss_of(batch):
        labels = batch["labels"][:, 1:]
        scores, wanted = (each(batch["x"])[:, :-1][labels >= 0] for each in (model, teacher))
        shares = (wanted.detach() / 2).softmax(1)
        soft = 4 * functional.kl_div((scores / 2).log_softmax(1), shares, reduction="batchmean")
        return (functional.cross_entropy(scores, labels[labels >= 0]) + soft) / 2

    flags = "--teacher", taught, "--loss", "next-token"
    assert_trains_as_eager(tmp_path, model, path, arrays, loss_of, *flags)


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(3, 7)

    def forward(self, features, teacher, y):
        gap = functional.mse_loss(self.projection(features), teacher)
        return gap + functional.cross_entropy(features, y)


def test_a_module_takes_a_static_teachers_output_by_name(tmp_path):
    model, teacher, loss = linear(), teacher_of(7).eval(), Projected()
    arrays = {"x": torch.randn(SAMPLES + 2, 6), "y": torch.randint(3, (SAMPLES + 2,))}
    x, y = arrays["x"][:BATCH], arrays["y"][:BATCH]
    path, taught = save(model, [x], tmp_path / "model.pt2"), export(teacher, x, tmp_path / "t.pt2")
    module = save(loss, [model(x), teacher(x), y], tmp_path / "loss.pt2")

    def loss_of(batch):
        return loss(model(batch["x"]), teacher(batch["x"]).detach(), batch["y"])

    flags = "--teacher", taught, "--loss", module
    assert_trains_as_eager(tmp_path, model, path, arrays, loss_of, *flags, extra=loss)


def test_validation_uses_labels_where_it_has_them(tmp_path, pair):
    model, teacher, path, taught = pair
    x, y = torch.randn(30, 6), torch.randint(3, (30,))
    bare = save_data(tmp_path / "bare.npz", {"x": x})
    report = evaluate(path, bare, "--teacher", taught, "--mode", "eval")
    agreement = (model(x).argmax(1) == teacher(x).argmax(1)).float().mean().item()
    assert (report["teacher_agreement"], report["accuracy"]) == (pytest.approx(agreement), None)
    assert report["loss"] == pytest.approx(divergence(model(x), teacher(x), 2).item(), rel=1e-5)
    labelled = save_data(tmp_path / "labelled.npz", {"x": x, "y": y})
    command = "train", path, "--data", bare, "--val", labelled, "-o", tmp_path / "out.pt2"
    report = taper_json(*command, "--teacher", taught, "--lr", 0)
    assert report["val_accuracy"] == pytest.approx((model(x).argmax(1) == y).float().mean().item())


def test_a_flat_folder_of_pictures_learns_a_teachers_classes(tmp_path):
    folder, student = save_pictures(tmp_path / "colours"), export_convolutional(tmp_path)
    teacher, out, flags = tmp_path / "t.pt2", tmp_path / "out.pt2", ("--epochs", 30, "--lr", 0.05)
    train(student, folder, teacher, *flags)
    (tmp_path / "flat").mkdir()
    for picture in folder.rglob("*.*"):
        (tmp_path / "flat" / f"{picture.parent.name}{picture.name}").symlink_to(picture)
    train(student, tmp_path / "flat", out, "--teacher", teacher, *flags)
    assert evaluate(out, folder)["accuracy"] == 1


@pytest.mark.parametrize(("method", "gain"), [("plain", 2), ("best", 1)])
def test_quantizing_without_labels_learns_from_the_float_model(tmp_path, method, gain):
    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    x = torch.randn(512, 6) + 1
    path, data = (
        save(model, [x[:8]], tmp_path / "model.pt2"),
        save_data(tmp_path / "x.npz", {"x": x}),
    )
    command = "quantize", path, "--data", data, "-o", tmp_path / "int4.pt2", "--weight-bits", 4
    command += "--method", method
    calibrated, trained = taper_json(*command), taper_json(*command, "--epochs", 20, "--lr", 0.001)
    assert trained["output_snr_db"] > calibrated["output_snr_db"] + gain


def test_a_teacher_that_does_not_fit_is_refused(tmp_path, pair):
    _, _, path, taught = pair
    x, out = torch.randn(8, 6), tmp_path / "out.pt2"
    data = save_data(tmp_path / "data.npz", {"x": x})
    wide = save(teacher_of(7), [x], tmp_path / "wide.pt2")
    other = save(linear(5), [x[:, :5]], tmp_path / "other.pt2")
    two = save(nn.Bilinear(6, 6, 3), [x, x], tmp_path / "two.pt2")
    static = export(linear(), x[:2], tmp_path / "static.pt2")
    column = save(linear(6, 1), [x], tmp_path / "column.pt2")
    for model, flags, status, words in [
        (
            path,
            ("--teacher", wide),
            1,
            ("teacher gives float32[8, 7]", "model gives float32[8, 3]"),
        ),
        (path, ("--teacher", other), 1, ("the teacher", "other.pt2", "float32[8, 6]")),
        (path, ("--teacher", two), 1, ("the teacher takes 'input1'", "the model takes 'input'")),
        (path, ("--teacher", static), 1, ("the teacher", "--resize")),
        (column, ("--teacher", column), 1, ("holds no classes", "--loss mse")),
        (path, ("--temperature", 3), 2, ("goes with --teacher",)),
        (path, ("--teacher", taught, "--loss", "mse", "--temperature", 3), 2, ("mse has none",)),
    ]:
        assert_says(train(model, data, out, *flags, status=status), *words)
    assert not out.exists()
    taper("train", path, "--data", data, "-o", out, "--teacher", static, "--resize")
    assert_says(train(path, data, taught, "--teacher", taught, status=1), "would overwrite")
