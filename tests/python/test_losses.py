"""Training on each built-in loss, on the model's own and on a module, against eager PyTorch."""

import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators
import transformers
from torch import nn
from torch.nn import functional

from helpers import assert_close, export, taper, taper_json
from objectives import (
    BATCH,
    SAMPLES,
    assert_state,
    assert_trains_as_eager,
    batches_of,
    linear,
    save,
    save_data,
)
from training import assert_says, evaluate, export_convolutional, save_pictures, train

WEIGHTS = torch.tensor([0.2, 1.0, 3.5])
WEIGHTED = "--class-weights", "0.2,1,3.5"


def soft():
    return torch.randn(SAMPLES, 3).softmax(1)


def classes():
    labels = torch.randint(3, (SAMPLES,))
    labels[1] = -100
    return labels


def cosine(scores, y):
    return functional.cosine_embedding_loss(scores, y, torch.ones(len(y)))


BUILT_IN = {
    "weighted": (classes, nn.CrossEntropyLoss(WEIGHTS), WEIGHTED),
    "weighted and smoothed": (
        classes,
        nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.2),
        (*WEIGHTED, "--label-smoothing", 0.2),
    ),
    "soft and weighted": (
        soft,
        nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
        (*WEIGHTED, "--label-smoothing", 0.1),
    ),
    "several labels": (
        lambda: torch.rand(SAMPLES, 3) < 0.4,
        lambda scores, y: functional.binary_cross_entropy_with_logits(scores, y.float()),
        ("--loss", "bce"),
    ),
    "soft bce": (lambda: torch.rand(SAMPLES, 3), nn.BCEWithLogitsLoss(), ("--loss", "bce")),
    "l1": (lambda: torch.randn(SAMPLES, 3), nn.L1Loss(), ("--loss", "l1")),
    "cosine": (lambda: torch.randn(SAMPLES, 3), cosine, ("--loss", "cosine")),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_loss(tmp_path, name):
    labels, loss, flags = BUILT_IN[name]
    model, arrays = linear(), {"x": torch.randn(SAMPLES, 6), "y": labels()}
    path = save(model, [arrays["x"][:BATCH]], tmp_path / "model.pt2")
    whole = loss(model(arrays["x"]), arrays["y"]).item()
    data = save_data(tmp_path / "all.npz", arrays)
    assert evaluate(path, data, "--batch", 8, *flags)["loss"] == pytest.approx(whole, rel=1e-5)
    assert_trains_as_eager(
        tmp_path, model, path, arrays, lambda batch: loss(model(batch["x"]), batch["y"]), *flags
    )


