"""The GPU check's models, in plain PyTorch with random weights: a bare machine has no others."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TITLES = {
    "resnet50": "ResNet-50, batch 1",
    "bert": "BERT-base, 128 tokens",
    "lstm": "LSTM 2x512, 8x128 steps",
    "qat": "ResNet-18 QAT step, batch 32",
    "product": "A product of 4,096 cubed",
    "attention": "Causal attention, 4x16x2,048x64",
}
# The last two models are float16 themselves, so that nothing but their one kernel is timed.
PRECISIONS = {"qat": ["fp32", "tf32"], "product": ["half"], "attention": ["half"]}
CLASSES = 1000


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [*convolution(inputs, width, 1), nn.ReLU()]
            layers += [*convolution(width, width, 3, stride), nn.ReLU()]
            layers += convolution(width, self.outputs, 1)
        else:
            layers = [*convolution(inputs, width, 3, stride), nn.ReLU()]
            layers += convolution(width, width, 3)
        # Left at 1, a random net this deep turns rounding errors into large ones.
        nn.init.constant_(layers[-1].get_parameter("weight"), 0.25)
        self.body, self.relu = nn.Sequential(*layers), nn.ReLU()
        same = stride == 1 and inputs == self.outputs
        self.shortcut = (
            None if same else nn.Sequential(*convolution(inputs, self.outputs, 1, stride))
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.body(x) + (x if self.shortcut is None else self.shortcut(x)))


def resnet(depths: tuple[int, ...], width: int, bottleneck: bool, side: int) -> nn.Module:
    """With the norms' statistics measured, so that activations keep their size."""
    layers, inputs = [*convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block = Block(inputs, width << stage, 2 if stage and not index else 1, bottleneck)
            layers.append(block)
            inputs = block.outputs
    model = nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES)
    )
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(2, 3, side, side))
    for norm in norms:
        norm.momentum = 0.1
    return model


class BertLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(2, (-1, 64)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.output(attended))
        return self.second_norm(x + self.narrow(F.gelu(self.widen(x))))


class Bert(nn.Module):
    def __init__(self, words: int, width: int, depth: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width, 1e-12)
        self.layers = nn.ModuleList(BertLayer(width) for _ in range(depth))

    def forward(self, words: Tensor, mask: Tensor) -> Tensor:
        x = self.norm(self.words(words) + self.places.weight[: words.shape[1]])
        for layer in self.layers:
            x = layer(x, mask[:, None, None, :] != 0)
        return x


class Lstm(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, width, num_layers=2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0]


class Attention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def precisions_of(name: str) -> list[str]:
    return PRECISIONS.get(name, ["fp32", "fp16"])


def make(name: str, small: bool) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """A model and its inputs, the same in every process. Those of "qat" end with the labels."""
    torch.manual_seed(0)
    side = 16 if small else 224
    if name == "resnet50":
        model = resnet((1, 1), 8, True, side) if small else resnet((3, 4, 6, 3), 64, True, side)
        return model.eval(), (torch.randn(1, 3, side, side),)
    if name == "bert":
        words, length = (100, 16) if small else (30522, 128)
        model = Bert(words, 64, 1) if small else Bert(words, 768, 12)
        mask = (torch.arange(length) < length - 5).long()[None]
        return model.eval(), (torch.randint(words, (1, length)), mask)
    if name == "lstm":
        steps, inputs = (6, 16) if small else (128, 256)
        return Lstm(inputs, 2 * inputs).eval(), (torch.randn(8, steps, inputs),)
    if name == "product":
        size = 64 if small else 4096
        return nn.Linear(size, size, bias=False).half().eval(), (torch.randn(size, size).half(),)
    if name == "attention":
        shape = (1, 2, 32, 16) if small else (4, 16, 2048, 64)
        return Attention().eval(), tuple(torch.randn(shape).half() for _ in range(3))
    batch = 4 if small else 32
    model = resnet((1,), 8, False, side) if small else resnet((2, 2, 2, 2), 64, False, side)
    return model.train(), (torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,)))
