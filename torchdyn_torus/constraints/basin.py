"""The part of a torus's basin that recordings pass through, and the velocities there."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..fields import runge_kutta
from ..fields.forcing import CLOCK
from .orbits import exact_stepping
from .tube import Tube

# Orbits from the recordings' first states, and the states that are kept of each.
ORBITS = 1024
STOPS = 12
# The time for which those orbits run, in units of 1/γ.
DECAYS = 2.0
# First states are jittered by this share of their distance from the torus, up to a limit.
JITTER = 0.7
MAX_JITTER = 0.2
# The share of the points that is drawn from the tube, where forecasts spend their time.
TUBE_SHARE = 0.35


class Basin(Tube):
    """The `Constraint` that copies a fitted field, on orbits like the recorded ones and in a tube.

    Args:
        source: The fitted field.
        starts: The recordings' first states.
        tube: The arguments of the `Tube` that their orbits end in, with the measured rate.
    """

    imposed = False

    def __init__(self, source: Callable[[Tensor], Tensor], starts: Tensor, *tube: Any) -> None:
        super().__init__(*tube)
        self.source = source
        self._fine = 2 * exact_stepping(self.torus).size
        generator = torch.Generator().manual_seed(0)
        sizes = (JITTER * self.distance(starts).median()).clamp(max=MAX_JITTER) * self.torus.scale
        if self.forced:
            sizes[-CLOCK:] = 0
        x = starts[torch.arange(max(ORBITS, len(starts))) % len(starts)]
        path = [x + sizes * torch.randn(x.shape, generator=generator)]
        # The stops crowd at the start, since orbits are furthest apart there.
        for gap in (DECAYS / self.rate * torch.linspace(0, 1, STOPS).square()).diff().tolist():
            path.append(self._flow(path[-1], gap))
        first, last = self.distance(path[0]), self.distance(path[-1])
        # A jittered orbit may leave the data, where the fitted field knows nothing.
        orbits = torch.stack(path, 1)[last < 2 * first.max()].flatten(0, 1)
        inside = super().draw(
            round(TUBE_SHARE / (1 - TUBE_SHARE) * len(orbits)), generator, 1, None
        )
        self._states, self._inner = torch.cat([inside[0], orbits]), len(inside[0])
        self._targets_by_step: dict[float | None, Tensor] = {None: source(self._states)}

    def draw(
        self, count: int, generator: torch.Generator, depth: float, step: float | None
    ) -> tuple[Tensor, Tensor]:
        """States and their velocities. The lower the `depth`, the more of them are in the tube."""
        if step is not None and step not in self._targets_by_step:
            self._targets_by_step[step] = (self._flow(self._states, step) - self._states) / step
        reach = self._inner + round(depth**2 * (len(self._states) - self._inner))
        picks = torch.randint(reach, (count,), generator=generator)
        return self._states[picks], self._targets_by_step[step][picks]

    def _flow(self, x: Tensor, duration: float) -> Tensor:
        count = math.ceil(duration / self._fine)
        return runge_kutta(self.source, x, duration / count, count)
