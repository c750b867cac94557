"""Stochastic Gauss–Newton steps that move a field's weights towards its targets."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .gram import Gram, Rows
from .targets import Targets

# Points in the tube, and points held outside it, in a usual step. Each gives one row of J.
ROWS = 384
HELD_ROWS = 96
# Targets cost several evaluations each, so this many steps share a draw of twice their points.
SHARING = 5
# The share of the last step that is repeated.
MOMENTUM = 0.5
# Each row reads the field along its residual, this many times as much as along a random direction.
AIM = 3
# Over this last share of a run the steps shrink to nothing, which averages out their scatter.
COOLING = 0.5
# Levenberg–Marquardt damping, as a share of the Gram matrix's mean diagonal.
FIRST_DAMPING = 1e-2
MOST_DAMPING = 1e3
# The further damping of held points, so that they give way to the tube.
HELD_DAMPING = 1e-3


@dataclass(frozen=True)
class Round:
    """Some steps, their points, the share of each that is taken, and their least damping."""

    steps: int = 40
    rows: int = ROWS
    length: float = 0.5
    damping: float = 1e-4


class Descent:
    """Each step solves (JJᵀ + μI) a = r and moves by −Jᵀa: the least change that removes r."""

    def __init__(self, targets: Targets) -> None:
        self.targets, self.field = targets, targets.field
        self.gram = Gram(self.field, targets.draw(16, 1.0, torch.Generator().manual_seed(1))[0])
        self.damping = FIRST_DAMPING

    def run(self, plan: Round, depth: float) -> None:
        """Take a round of steps, on points within this share of the tube's radius."""
        weights = list(self.field.weights.values())
        last = [weight.detach().clone() for weight in weights]
        for number in range(plan.steps):
            warmth = min(1.0, (plan.steps - number) / (COOLING * plan.steps + 1))
            if number % SHARING == 0:
                points = self.targets.draw(2 * plan.rows, depth)
            for weight, before in zip(weights, last, strict=True):
                ahead = weight + MOMENTUM * warmth * (weight - before)
                before.copy_(weight)
                weight.copy_(ahead)
            self._step(self.targets.pick(points, plan.rows), plan.length * warmth, plan.damping)

    def frequency_directions(self) -> list[list[Tensor]]:
        """For each free angle, the least change of weights that raises its frequency by about 1."""
        native, constraints = self.field.native, self.targets.constraints
        drawn = [one.draw_tangents(ROWS, self.targets.generator) for one in constraints]
        held = self.targets.held(HELD_ROWS)[0]
        states = torch.cat([*(native(points) for points, _ in drawn), held])
        directions = self._random_directions(states) / self.targets.unit
        rows = self.gram.rows(states, directions)
        blocks = [
            (native(tangents) * own[..., None]).sum(1)
            for (_, tangents), own in zip(drawn, directions.split(ROWS), strict=False)
        ]
        wanted = torch.block_diag(*blocks, held[:, :0])
        self.damping = max(self.damping, Round.damping)
        return [
            rows.pull(column) for column in self._solve(rows, wanted, ROWS * len(constraints)).T
        ]

    def _step(self, points: tuple[Tensor, ...], length: float, least_damping: float) -> None:
        states, velocities = map(torch.cat, zip(points, self.targets.held(HELD_ROWS), strict=True))
        aims = normalize((self.field(states) - velocities) / self.targets.unit)
        directions = normalize(AIM * aims + self._random_directions(states))
        directions = directions * self.targets.importance(velocities)
        rows = self.gram.rows(states, directions)
        residuals = ((rows.values - velocities) * directions).sum(1)
        start = self.field.copy_weights()
        while self.damping < MOST_DAMPING:
            move = rows.pull(self._solve(rows, residuals[:, None], len(points[0]))[:, 0])
            # Writing to `.data` leaves the graph of `rows` fit for another try.
            for weight, change in zip(rows.weights, move, strict=True):
                weight.data.sub_(change, alpha=length)
            after = ((self.field(states) - velocities) * directions).sum(1)
            if after.norm() < residuals.norm():
                self.damping = max(0.7 * self.damping, least_damping)
                return
            for name, weight in self.field.weights.items():
                weight.data.copy_(start[name])
            self.damping *= 8
        self.damping = FIRST_DAMPING

    def _random_directions(self, states: Tensor) -> Tensor:
        noise = torch.randn(states.shape, generator=self.targets.generator)
        return normalize(self.field.native(noise))

    def _solve(self, rows: Rows, sides: Tensor, count: int) -> Tensor:
        """Multipliers for these right-hand sides, or zeros if rounding defeats this damping."""
        matrix = rows.gram.clone()
        diagonal = matrix.diagonal()
        typical = diagonal[:count].mean()
        diagonal[count:] += HELD_DAMPING * (diagonal[count:] + typical)
        diagonal += self.damping * typical
        factor, failed = torch.linalg.cholesky_ex(matrix)
        return torch.cholesky_solve(sides, factor).where(failed == 0, 0)
