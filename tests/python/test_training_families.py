"""Real architectures take one step as PyTorch does, at another batch than the exported one."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional
from torchvision import models

from helpers import export, in_both_forms, randomize_norms, tensors_in
from test_gradients import train
from test_writing_families import FAMILIES as WHOLE
from test_writing_families import from_transformers

RATE = 2.0**20  # so that the least gradient shows in a float32 parameter


def pictures(make, size=32):
    return lambda classes: (make(num_classes=classes), torch.randn(2, 3, size, size))


def densenet(**options):
    return models.DenseNet(4, (2, 2), 8, **options)


def shufflenet(**options):
    return models.ShuffleNetV2([2, 1, 1], [8, 12, 20, 24, 32], **options)


def swin(**options):
    return models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [3, 3], **options)


class Translator(nn.Module):
    def __init__(self, classes):
        super().__init__()
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=classes, use_cache=False, **sizes)
        self.model = transformers.T5ForConditionalGeneration(config)

    def forward(self, tokens):
        return self.model(tokens, tokens != 0, tokens.flip(1)).logits


class Segmenter(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.low = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.Hardswish())
        self.high = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 12, 3, 1, 2, 2), nn.LeakyReLU())
        self.head = models.segmentation.lraspp.LRASPPHead(8, 12, 6, 16)
        self.up = nn.ConvTranspose2d(6, num_classes, 4, 2, 1)

    def forward(self, x):
        low = self.low(x)
        return self.up(self.head({"low": low, "high": self.high(low)}))


FAMILIES = {
    **{name: make for name, make in WHOLE.items() if name.startswith("timm")},
    **{name: WHOLE[name] for name in ("bert", "gpt2", "tagger")},
    "llama": from_transformers("llama", "CausalLM", num_key_value_heads=1),
    "t5": lambda classes: (Translator(classes), torch.randint(classes, (2, 6))),
    "densenet": pictures(densenet),
    "shufflenet": pictures(shufflenet, 64),
    "swin": pictures(swin),
    "segmenter": pictures(Segmenter, 20),
}
ANY_LENGTH = {"bert", "gpt2", "llama", "t5"}


def without_draws(model):
    for layer in model.modules():
        for name in ("p", "drop_prob", "drop_rate", "dropout", "attention_dropout"):
            if isinstance(getattr(layer, name, None), float):
                setattr(layer, name, 0.0)
    return model


def stepped(model, x, y):
    """The state after a step, in float64."""
    model = copy.deepcopy(model).to(x.dtype if x.is_floating_point() else torch.float64)
    logits = tensors_in(model(x))[0]
    functional.cross_entropy(logits.mT if logits.dim() == 3 else logits, y).backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return model.state_dict()


@in_both_forms(
    FAMILIES,
    [("densenet", "plain"), ("segmenter", "decomposed"), ("llama", "plain")],
    seconds=lambda name: 15,
)
def test_one_step(tmp_path, name, decomposed):
    model, example = FAMILIES[name](7)
    without_draws(randomize_norms(model)).train()
    shapes = (
        ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.AUTO},) if name in ANY_LENGTH else None
    )
    path = export(model, example, tmp_path / "model.pt2", decomposed, shapes)
    rows = len(example) if name == "tagger" and decomposed else 5  # an unrolled RNN pins its batch
    if example.is_floating_point():
        x = torch.randn(rows, *example.shape[1:])
    else:
        x = torch.randint(7, (rows, 9 if shapes else example.shape[1]))
    logits = tensors_in(copy.deepcopy(model)(x))[0]
    y = torch.randint(7, logits.select(-1 if logits.dim() == 3 else 1, 0).shape)

    flags = ("--steps", 1, "--batch", rows, "--resize", "--optimizer", "sgd", "--lr", RATE)
    actual, before = train(tmp_path, path, x, y, *flags), model.state_dict()
    expected = stepped(model, x.double() if x.is_floating_point() else x, y)
    assert actual.keys() == expected.keys()
    changes = {key: (expected[key] - before[key]).double().norm() for key in before}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    noise = 1e-6 * max(changes[key] for key in parameters)  # a bias before a norm has no more
    for key, value in expected.items():
        error = (actual[key].double() - value).norm()
        assert error <= 1e-4 * changes[key] + (noise if key in parameters else 0), key