def test_bce_at_zero_and_at_logits_that_would_overflow(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    x = torch.tensor([0.0, 200, -200, 1]).repeat(5)[:, None]
    arrays = {"x": x, "y": torch.tensor([1.0, 1, 0, 0]).repeat(5)[:, None]}
    path, loss = save(model, [x[:BATCH]], tmp_path / "model.pt2"), nn.BCEWithLogitsLoss()
    assert_trains_as_eager(
        tmp_path, model, path, arrays, lambda b: loss(model(b["x"]), b["y"]), "--loss", "bce"
    )


def test_class_weights_count_across_accumulated_batches(tmp_path):
    model, arrays = linear(), {"x": torch.randn(SAMPLES, 6), "y": classes()}
    path, loss = (
        save(model, [arrays["x"][:2]], tmp_path / "model.pt2"),
        nn.CrossEntropyLoss(WEIGHTS),
    )
    halves = "--batch", BATCH // 2, "--accumulate", 2
    assert_trains_as_eager(
        tmp_path, model, path, arrays, lambda b: loss(model(b["x"]), b["y"]), *WEIGHTED, *halves
    )


class MasksAndBoxes(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()
        )
        self.masks, self.boxes = nn.Conv2d(4, 1, 1), nn.Linear(4, 4)

    def forward(self, x):
        features = self.stem(x)
        return self.masks(features), self.boxes(features.mean((2, 3)))


class DiceAndSmoothL1(nn.Module):
    def forward(self, logits, corners, mask, box):
        shares = logits.sigmoid()
        overlap, size = (shares * mask).sum((1, 2, 3)), (shares + mask).sum((1, 2, 3))
        dice = 1 - (2 * overlap + 1) / (size + 1)
        return dice.mean() + 2 * functional.smooth_l1_loss(corners, box, beta=0.5)


def masks_and_boxes(count=SAMPLES):
    mask = (torch.rand(count, 1, 6, 6) < 0.4).float()
    return {"box": torch.randn(count, 4), "x": torch.randn(count, 3, 6, 6), "mask": mask}


def save_dice(folder, model, arrays, axes=(0,)):
    (batch, *_) = batches_of(arrays)
    path = save(model, [batch["x"]], folder / "model.pt2")
    operands = [torch.randn(BATCH, 1, 6, 6), torch.randn(BATCH, 4), batch["mask"], batch["box"]]
    return path, save(DiceAndSmoothL1(), operands, folder / "loss.pt2", axes)


def dice_of(model):
    return lambda batch: DiceAndSmoothL1()(*model(batch["x"]), batch["mask"], batch["box"])


@pytest.mark.parametrize("count", [SAMPLES, SAMPLES + 3], ids=["whole", "short last batch"])
def test_two_outputs_with_dice_and_smooth_l1(tmp_path, count):
    model, arrays = MasksAndBoxes(), masks_and_boxes(count)
    path, loss = save_dice(tmp_path, model, arrays)
    assert_trains_as_eager(tmp_path, model, path, arrays, dice_of(model), "--loss", loss)


def test_a_module_is_evaluated_without_the_copies_that_fill_a_batch(tmp_path):
    model, arrays = MasksAndBoxes().eval(), masks_and_boxes(7)
    _, loss = save_dice(tmp_path, model, arrays)
    path = export(model, arrays["x"][:BATCH], tmp_path / "static.pt2")
    report = evaluate(path, save_data(tmp_path / "data.npz", arrays), "--loss", loss)
    assert report["samples"] == 7
    assert report["loss"] == pytest.approx(dice_of(model)(arrays).item(), rel=1e-5)


def test_a_static_loss_settles_the_batch_and_takes_no_short_one(tmp_path):
    model, arrays = MasksAndBoxes(), masks_and_boxes(10)
    path, loss = save_dice(tmp_path, model, arrays, axes=())
    data, out = save_data(tmp_path / "data.npz", arrays), tmp_path / "out.pt2"
    result = train(path, data, out, "--loss", loss, "--val", data)
    assert_says(result, "2 steps", "batches of 4", "last batch, of 2, is left out")
    result = train(path, data, out, "--loss", loss, "--batch", 5, status=1)
    assert_says(result, "must be float32[4, 1, 6, 6], but is float32[5, 1, 6, 6]")


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = linear(6, 5), linear(7, 5)

    def forward(self, picture, text):
        return self.left(picture), self.right(text)


class Contrastive(nn.Module):
    """CLIP's, with a temperature that is learnt."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(math.log(5)))

    def forward(self, a, b):
        logits = self.scale.exp() * functional.normalize(a) @ functional.normalize(b).T
        places = torch.arange(a.shape[0])
        both = functional.cross_entropy(logits, places) + functional.cross_entropy(logits.T, places)
        return both / 2


def contrastive(folder, count=SAMPLES):
    model, loss = Towers(), Contrastive()
    arrays = {"picture": torch.randn(count, 6), "text": torch.randn(count, 7)}
    inputs = list(batches_of(arrays)[0].values())
    paths = (
        save(model, inputs, folder / "model.pt2"),
        save(loss, model(*inputs), folder / "clip.pt2"),
    )
    return model, loss, arrays, *paths


def test_an_in_batch_contrastive_loss_whose_temperature_trains(tmp_path):
    model, loss, arrays, path, module = contrastive(tmp_path, SAMPLES + 2)
    flags = "--loss", module, "--save-loss", tmp_path / "loss.safetensors"
    assert_trains_as_eager(
        tmp_path, model, path, arrays, lambda batch: loss(*model(**batch)), *flags, extra=loss
    )
    assert abs(loss.scale.item() - math.log(5)) > 0.05
    assert_state(tmp_path / "loss.safetensors", loss)


def test_a_losss_parameters_are_validated_resumed_and_frozen_by_name(tmp_path):
    _, _, arrays, path, module = contrastive(tmp_path)
    data, out, saved = save_data(tmp_path / "d.npz", arrays), tmp_path / "o.pt2", tmp_path / "l.pt2"
    flags = "--loss", module, "--batch", 5, "--lr", 0.05, "--save-loss", saved, "--val", data
    command = "train", path, "--data", data, "-o", out, *flags
    report = taper_json(*command, "--epochs", 2)
    unbroken = out.read_bytes(), saved.read_bytes()
    again = evaluate(out, data, "--loss", saved, "--batch", 5)
    assert report["val_loss"] == pytest.approx(again["loss"], rel=1e-6)
    named = "--checkpoint", tmp_path / "checkpoint"
    taper(*command, *named, "--steps", 3)
    taper(*command, *named, "--epochs", 2, "--resume")
    assert (out.read_bytes(), saved.read_bytes()) == unbroken
    assert_says(taper(*command, *named, "--resume", "--loss", saved, status=1), "overwrite")
    other = *command, *named, "--resume", "--loss", saved, "--save-loss", tmp_path / "m.pt2"
    assert_says(taper(*other, status=1), "another loss")
    taper(*command, "--freeze", "loss/*")
    assert torch.export.load(saved).state_dict["scale"].item() == pytest.approx(math.log(5))


class Perceptual(nn.Module):
    """It holds a frozen network in eval mode, and an average that it moves."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.features.eval().requires_grad_(False)[1].running_mean.fill_(0.3)
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, rebuilt, x):
        loss = functional.mse_loss(self.features(rebuilt - self.centre), self.features(x))
        with torch.no_grad():
            self.centre.mul_(0.5).add_(0.5 * rebuilt.mean(0))
        return loss


