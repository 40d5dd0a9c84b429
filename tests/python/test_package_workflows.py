"""What Python has of the command's workflows, and losses that are modules or functions."""

import collections
import copy
import html
import runpy
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import helpers
import taper
from helpers import ROOT, assert_close
from objectives import BATCH, SAMPLES, assert_state, batches_of, linear, save, train_eagerly
from ranks import finish, start
from test_losses import DiceAndSmoothL1, MasksAndBoxes, masks_and_boxes
from test_package import WITH_PACKAGE
from training import convolutional, save_pictures

pytestmark = pytest.mark.filterwarnings("ignore::taper.Note")
SGD = {"optimizer": "sgd", "lr": 0.1}


def assert_trains_as_eager(folder, model, batches, loss_of, extra=(), **options):
    report = taper.train(model, batches, folder / "out.safetensors", **SGD, **options)
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD([*model.parameters(), *extra], 0.1)
    assert report.losses == pytest.approx(train_eagerly(loss_of, batches, optimizer), rel=1e-4)
    assert_state(folder / "out.safetensors", model, before)


def pairs(count=SAMPLES):
    x = torch.randn(count, 6)
    return list(zip(x.split(BATCH), x[:, :3].argmax(1).split(BATCH), strict=True))


def test_a_module_takes_two_outputs_and_targets_by_name(tmp_path):
    model, loss, batches = MasksAndBoxes(), DiceAndSmoothL1(), batches_of(masks_and_boxes(22))
    assert_trains_as_eager(
        tmp_path, model, batches, lambda b: loss(*model(b["x"]), b["mask"], b["box"]), loss=loss
    )


def focal(scores, classes, gamma=2):
    surprise = functional.cross_entropy(scores, classes, reduction="none")
    return ((1 - torch.exp(-surprise)) ** gamma * surprise).mean()


@pytest.mark.parametrize(
    "loss",
    [focal, functional.cross_entropy, nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))],
    ids=["function", "torch's function", "torch's module"],
)
def test_a_loss_takes_targets_in_order(tmp_path, loss):
    model = linear()
    assert_trains_as_eager(tmp_path, model, pairs(), lambda b: loss(model(b[0]), b[1]), loss=loss)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = linear()

    def forward(self, left, right):
        return self.tower(left), self.tower(right)


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, a, b):
        scores = functional.normalize(a) @ functional.normalize(b).T * self.scale
        return functional.cross_entropy(scores, torch.arange(a.shape[0]))


def test_a_loss_without_targets_trains_its_own_parameter(tmp_path):
    model, loss = Towers(), Contrastive()
    batches = [(x, x + torch.randn_like(x) / 3) for x, _ in pairs(22)]
    options = {"loss": loss, "save_loss": tmp_path / "loss.safetensors"}
    assert_trains_as_eager(
        tmp_path, model, batches, lambda b: loss(*model(*b)), loss.parameters(), **options
    )
    assert_state(tmp_path / "loss.safetensors", loss)


def test_a_function_reads_the_input_and_the_teacher(tmp_path):
    def loss(rebuilt, *, teacher, x):
        return (rebuilt - x).square().mean() + (rebuilt - teacher).abs().mean()

    model, teacher = linear(6, 6), nn.Sequential(linear(6, 6), nn.Dropout())
    batches = [{"x": x} for x, _ in pairs()]

    def loss_of(batch):
        return loss(model(batch["x"]), teacher=teacher[0](batch["x"]).detach(), **batch)

    assert_trains_as_eager(tmp_path, model, batches, loss_of, loss=loss, teacher=teacher)


def test_a_model_that_returns_its_loss_gets_its_labels(tmp_path):
    class Scored(nn.Linear):
        def forward(self, x, labels=None):
            return functional.cross_entropy(super().forward(x), labels)

    model, batches = Scored(6, 3), [{"labels": y, "x": x} for x, y in pairs()]
    assert_trains_as_eager(tmp_path, model, batches, lambda b: model(**b), loss="output")


