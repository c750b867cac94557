"""Stochastic Gauss–Newton steps that move a field's weights towards its targets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...fields import Field
from ...stepping import Stepping
from .basin import Basin
from .kernel import Kernel, Rows
from .tube import Tube

# Points in the tube, and points held outside it, in a step. Each gives one row of J.
ROWS = 384
HELD_ROWS = 96
# The share of a Gauss–Newton step that is taken, and of the last step that is repeated.
LENGTH = 0.5
MOMENTUM = 0.5
# Over this last share of a run the steps shrink to nothing, which averages out their scatter.
COOLING = 0.3
# Levenberg–Marquardt damping, as a share of the Gram matrix's mean diagonal.
LEAST_DAMPING = 1e-4
FIRST_DAMPING = 1e-2
MOST_DAMPING = 1e3
# Held points give way to the tube: they are damped by this share.
HELD_DAMPING = 1e-3
# Misses count relative to the local speed, since phase is lost where the state creeps. This share
# of the typical speed is added to it.
CREEP = 0.05
# The field is held at this many points or more, scattered by this share of the spread, since
# orbits pass beside the given states.
LEAST_HELD = 1024
HELD_SCATTER = 0.05


class Descent:
    """Each step solves (JJᵀ + μI) a = r and moves by −Jᵀa: the least change that removes r."""

    def __init__(
        self,
        field: Field,
        regions: Sequence[Tube | Basin],
        held: Tensor,
        stepping: Stepping | None,
    ) -> None:
        self.field, self.regions, self.stepping = field, regions, stepping
        self.generator = torch.Generator().manual_seed(0)
        # The smallest torus sets the unit, so that none is fitted less well than it would be alone.
        smallest = min(regions, key=lambda region: float(region.unit.norm()))
        self.unit, self.speed = self._native(smallest.unit), smallest.speed
        self.kernel = Kernel(field, self._targets(16, torch.Generator().manual_seed(1), 1.0)[0])
        if len(held):
            held = held[torch.arange(max(LEAST_HELD, len(held))) % len(held)]
            scatter = torch.randn(held.shape, generator=self.generator)
            held = held + HELD_SCATTER * smallest.unit / len(self.unit) ** 0.5 * scatter
        held = self._native(held)
        targets = field(held) if len(held) else held
        finite = targets.isfinite().all(1)
        self.held, self.held_targets = held[finite], targets[finite]
        self.damping = FIRST_DAMPING
        # The share of the tube's radius that points are drawn from.
        self.depth = 1.0
        self.steps = 0

    def residual(self) -> float:
        """The field's distance from the targets, over the speed, always at the same points."""
        states, targets = self._targets(4 * ROWS, torch.Generator().manual_seed(1), self.depth)
        misses = (self.field(states) - targets) / self.unit
        return float(misses.square().sum(1).mean().sqrt()) / self.speed

    def run(self, steps: int, rows: int = ROWS) -> None:
        """Take so many steps, each on this many fresh points of the tube."""
        self.steps += steps
        weights = list(self.field.weights.values())
        last = [weight.detach().clone() for weight in weights]
        for number in range(steps):
            warmth = min(1.0, (steps - number) / (COOLING * steps + 1))
            for weight, before in zip(weights, last, strict=True):
                ahead = weight + MOMENTUM * warmth * (weight - before)
                before.copy_(weight)
                weight.copy_(ahead)
            self._step(LENGTH * warmth, rows)

    def levers(self, tubes: Sequence[Tube]) -> list[list[Tensor]]:
        """For each free angle, the least change of weights that raises its frequency by about 1."""
        drawn = [tube.draw_tangents(ROWS, self.generator) for tube in tubes]
        held = self.held[self._held_picks()]
        states = torch.cat([*(self._native(points) for points, _ in drawn), held])
        directions = self._random_directions(states) / self.unit
        rows = self.kernel.rows(states, directions)
        blocks = [
            (self._native(tangents) * own[..., None]).sum(1)
            for (_, tangents), own in zip(drawn, directions.split(ROWS), strict=False)
        ]
        wanted = torch.block_diag(*blocks, held[:, :0])
        return [rows.pull(column) for column in self._solve(rows, wanted, ROWS * len(tubes)).T]

    def _step(self, length: float, count: int) -> None:
        states, targets = self._targets(count, self.generator, self.depth)
        count, picks = len(states), self._held_picks()
        states = torch.cat([states, self.held[picks]])
        targets = torch.cat([targets, self.held_targets[picks]])
        # Half of each direction points along the miss. In many channels a random one would
        # nearly always be orthogonal to it.
        aims = _unit_length((self.field(states) - targets) / self.unit)
        directions = _unit_length(aims + self._random_directions(states)) / self.unit
        speeds = (targets / self.unit).norm(dim=1, keepdim=True) / self.speed
        directions = directions / (speeds + CREEP)
        rows = self.kernel.rows(states, directions)
        misses = ((rows.values - targets) * directions).sum(1)
        start = self.field.copy_weights()
        while self.damping < MOST_DAMPING:
            move = rows.pull(self._solve(rows, misses[:, None], count)[:, 0])
            # Writing to `.data` leaves the graph of `rows` fit for another try.
            for weight, change in zip(rows.weights, move, strict=True):
                weight.data.sub_(change, alpha=length)
            after = ((self.field(states) - targets) * directions).sum(1)
            if after.norm() < misses.norm():
                self.damping = max(0.7 * self.damping, LEAST_DAMPING)
                return
            for name, weight in self.field.weights.items():
                weight.data.copy_(start[name])
            self.damping *= 8
        self.damping = FIRST_DAMPING

    def _targets(self, count: int, generator: torch.Generator, depth: float) -> tuple[Tensor, ...]:
        """States in the regions, and the velocities that the field should have there."""
        stepping, share = self.stepping, count // len(self.regions)
        step = stepping.size if stepping else None
        drawn = (region.draw(share, generator, depth, step) for region in self.regions)
        states, velocities = (self._native(torch.cat(part)) for part in zip(*drawn, strict=True))
        if stepping is None:
            return states, velocities
        # What the step misses is made up where the solver reads the field most.
        misses = (self.field.advance(states, stepping) - states) / stepping.size - velocities
        if stepping.solver != "euler":
            states = states + stepping.size / 2 * velocities
        return states, self.field(states) - misses

    def _held_picks(self) -> Tensor:
        return torch.randperm(len(self.held), generator=self.generator)[:HELD_ROWS]

    def _random_directions(self, states: Tensor) -> Tensor:
        return _unit_length(self._native(torch.randn(states.shape, generator=self.generator)))

    def _solve(self, rows: Rows, sides: Tensor, count: int) -> Tensor:
        """Multipliers for these right-hand sides, or zeros if rounding defeats this damping."""
        matrix = rows.gram.clone()
        diagonal = matrix.diagonal()
        typical = diagonal[:count].mean()
        diagonal[count:] += HELD_DAMPING * (diagonal[count:] + typical)
        diagonal += self.damping * typical
        factor, failed = torch.linalg.cholesky_ex(matrix)
        return torch.cholesky_solve(sides, factor).where(failed == 0, 0)

    def _native(self, values: Tensor) -> Tensor:
        return values.to(self.field.device, self.field.dtype)


def _unit_length(vectors: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vectors, dim=1)
