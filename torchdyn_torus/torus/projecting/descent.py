"""Stochastic Gauss–Newton steps that move a field's weights towards a tube's targets."""

import torch
from torch import Tensor

from ...fields import Field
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
HELD_DAMPING = 1e-2


class Descent:
    """Each step solves (JJᵀ + μI) a = r and moves by −Jᵀa: the least change that removes r."""

    def __init__(self, field: Field, tube: Tube, held: Tensor) -> None:
        self.field, self.tube = field, tube
        self.generator = torch.Generator().manual_seed(0)
        self.unit = self._native(tube.unit)
        self.kernel = Kernel(field, self._native(tube.states[:16]) * self.unit)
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
        _, points, targets = self.tube.draw(4 * ROWS, torch.Generator().manual_seed(1), self.depth)
        misses = self.field(self._native(points) * self.unit) / self.unit - self._native(targets)
        return float(misses.square().sum(1).mean().sqrt()) / self.tube.speed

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

    def levers(self) -> list[list[Tensor]]:
        """For each angle, the least change of weights that raises its frequency by about 1."""
        places, states, _ = self._draw(ROWS)
        directions = self._random_directions(states) / self.unit
        rows = self.kernel.rows(states, directions)
        wanted = states.new_zeros(len(states), self.tube.tangents.shape[-1])
        tangents = self._native(self.tube.tangents[places]) * self.unit[:, None]
        wanted[:ROWS] = (tangents * directions[:ROWS, :, None]).sum(1)
        return [rows.pull(column) for column in self._solve(rows, wanted, ROWS).T]

    def _step(self, length: float, count: int) -> None:
        _, states, targets = self._draw(count)
        # Half of each direction points along the miss. In many channels a random one would
        # nearly always be orthogonal to it.
        aims = _unit_length((self.field(states) - targets) / self.unit)
        directions = _unit_length(aims + self._random_directions(states)) / self.unit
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

    def _draw(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Places in the tube's pool; then states and their targets, the tube's first."""
        places, points, velocities = self.tube.draw(count, self.generator, self.depth)
        picks = torch.randperm(len(self.held), generator=self.generator)[:HELD_ROWS]
        states = torch.cat([self._native(points) * self.unit, self.held[picks]])
        targets = torch.cat([self._native(velocities) * self.unit, self.held_targets[picks]])
        return places, states, targets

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