def test_a_function_follows_lengths_that_vary(tmp_path):
    def loss(values, wanted):
        return ((values - wanted).square().sum(1) / values.shape[1]).mean()

    model = linear()
    batches = [(torch.randn(4, n, 6), torch.randn(4, n, 3)) for n in (5, 3, 8, 2, 5)]
    path = save(model, [torch.randn(2, 7, 6)], tmp_path / "model.pt2", axes=(0, 1))
    report = taper.train(path, batches, tmp_path / "out.pt2", loss=loss, **SGD)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    expected = train_eagerly(lambda b: loss(model(b[0]), b[1]), batches, optimizer)
    assert report.losses == pytest.approx(expected, rel=1e-4)


def test_a_language_model_on_texts_of_any_length(tmp_path):
    def padded(rows, length):
        tokens, mask = torch.randint(23, (rows, length)), torch.ones(rows, length, dtype=int)
        mask[0, -2:] = 0
        labels = tokens.masked_fill(mask == 0, -100)
        return {"labels": labels, "input_ids": tokens, "attention_mask": mask, "origin": "web"}

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=23, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    batches = [padded(*shape) for shape in ((3, 7), (3, 7), (3, 5), (3, 7), (3, 5))]
    assert_trains_as_eager(tmp_path, model, batches, lambda b: model(**b).loss, loss="output")
    assert model.config.use_cache


def test_an_iterator_may_fill_one_array_again(tmp_path):
    model, batches, x = linear(), pairs(), torch.zeros(BATCH, 6)
    refilled = ((x.copy_(values), y) for values, y in batches)
    losses = taper.train(model, refilled, tmp_path / "out.pt2", lr=0).losses
    again = taper.train(model, batches, tmp_path / "out.pt2", lr=0).losses
    assert losses == again and len(set(losses)) == len(batches)


def assert_trains_on(folder, data, batches, **options):
    """`data` is another form of the pairs `batches`."""
    model = linear()
    report = taper.train(model, data, folder / "out.pt2", **SGD, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = train_eagerly(
        lambda b: functional.cross_entropy(model(b[0]), b[1]), batches, optimizer
    )
    assert report.losses == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x, y, ["a.png"] * len(x)),
        lambda x, y: [x, ("a.png",) * len(x), y],
        lambda x, y: (x, y, {"path": ["a.png"] * len(x)}),
        lambda x, y: (x, y.tolist()),
        lambda x, y: {"x": x, "y": y.tolist(), "words": [[1], [2, 3]]},
    ],
    ids=["text last", "text between", "text by name", "numbers", "numbers by name"],
)
def test_lists_in_batches_and_in_tables(tmp_path, form):
    batches = pairs()
    assert_trains_on(tmp_path, [form(*batch) for batch in batches], batches)
    table = form(*map(torch.cat, zip(*batches, strict=True)))
    table = tuple(table) if isinstance(table, list) else table
    assert_trains_on(tmp_path, table, batches, batch=BATCH, shuffle=False)


@pytest.mark.parametrize("options", [{}, {"loss": functional.cross_entropy}])
def test_a_first_batch_of_one(tmp_path, options):
    batches = pairs(9)[::-1]
    assert_trains_on(tmp_path, batches, batches, **options)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_named_tuples_targets_go_by_name(tmp_path, is_nested):
    def loss(values, wanted, gain):
        return ((values - wanted).square() * gain).mean()

    model, rows = linear(), [(x, torch.rand(BATCH, 3), x[:, :3]) for x, _ in pairs()]
    whole = collections.namedtuple("Batch", "x gain wanted")
    targets = collections.namedtuple("Targets", "gain wanted")
    batches = [(row[0], targets(*row[1:])) if is_nested else whole(*row) for row in rows]

    def loss_of(batch):
        named = batch[1] if is_nested else batch
        return loss(model(batch[0]), named.wanted, named.gain)

    assert_trains_as_eager(tmp_path, model, batches, loss_of, loss=loss)


