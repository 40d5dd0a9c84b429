"""Trains the demo's classifier on Fashion-MNIST, and writes it with its pictures and labels.

The data is Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

LABELS = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split()  # noqa: SIM905
BATCH = 64
PICTURES = 5


def convolve(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """Widen, filter each channel, narrow; add the input if the shape is unchanged."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 2 * inputs
        self.widen = convolve(inputs, wide, 1)
        self.depthwise = convolve(wide, wide, 3, stride, groups=wide)
        self.narrow = convolve(wide, outputs, 1)
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = nn.functional.relu6(self.widen(x))
        y = self.narrow(nn.functional.relu6(self.depthwise(y)))
        return x + y if self.residual else y


class Classifier(nn.Module):
    """From grey 28x28 pictures with values from 0 to 1 to the logits of ten classes."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = convolve(1, 16, 3, stride=2)
        self.blocks = nn.Sequential(
            Block(16, 16, 1), Block(16, 32, 2), Block(32, 32, 1), Block(32, 48, 2), Block(48, 48, 1)
        )
        self.head = convolve(48, 96, 1)
        self.classes = nn.Linear(96, len(LABELS))

    def forward(self, pictures: Tensor) -> Tensor:
        x = self.blocks(nn.functional.relu6(self.stem(pictures)))
        return self.classes(nn.functional.relu6(self.head(x)).mean((2, 3)))


def read_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header_bytes: int) -> Tensor:
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header_bytes))

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def train(model: nn.Module, pictures: Tensor, labels: Tensor, epochs: int) -> None:
    steps = len(labels) // BATCH
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * steps)
    model.train()
    for epoch in range(epochs):
        total = 0.0
        for batch in torch.randperm(len(labels))[: steps * BATCH].view(steps, BATCH):
            loss = nn.functional.cross_entropy(model(pictures[batch] / 255), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch + 1}: loss {total / steps:.3f}", flush=True)
    model.eval()


def export(model: nn.Module, path: Path) -> None:
    batch = torch.export.Dim("batch")
    program = torch.export.export(model, (torch.zeros(2, 1, 28, 28),), dynamic_shapes=({0: batch},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of the machine that exported
    torch.export.save(program, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Classifier()
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    train(model, *read_split(options.data, "train"), options.epochs)
    model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    export(model, options.output / "model.pt2")

    pictures, labels = read_split(options.data, "t10k")
    with torch.no_grad():
        guesses = torch.cat([model(batch / 255).argmax(1) for batch in pictures.split(250)])
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"{parameters} parameters, test accuracy {(guesses == labels).float().mean():.4f}")

    # The samples are the test set's first pictures of distinct classes, right or wrong.
    for label in list(dict.fromkeys(labels.tolist()))[:PICTURES]:
        picture = pictures[labels == label][0, 0]
        Image.fromarray(picture.numpy()).save(options.output / f"{LABELS[label]}.png")
    (options.output / "labels.txt").write_text("".join(f"{label}\n" for label in LABELS))


if __name__ == "__main__":
    main()
