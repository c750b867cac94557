"""Where a field is set and where it is held, with the velocities that it should have there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..constraints.constraint import Constraint
from ..fields import Field
from ..fields.stepping import Stepping

# The points at which the residual is measured.
PROBES = 1536
# Residuals count relative to the local speed, since phase is lost where the state creeps. This
# share of the typical speed is added to the local one.
CREEP = 0.05
# The field is held at this many points or more, scattered by this share of the spread, since
# orbits pass beside the given states.
LEAST_HELD = 1024
HELD_SCATTER = 0.05


class Targets:
    """Draws states and their target velocities, in the field's dtype and on its device."""

    def __init__(
        self,
        field: Field,
        constraints: Sequence[Constraint],
        held: Tensor,
        stepping: Stepping | None,
    ) -> None:
        self.field, self.constraints, self.stepping = field, constraints, stepping
        self.step = stepping.size if stepping else None
        self.generator = torch.Generator().manual_seed(0)
        # The smallest torus sets the unit, so that none is fitted less well than it would be alone.
        smallest = min(constraints, key=lambda one: float(one.unit.norm()))
        self.unit, self.speed = field.native(smallest.unit), smallest.speed
        if len(held):
            held = held[torch.arange(max(LEAST_HELD, len(held))) % len(held)]
            scatter = torch.randn(held.shape, generator=self.generator)
            held = held + HELD_SCATTER * smallest.unit / len(self.unit) ** 0.5 * scatter
        held = field.native(held)
        velocities = field(held) if len(held) else held
        finite = velocities.isfinite().all(1)
        self._held = held[finite], velocities[finite]

    def draw(
        self, count: int, depth: float, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Points of all the constraints, within this share of their radius."""
        share, generator = count // len(self.constraints), generator or self.generator
        drawn = [one.draw(share, generator, depth, self.step) for one in self.constraints]
        return self.allow_for_steps(*map(torch.cat, zip(*drawn, strict=True)))

    def held(self, count: int) -> tuple[Tensor, ...]:
        """Up to so many points at which the field is to stay as it was."""
        return self.pick(self._held, count)

    def pick(self, points: tuple[Tensor, ...], count: int) -> tuple[Tensor, ...]:
        picks = torch.randperm(len(points[0]), generator=self.generator)[:count]
        return tuple(part[picks] for part in points)

    def residual(self, depth: float = 1.0) -> float:
        """The field's distance from the targets, over the speed, always at the same points."""
        states, velocities = self.draw(PROBES, depth, torch.Generator().manual_seed(1))
        residuals = (self.field(states) - velocities) / self.unit
        return float(residuals.square().sum(1).mean().sqrt()) / self.speed

    def importance(self, velocities: Tensor) -> Tensor:
        """What to multiply the residuals at these velocities by, channel by channel."""
        speeds = (velocities / self.unit).norm(dim=-1, keepdim=True) / self.speed
        return 1 / (self.unit * (speeds + CREEP))

    def allow_for_steps(self, states: Tensor, velocities: Tensor) -> tuple[Tensor, Tensor]:
        """From the mean velocities of steps to targets for the field as it now is."""
        field, stepping = self.field, self.stepping
        states, velocities = field.native(states), field.native(velocities)
        if stepping is None:
            return states, velocities
        # What the step misses is made up where the solver reads the field most: halfway along.
        misses = (self.field.advance(states, stepping) - states) / stepping.size - velocities
        if stepping.solver != "euler":
            states = states + stepping.size / 4 * (self.field(states) + velocities)
        return states, self.field(states) - misses