def test_a_loss_with_a_frozen_network_and_a_buffer_whose_target_is_the_input(tmp_path):
    model, loss, arrays = linear(6, 6), Perceptual(), {"x": torch.randn(SAMPLES, 6)}
    x = arrays["x"][:BATCH]
    path, module = save(model, [x], tmp_path / "model.pt2"), save(loss, [x, x], tmp_path / "l.pt2")
    flags = "--loss", module, "--save-loss", tmp_path / "loss.safetensors"
    assert_trains_as_eager(
        tmp_path, model, path, arrays, lambda b: loss(model(b["x"]), b["x"]), *flags
    )
    assert loss.centre.any()
    assert_state(tmp_path / "loss.safetensors", loss)


@pytest.mark.parametrize("axes", [(0,), (0, 1)], ids=["fixed length", "dynamic length"])
def test_a_loss_fits_another_length_than_the_models_example(tmp_path, axes):
    model, loss = linear(), nn.HuberLoss()
    arrays = {"x": torch.randn(SAMPLES, 7, 6), "y": torch.randn(SAMPLES, 7, 3)}
    path = save(model, [torch.randn(2, 5, 6)], tmp_path / "model.pt2", (0, 1))
    module = save(loss, [torch.randn(3, 7 + len(axes) // 2, 3)] * 2, tmp_path / "loss.pt2", axes)
    assert_trains_as_eager(
        tmp_path, model, path, arrays, lambda b: loss(model(b["x"]), b["y"]), "--loss", module
    )


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


def causal_model_with_lora():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, use_cache=False, initializer_range=0.3)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False).train()
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)
    return model


def texts():
    tokens = torch.randint(50, (SAMPLES, 9))
    mask = (torch.arange(9) < torch.randint(4, 10, (SAMPLES, 1))).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask > 0, -100)}


def test_a_hugging_face_causal_model_with_lora_on_its_own_loss(tmp_path):
    model, arrays = causal_model_with_lora(), texts()
    path = save(model, batches_of(arrays)[0], tmp_path / "model.pt2")
    data = save_data(tmp_path / "all.npz", arrays)
    assert_says(train(path, data, tmp_path / "out.pt2", status=1), "--loss output")
    report = evaluate(path, data, "--loss", "output", "--batch", SAMPLES)
    assert report["perplexity"] == pytest.approx(model(**arrays).loss.exp().item(), rel=1e-4)
    result = assert_trains_as_eager(
        tmp_path, model, path, arrays, lambda batch: model(**batch).loss, "--loss", "output"
    )
    assert_says(result, "requires_grad off, and so left alone")


class Focal(nn.Module):
    def forward(self, scores, target):
        surprise = functional.cross_entropy(scores, target, reduction="none")
        return ((1 - (-surprise).exp()) ** 2 * surprise).mean()


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 5))

    def forward(self, embedding, label):
        return functional.cross_entropy(embedding @ self.centres.T, label)


def test_a_module_takes_the_classes_of_a_folder_of_pictures(tmp_path):
    folder, labels = save_pictures(tmp_path / "colours"), torch.zeros(4, dtype=torch.long)
    focal = save(Focal(), [torch.randn(4, 3), labels], tmp_path / "focal.pt2")
    flags = "--epochs", 25, "--lr", 0.05, "--val", folder, "--json"
    command = "train", "--data", folder, "-o", tmp_path / "out.pt2", *flags
    report = taper_json(
        *command, export_convolutional(tmp_path), "--loss", focal, "--metric", "accuracy"
    )
    assert (report["classes"], report["val_accuracy"]) == (["blue", "green", "red"], 1)
    centres = save(Centres(), [torch.randn(4, 5), labels], tmp_path / "centres.pt2")
    report = taper_json(*command, export_convolutional(tmp_path, 5), "--loss", centres)
    assert report["classes"] is None and report["val_loss"] < 0.1


