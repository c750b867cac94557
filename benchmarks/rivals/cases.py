"""The systems of the comparison, each with its noise.

The last four were held out: the package was never run on them while it was developed.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from systems import COUPLED, SYSTEMS, System, record

RECORDINGS = 64
# Ten times as long as a training recording, so that a rival's tuning sees drift and blow-up.
VALIDATION_SAMPLES = 201
# Added to a seed, so that no validation recording is also a training recording.
VALIDATION_SEED = 1000


def clocks(x: Tensor) -> Tensor:
    """Two pendulums, each kept going by an escapement, and joined by a spring."""
    angles, speeds = x[..., ::2], x[..., 1::2]
    gravity = x.new_tensor([2.0, 5.5]) * angles.sin()
    spring = 0.25 * (angles.flip(-1) - angles).sin()
    forces = 1.2 * (2 * speeds).tanh() - 0.9 * speeds - gravity + spring
    return torch.stack([speeds, forces], -1).flatten(-2)


def predators(x: Tensor) -> Tensor:
    """Two Rosenzweig–MacArthur food chains whose prey compete, in logarithms of the numbers."""
    prey, hunters = x[..., ::2].exp(), x[..., 1::2].exp()
    growth = 1 - (prey + 0.04 * prey.flip(-1)) / 3.8 - hunters / (1 + prey)
    survival = 2 * prey / (1 + prey) - 1
    return (x.new_tensor([[2.6], [4.3]]) * torch.stack([growth, survival], -1)).flatten(-2)


def neurons(x: Tensor) -> Tensor:
    """Three pairs of an excitatory and an inhibitory population, which excite in a ring."""
    excited, inhibited = x[..., ::2].tanh(), x[..., 1::2].tanh()
    loop = x.new_tensor([1.9, 2.9, 4.1])
    drives = [
        1.6 * excited - loop * inhibited + 0.15 * excited.roll(1, -1),
        1.6 * inhibited + loop * excited,
    ]
    return torch.stack(drives, -1).flatten(-2) - x


def cable(x: Tensor) -> Tensor:
    """A ring of 28 saturating cells, driven by the two clocks: a curved torus in 32 dimensions."""
    drivers, cells = x[..., :4], x[..., 4:]
    places = torch.arange(28, dtype=x.dtype)
    weights = (torch.outer(x.new_tensor([1, 3, 5, 8]), places) * math.tau / 28 + places**2).cos()
    inputs = drivers @ weights + 0.4 * (cells.roll(1, -1) - cells.roll(-1, -1))
    return torch.cat([clocks(drivers), 3 * (1.5 * inputs.tanh() - cells)], -1)


@dataclass(frozen=True)
class Case:
    """A system with its base frequencies, and the noise of its recordings in spreads."""

    system: System
    noise: float
    held_out: bool = False

    @property
    def dim(self) -> int:
        return len(self.system.frequencies)

    def training(self, seed: int, count: int = RECORDINGS) -> tuple[Tensor, Tensor]:
        return record(self.system, count, noise=self.noise, seed=seed)

    def validation(self, seed: int) -> Tensor:
        seed += VALIDATION_SEED
        return record(self.system, 16, VALIDATION_SAMPLES, self.noise, seed=seed)[1].double()


# The frequencies only tell `phase_drift` where to listen. No method is given them.
CASES = {
    "coupled van der Pol": Case(replace(COUPLED, frequencies=(1.1694, 1.8672)), 0.0),
    "relaxation": Case(replace(SYSTEMS["relaxation"], frequencies=(0.7092,)), 0.02),
    "three rotors": Case(SYSTEMS["three rotors"], 0.05),
    "warped rotors": Case(SYSTEMS["warped rotors"], 0.1),
    "clocks": Case(System(clocks, (0,) * 4, (1.3310, 2.2947)), 0.01, held_out=True),
    "predators": Case(System(predators, (0,) * 4, (1.2969, 2.1433)), 0.1, held_out=True),
    "neurons": Case(System(neurons, (0,) * 6, (1.1493, 1.7629, 2.5009)), 0.02, held_out=True),
    "cable": Case(System(cable, (0,) * 32, (1.3310, 2.2947)), 0.05, held_out=True),
}