def test_a_named_tuples_input_may_be_a_target_too(tmp_path):
    def loss(a, b, right, gain):
        return ((a - b + right[:, :3]).square() * gain).mean()

    model, pair = Towers(), collections.namedtuple("Pair", "left right gain")
    batches = [pair(x, torch.randn_like(x), torch.rand(BATCH, 3)) for x, _ in pairs()]
    assert_trains_as_eager(
        tmp_path, model, batches, lambda b: loss(*model(*b[:2]), *b[1:]), loss=loss
    )


def test_a_target_may_vary_where_the_inputs_do_not(tmp_path):
    def loss(scores, tags):
        return -scores.log_softmax(1).gather(1, tags).mean()

    model = linear()
    batches = [(torch.randn(4, 6), torch.randint(3, (4, n))) for n in (1, 3, 4, 2, 5)]
    assert_trains_as_eager(tmp_path, model, batches, lambda b: loss(model(b[0]), b[1]), loss=loss)


def test_one_loader_with_persistent_workers_trains_and_validates(tmp_path):
    x, y = map(torch.cat, zip(*pairs(48), strict=True))
    loader = DataLoader(TensorDataset(x, y), BATCH, num_workers=1, persistent_workers=True)
    report = taper.train(linear(), loader, tmp_path / "out.pt2", val=loader)
    scores = torch.export.load(tmp_path / "out.pt2").module()(x)
    assert len(report.losses) == 12
    assert report["val_loss"] == pytest.approx(functional.cross_entropy(scores, y).item(), 1e-5)


def test_threads_export_at_once(tmp_path):
    model, batches = linear(), pairs()

    def losses(number):
        return taper.train(model, batches, tmp_path / f"{number}.pt2", loss=focal).losses

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(losses, range(3))) == [losses(3)] * 3


def test_slips_are_named_and_temporary_files_are_not(tmp_path):
    model, batches, output = linear(), pairs(), tmp_path / "out.pt2"
    with pytest.raises(TypeError, match="a batch is None"):
        taper.train(model, [*batches, *batches, None, *batches], output)
    with pytest.raises(TypeError, match=r"give CrossEntropyLoss\(\)"):
        taper.train(model, batches, output, loss=nn.CrossEntropyLoss)
    with pytest.raises(taper.Error, match=r"^the data: it has 3 items"):
        taper.train(model, [(x, y, y) for x, y in batches], output)
    with pytest.warns(taper.Note, match="left out: the loss: input"):
        taper.train(model, pairs(9), output, loss=lambda a, y: focal(a, y) / len(y))
    with pytest.warns(taper.Note, match="DataLoader"), pytest.raises(taper.Error):
        taper.train(model, TensorDataset(*batches[0]), output)


