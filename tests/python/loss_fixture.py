"""The loss in tests/fixtures/loss.pt2, for the C tests. Run this file to write it."""

import torch
from torch import nn

from layouts import write_fixture


class ScaledError(nn.Module):
    """Has a parameter and two targets."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, scores, target, weight):
        return ((self.scale * scores - target) ** 2 * weight[:, None]).mean()


if __name__ == "__main__":
    write_fixture("loss.pt2", ScaledError(), (torch.zeros(8, 3), torch.zeros(8, 3), torch.ones(8)))