class Rounded(nn.Module):
    def forward(self, scores, y):
        return (scores.argmax(1) != y).float().mean()


def test_a_loss_that_does_not_fit_is_refused_with_both_sides(tmp_path):
    model, arrays = MasksAndBoxes(), masks_and_boxes()
    path, loss = save_dice(tmp_path, model, arrays)
    out, logits = tmp_path / "out.pt2", torch.randn(BATCH, 1, 6, 6)
    pair = save(nn.MSELoss(), [logits, logits], tmp_path / "mse.pt2")
    one = save(nn.AdaptiveAvgPool3d(1), [logits[:1]], tmp_path / "one.pt2", ())
    sides = "the loss takes '", "the model gives float32[s0, 1, 6, 6], float32[s0, 4]", "data holds"
    for module, changes, words in [
        (loss, {"box": arrays["box"][:, :3]}, ("'box' must be", "'box' float32[20, 3]")),
        (loss, {"mask": None, "masks": arrays["mask"]}, ("no array for the target 'mask'",)),
        (loss, {"mask": arrays["mask"].byte()}, ("'mask' is uint8", "convert it")),
        (pair, {}, ("'target' must be", "but is float32[20, 4]")),
        (pair, {"y": arrays["mask"]}, ("would get the model's output 1, and not the array 'y'",)),
        (one, {}, ("all 2 of the model's outputs",)),
    ]:
        changed = {name: a for name, a in (arrays | changes).items() if a is not None}
        result = train(
            path, save_data(tmp_path / "data.npz", changed), out, "--loss", module, status=1
        )
        assert_says(result, "data.npz", *sides, *words)
    assert not out.exists()


def test_what_is_no_loss_is_refused(tmp_path):
    x, y = torch.randn(8, 6), torch.randint(3, (8,))
    path, out = save(linear(), [x], tmp_path / "model.pt2"), tmp_path / "out.pt2"
    data, scores = save_data(tmp_path / "data.npz", {"x": x, "y": y}), torch.randn(8, 3)
    each = save(nn.CrossEntropyLoss(reduction="none"), [scores, y], tmp_path / "each.pt2")
    flat = save(Rounded(), [scores, y], tmp_path / "flat.pt2")
    wide = save_data(tmp_path / "wide.npz", {"x": x, "y": 2 * torch.ones(8, 3)})
    for given, flags, status, words in [
        (data, ("--loss", each), 1, "a loss is one float, and its first output is float32[s0]"),
        (data, ("--loss", flat), 1, "nothing to train"),
        (data, ("--loss", "output"), 1, "the model's first output is float32[s0, 3]"),
        (data, ("--loss", tmp_path / "none.pt2"), 1, "No such file"),
        (data, ("--loss", "hinge"), 2, "cross-entropy|next-token|bce"),
        (data, ("--class-weights", "1,2"), 1, "2 values, and the model has 3 classes"),
        (data, ("--class-weights", "0,0,0"), 1, "a weight of 0"),
        (data, ("--class-weights", "1,1,1", "--loss", "bce"), 2, "not with bce"),
        (data, ("--save-loss", tmp_path / "l.pt2"), 2, "the module of --loss"),
        (data, ("--loss", "bce"), 1, "bce takes targets shaped like that"),
        (wide, ("--loss", "bce"), 1, "from 0 to 1, and sample 0 has 2"),
    ]:
        assert_says(train(path, given, out, *flags, status=status), words)
    assert not out.exists()


def test_quantization_aware_training_on_a_module(tmp_path):
    model, arrays = MasksAndBoxes(), masks_and_boxes(64)
    path, loss = save_dice(tmp_path, model, arrays)
    data, out = save_data(tmp_path / "data.npz", arrays), tmp_path / "int8.pt2"
    flags = "--loss", loss, "--epochs", 8, "--batch", 16, "--lr", 0.01, "--val", data
    report = taper_json("quantize", path, "--data", data, "-o", out, *flags)
    assert report["float"]["loss"] == pytest.approx(dice_of(model.eval())(arrays).item(), rel=1e-5)
    assert report["quantized"]["loss"] < report["float"]["loss"] and not report["kept_calibration"]
    reloaded = dice_of(torch.export.load(out).module())(arrays)
    assert_close(torch.tensor(report["quantized"]["loss"]), reloaded, 1e-3)
