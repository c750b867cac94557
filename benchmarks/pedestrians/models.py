"""The paper's models, with its parameter counts, and two that it lacks."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from torchdyn_torus import WFB

from .tracks import OBSERVED, PREDICTED

CHANNELS = 128


def decoder(inputs: int, width: int | None) -> nn.Sequential:
    """Three hidden layers of this width, or none."""
    sizes = [inputs] + [width] * 3 if width else [inputs]
    hidden = [part for a, b in pairwise(sizes) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], 2 * PREDICTED), nn.Unflatten(1, (-1, 2)))


class FeedForward(nn.Module):
    def __init__(self, features: int, width: int = 256, timed: bool = False) -> None:
        super().__init__()
        self.timed, self.decoder = timed, decoder(OBSERVED * (features + timed), width)

    def forward(self, x: Tensor, dt: Tensor) -> Tensor:
        return self.decoder((torch.cat([x, dt[..., None]], -1) if self.timed else x).flatten(1))


class Wave(nn.Module):
    def __init__(self, features: int, width: int | None = 256, **correction) -> None:
        super().__init__()
        self.layer = WFB(features, CHANNELS, **correction)
        self.decoder = decoder(OBSERVED * CHANNELS, width)

    def forward(self, x: Tensor, dt: Tensor) -> Tensor:
        return self.decoder(self.layer(x, dt).flatten(1))


class Recurrent(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.gru = nn.GRU(features + 1, CHANNELS, batch_first=True)
        self.decoder = decoder(CHANNELS, 256)

    def forward(self, x: Tensor, dt: Tensor) -> Tensor:
        return self.decoder(self.gru(torch.cat([x, dt[..., None]], -1))[1][0])
