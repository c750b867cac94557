"""The part of a torus's basin that recordings pass through, and a law's velocities there."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..fields.adapter import runge_kutta
from ..fields.forcing import CLOCK
from .orbits import exact_stepping
from .tube import Tube

# Orbits from the recordings' first states, and the states that are kept of each.
ORBITS = 1024
STOPS = 12
# They run for this many times 1/γ.
DECAYS = 2.0
# Those first states are jittered by this share of their distance from the torus, up to a limit.
JITTER = 0.7
MAX_JITTER = 0.2
# The share of the points that is drawn from the tube, where forecasts spend their time.
TUBE_SHARE = 0.35


class Basin:
    """Sets a field to a law: on orbits like the recorded ones, and in the tube that they end in."""

    def __init__(self, tube: Tube, law: Callable[[Tensor], Tensor], starts: Tensor) -> None:
        self.law = law
        self.unit, self.speed = tube.unit, tube.speed
        self._fine = 2 * exact_stepping(tube.torus).size
        generator = torch.Generator().manual_seed(0)
        sizes = (JITTER * tube.torus.distance(starts).median()).clamp(
            max=MAX_JITTER
        ) * tube.torus.scale
        if tube.forced:
            sizes[-CLOCK:] = 0
        x = starts[torch.arange(max(ORBITS, len(starts))) % len(starts)]
        path = [x + sizes * torch.randn(x.shape, generator=generator)]
        # The stops crowd at the start, since orbits are furthest apart there.
        for gap in (DECAYS / tube.rate * torch.linspace(0, 1, STOPS).square()).diff().tolist():
            path.append(self._flow(path[-1], gap))
        first, last = tube.torus.distance(path[0]), tube.torus.distance(path[-1])
        # A jittered orbit may leave the data, where the law knows nothing.
        orbits = torch.stack(path, 1)[last < 2 * first.max()].flatten(0, 1)
        inside = tube.draw(round(TUBE_SHARE / (1 - TUBE_SHARE) * len(orbits)), generator, 1, None)
        self._states, self._inner = torch.cat([inside[0], orbits]), len(inside[0])
        self._velocities: dict[float | None, Tensor] = {None: law(self._states)}

    def draw(
        self, count: int, generator: torch.Generator, depth: float, step: float | None
    ) -> tuple[Tensor, Tensor]:
        """States and their velocities. The lower the `depth`, the more of them are in the tube."""
        if step is not None and step not in self._velocities:
            self._velocities[step] = (self._flow(self._states, step) - self._states) / step
        reach = self._inner + round(depth**2 * (len(self._states) - self._inner))
        picks = torch.randint(reach, (count,), generator=generator)
        return self._states[picks], self._velocities[step][picks]

    def _flow(self, x: Tensor, duration: float) -> Tensor:
        count = math.ceil(duration / self._fine)
        return runge_kutta(self.law, x, duration / count, count)
