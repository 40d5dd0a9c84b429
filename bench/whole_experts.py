"""A small mixture of experts, routed as Mixtral is: each token goes to its two best."""

import torch
from torch import nn


class Experts(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(count)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, chosen = self.router(x).softmax(-1).topk(2)
        y = x
        for index, expert in enumerate(self.experts):
            tokens, places = torch.where(chosen == index)
            shares = expert(x[tokens]) * weights[tokens, places, None]
            y = y.index_put((tokens,), shares, accumulate=True)
        return y


def mixture() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    return nn.Sequential(*(Experts(8, 256) for _ in range(4))).eval(), (torch.randn(128, 256),)