def test_a_plain_model_trains_without_a_note(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", taper.Note)
        report = taper.train(linear(), pairs(), tmp_path / "out.pt2")
    assert "steps" in report and "nothing" not in report


def test_a_function_takes_a_new_last_layer(tmp_path):
    def loss(scores, y):
        return functional.cross_entropy(scores, y, torch.arange(1.0, 6))

    report = taper.train(linear(), pairs(), tmp_path / "out.pt2", classes=5, loss=loss)
    assert len(report.losses) == 5 and taper.load(tmp_path / "out.pt2").outputs[0].shape[1] == 5


def test_a_loss_that_does_not_fit_is_refused_with_both_sides(tmp_path):
    model, output = linear(), tmp_path / "out.pt2"
    with pytest.raises(
        ValueError, match=r"(?s)target 'box'.*takes a, y, box.*\[4, 3\].*arr_1 \[4\]"
    ):
        taper.train(model, pairs(), output, loss=lambda a, y, box: a.sum())
    with pytest.raises(RuntimeError) as failed:
        taper.train(model, pairs(), output, loss=lambda a, y: (a - y).sum())
    assert "the model gives out0 [4, 3]" in failed.value.__notes__[-1]
    with pytest.raises(taper.Error, match="a loss is one float"):
        taper.train(model, pairs(), output, loss=lambda a, y: a.sum(1) * y)
    assert not list(tmp_path.iterdir())


def test_a_gradient_that_would_be_lost_is_refused(tmp_path):
    model, outside = linear(), nn.Parameter(torch.ones(3))
    holder = Contrastive()
    holder.scale = model[2].bias
    holder.forward = lambda a, y: (a * holder.scale).sum()
    for loss in (
        lambda a, y: focal(a, y) + model[0].weight.square().sum(),
        lambda a, y: focal(a, y) + sum(p.abs().sum() for p in model.parameters()),
        lambda a, y: focal(a * outside, y),
        holder,
    ):
        with pytest.raises(ValueError, match="not its own"):
            taper.train(model, pairs(), tmp_path / "out.pt2", loss=loss)


def test_validation_groups_and_the_report(tmp_path):
    model, data, val = linear(), pairs(), pairs(10)
    groups = {"0.*": {"lr": 0, "weight_decay": 0}}
    options = {"val": val, "epochs": 3, "keep_best": True, "metric": "accuracy"}
    report = taper.train(model, data, tmp_path / "<b>.pt2", param_groups=groups, **options)
    score = taper.evaluate(tmp_path / "<b>.pt2", val)
    assert score["samples"] == 10 and report["val_accuracy"] == score["accuracy"]
    assert report["val_loss"] == pytest.approx(score["loss"], rel=1e-5)
    state = torch.export.load(tmp_path / "<b>.pt2").state_dict
    assert torch.equal(state["0.weight"], model[0].weight)
    assert not torch.equal(state["2.weight"], model[2].weight)
    assert "validation" in repr(report) and "<svg" in report.html and "<b>" not in report.html
    assert html.escape(report.html) in report._repr_html_()


def test_evaluating_a_module_takes_its_eval_mode():
    model, x, y = convolutional(), torch.randn(9, 3, 8, 8), torch.randint(3, (9,))
    score = taper.evaluate(model, (x, y), batch=4)
    assert model.training
    assert score["loss"] == pytest.approx(functional.cross_entropy(model.eval()(x), y).item(), 1e-5)


def test_a_folder_of_pictures(tmp_path):
    model, folder = convolutional(), save_pictures(tmp_path / "pictures")
    options = {"mean": 0.5, "std": [0.25] * 3, "batch": 6}
    with pytest.raises(TypeError, match="give example="):
        taper.train(model, folder, tmp_path / "out.pt2", **options)
    example = torch.zeros(2, 3, 8, 8)
    taper.train(model, folder, tmp_path / "out.pt2", example=example, epochs=20, lr=0.02, **options)
    score = taper.evaluate(tmp_path / "out.pt2", folder)
    assert score["accuracy"] == 1 and score["classes"] == sorted(p.name for p in folder.iterdir())


def test_an_exception_in_the_data_keeps_the_work(tmp_path):
    model, batches = save(linear(), [torch.zeros(2, 6)], tmp_path / "model.pt2"), pairs()
    output = tmp_path / "out.pt2"

    def broken():
        yield from batches[:3]
        raise OSError("the disk has gone")

    with pytest.raises(OSError, match="disk") as failed:
        taper.train(model, broken(), output)
    assert "holds step 3" in failed.value.__notes__[0]
    assert len(taper.train(model, iter(batches), output, resume=True).losses) == 2
    taper.train(model, iter(batches), tmp_path / "unbroken.pt2")
    assert output.read_bytes() == (tmp_path / "unbroken.pt2").read_bytes()


@pytest.mark.parametrize("batches_itself", [False, True])
def test_a_distributed_sampler_hears_of_each_epoch(tmp_path, batches_itself):
    samples = TensorDataset(*map(torch.cat, zip(*pairs(), strict=True)))
    loader = DataLoader(samples, BATCH, sampler=DistributedSampler(samples, 1, 0))
    if batches_itself:
        loader = DataLoader(samples, None, sampler=loader.batch_sampler)
    losses = taper.train(linear(), loader, tmp_path / "out.pt2", epochs=2, lr=0).losses
    assert losses[:5] != losses[5:] and sum(losses[:5]) == pytest.approx(sum(losses[5:]), 1e-5)


def test_nothing_is_printed_but_a_bar_that_was_asked_for(tmp_path, capfd):
    taper.train(linear(), pairs(), tmp_path / "out.pt2")
    assert capfd.readouterr() == ("", "")
    taper.train(linear(), pairs(), tmp_path / "out.pt2", progress=True)
    printed = capfd.readouterr()
    assert not printed.out and "0/5" in printed.err and "epoch 1/1" in printed.err


def test_the_other_workflows_are_the_commands(tmp_path):
    model, x = linear(), torch.randn(4, 6)
    path = save(model, [x], tmp_path / "model.pt2")
    assert taper.inspect(path).json == helpers.taper_json("inspect", path)
    assert taper.inspect(model, example=x).text == helpers.taper("inspect", path).stdout
    assert taper.compile(model, tmp_path / "made", example=x, name="net")["name"] == "net"
    assert_close(taper.load(tmp_path / "made")(x), model(x))
    database = tmp_path / "tuning"
    assert taper.tune(model, example=x, seconds=0.1, tuning=database)["database"] == str(database)
    assert taper.bench(path, example=x, runs=3)["runs"] == 3
    assert taper.verify(path, example={"x": x}).json == taper.verify(path, example=(x,)).json
    assert taper.run(path, example=x)["outputs"][0]["shape"] == [4, 3]
    assert taper.devices().json == helpers.taper_json("devices") and taper.ranks() == (0, 1)
    with pytest.raises(taper.Error, match="optimizer goes with training"):
        taper.tune(path, optimizer="sgd")


SHARES = """if True:
    import sys, numpy, taper
    x = numpy.random.default_rng(0).normal(size=(24, 6)).astype("f4")
    y, (rank, count) = x[:, :3].argmax(1), taper.ranks()
    own = [(a[rank::count], b[rank::count]) for a, b in zip(numpy.split(x, 3), numpy.split(y, 3))]
    for name, data, options in ("arrays", (x, y), {"batch": 8, "shuffle": False}), ("own", own, {}):
        output = f"{sys.argv[2]}/{name}{count}.pt2"
        report = taper.train(sys.argv[1], data, output, optimizer="sgd", lr=0.1, **options)
        assert report["ranks"] == count and len(report.losses) == 3
"""


def test_copies_under_mpirun_share_their_work(tmp_path):
    path = save(linear(), [torch.randn(4, 6)], tmp_path / "model.pt2")
    for count in (1, 2):
        finish(start([[sys.executable, "-c", SHARES, path, tmp_path]] * count, WITH_PACKAGE))
    alone = torch.export.load(tmp_path / "arrays1.pt2").state_dict
    for name in ("arrays2", "own2"):
        for key, value in torch.export.load(tmp_path / f"{name}.pt2").state_dict.items():
            assert_close(value, alone[key], 1e-5, key)


def test_the_example_that_fine_tunes_on_a_custom_loss(tmp_path, monkeypatch, capsys):
    script, folder = ROOT / "examples" / "fine_tune.py", save_pictures(tmp_path / "pictures")
    arguments = script, folder, folder, tmp_path / "tuned.pt2", "--size", 64
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    runpy.run_path(str(script), run_name="__main__")
    assert "wrote" in capsys.readouterr().out
    assert taper.evaluate(tmp_path / "tuned.pt2", folder)["accuracy"] == 1
