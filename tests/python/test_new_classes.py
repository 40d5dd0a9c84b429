"""`--classes N` gives a model a fresh last layer, or says why it cannot."""

import pytest
import torch
from torch import nn

from helpers import export, in_both_forms
from round_trips import assert_acts_as, assert_sound_metas, train_a_step


class Ending(nn.Module):
    """A body, a head, and `end(self, scores, features)`."""

    def __init__(self, head, end, **others):
        super().__init__()
        self.body, self.head, self.end = nn.Linear(4, 4), head, end
        for name, other in others.items():
            setattr(self, name, other)

    def forward(self, x):
        features = self.body(x).tanh()
        return self.end(self, self.head(features), features)


class Transposed(nn.Module):
    """Its weight is [inputs, outputs], under names of its own."""

    def __init__(self, classes):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(4, classes)), nn.Parameter(torch.randn(classes))

    def forward(self, x):
        return x @ self.w + self.b


class InSubgraph(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return super().forward(x)


def as_is(model, scores, features):
    return scores


def at_chosen_tokens(model, scores, features):
    return scores[torch.arange(scores.shape[0]), torch.arange(scores.shape[0]) % 2]


def with_more(model, scores, features):
    return scores.softmax(-1), scores.argmax(-1), features, model.task(features)


def with_auxiliary(model, scores, features):
    return {"out": scores, "aux": model.aux_head(features)}


def under_two_names(classes):
    head = nn.Linear(4, classes)
    return Ending(head, as_is, alias=head)


# Every axis has the extent 4 at first, so that taking one for another shows.
MODELS = {
    "linear": lambda n: Ending(nn.Linear(4, n), as_is),
    "no_bias": lambda n: Ending(nn.Linear(4, n, bias=False), as_is),
    "own_parameters": lambda n: Ending(Transposed(n), as_is),
    "two_names": under_two_names,
    "conv": lambda n: Ending(nn.Conv1d(4, n, 1), lambda _, y, __: y.mean(2)),
    "conv_transpose": lambda n: Ending(nn.ConvTranspose1d(4, n, 2), as_is),
    "moved": lambda n: Ending(nn.Linear(4, n), lambda _, y, __: y.transpose(1, 2).sum(2) / 2),
    "last_token": lambda n: Ending(nn.Linear(4, n), lambda _, y, __: y[:, -1]),
    "indexed": lambda n: Ending(nn.Linear(4, n), at_chosen_tokens),
    "autocast": lambda n: Ending(InSubgraph(4, n), as_is),
    "summed": lambda n: Ending(nn.Linear(4, n), lambda m, y, x: y + m.b(x), b=nn.Linear(4, n)),
    "more_outputs": lambda n: Ending(nn.Linear(4, n), with_more, task=nn.Linear(4, 4)),
    "standardized": lambda n: Ending(nn.Linear(4, n), lambda _, y, __: y / y.std(-1, keepdim=True)),
    "viewed": lambda n: Ending(nn.Linear(4, n), lambda _, y, __: y.view(-1, 2, 2, y.shape[-1])),
    "auxiliary": lambda n: Ending(
        nn.Linear(4, n), with_auxiliary, aux_head=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, n))
    ),
}
QUICK = [(name, "decomposed" if index % 2 else "plain") for index, name in enumerate(MODELS)]


@in_both_forms(MODELS, QUICK, seconds=lambda name: 10)
def test_acts_as_a_module_with_that_many_classes(tmp_path, name, decomposed):
    old, new, x = MODELS[name](4), MODELS[name](6), torch.randn(4, 4, 4)
    source = export(old, x, tmp_path / "model.pt2", decomposed, ({0: torch.export.Dim.DYNAMIC},))
    written = tmp_path / "written.pt2"
    notes = train_a_step(source, written, new, x, "--classes", 6, "--lr", 0).stderr
    assert "it is new, with 6 outputs in place of 4" in notes
    assert ("is not trained" in notes) == (name == "auxiliary")
    program = assert_acts_as(written, new, x, torch.randn(3, 4, 4))
    assert_sound_metas(program, x)
    for key, value in old.state_dict().items():
        if value.shape == program.state_dict[key].shape:
            assert torch.equal(program.state_dict[key], value)


@pytest.mark.parametrize(("name", "before"), [("linear", 1), ("conv", 200), ("conv_transpose", 4)])
def test_the_layer_is_the_one_that_pytorch_makes_from_the_seed(tmp_path, name, before):
    x, new = torch.randn(4, 4, 4), MODELS[name](200)
    source = export(MODELS[name](before), x, tmp_path / "model.pt2")
    train_a_step(source, tmp_path / "new.pt2", new, x, "--classes", 200, "--seed", 5, "--lr", 0)
    torch.manual_seed(5)
    new.head.reset_parameters()
    state = torch.export.load(tmp_path / "new.pt2").state_dict
    for key, value in new.head.state_dict().items():
        torch.testing.assert_close(state[f"head.{key}"], value, rtol=0, atol=1e-7)


def test_a_checkpoint_takes_it_for_the_module_that_has_those_classes(tmp_path):
    """A release's checkpoints know a model by its weights and calls, with the new size in views."""
    x, new, written = torch.randn(4, 4, 4), MODELS["viewed"](6), tmp_path / "new.pt2"
    flags = ("--lr", 0, "--checkpoint", tmp_path / "state")
    source = export(MODELS["viewed"](4), x, tmp_path / "model.pt2")
    train_a_step(source, written, new, x, "--classes", 6, *flags)
    new.load_state_dict(torch.export.load(written).state_dict)
    train_a_step(export(new, x, source), written, new, x, *flags, "--resume")


def tied():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    model[1].weight = model[0].weight
    return model


def ending_in(end, **others):
    return lambda: Ending(nn.Linear(4, 4), end, **others)


COUNTS_ON = "what follows 'head' counts on its 4 outputs"
REFUSED = {
    "tied": (tied, "is also that of the embedding '0'"),
    "no_layer": (lambda: nn.LayerNorm(4), "no linear or convolution layer makes the first output"),
    "rnn": (lambda: nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 4)), "comes from layer '1', which"),
    "norm": (ending_in(lambda m, y, _: m.norm(y), norm=nn.LayerNorm(4)), COUNTS_ON),
    "split": (ending_in(lambda _, y, __: y.view(4, 4, 2, 2)), COUNTS_ON),
    "merged": (ending_in(lambda _, y, __: y.flatten(1)), COUNTS_ON),
    "sliced": (ending_in(lambda _, y, __: y[..., :2]), COUNTS_ON),
    "constant": (ending_in(lambda _, y, __: y * torch.arange(4)), COUNTS_ON),
    "grouped": (lambda: Ending(nn.Conv1d(4, 4, 1, groups=2), as_is), "is a grouped convolution"),
    "computed": (
        lambda: Ending(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), as_is),
        "does not take a parameter as its weight",
    ),
}


@pytest.mark.parametrize(("name", "classes"), [(name, 6) for name in REFUSED] + [("norm", 4)])
def test_refusals(tmp_path, name, classes):
    make, words = REFUSED[name]
    model, x = make(), torch.randint(9, (4, 4)) if name == "tied" else torch.randn(4, 4, 4)
    source = export(model, x, tmp_path / "model.pt2")
    result = train_a_step(source, tmp_path / "new.pt2", model, x, "--classes", classes, status=1)
    assert f"model.pt2: it cannot be given {classes} classes: " in result.stderr
    assert words in result.stderr
    assert not (tmp_path / "new.pt2").exists()
