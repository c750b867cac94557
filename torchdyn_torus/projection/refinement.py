"""Refines a field on the recordings themselves, by Gauss–Newton steps on their likelihood.

Nothing is assumed of the dynamics. Each step is the most probable change of weights under a
Gaussian prior whose width the evidence chooses, so it moves no weight that the data does not ask
for. The Jacobian in the weights is only ever applied to vectors: any field that autograd can
differentiate works, and memory grows with a few copies of the weights.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.recordings import Recording
from ..errors import NoTorusError
from ..fields import Field, Stepping, gradients, precise
from ..fields.structure import constants
from .report import Projection
from .smoother import Smoother
from .trajectories import Trajectories

MAX_STEPS = 40
# Steps end once the next would raise the log evidence by less than this.
CONVERGED = 2.0
# A constant's prior is this many times as wide as a network weight's, and wider with its size. So
# the known terms take up all that they can.
CONSTANT_WIDTH = 30.0
# The most directions in a step, and how many are added between looks at the evidence.
MAX_RANK = 120
RANK_STRIDE = 8
# A step that does not lower χ² is tried again, so many times, with a prior variance this much less.
TRIES = 6
NARROWING = 10.0
# Updates of the noise before each step.
NOISE_UPDATES = 8
# Each stage divides the process noise's variance by this. It is kept unless its deviance is worse
# than the best by more than the few units that chance gives.
QUIETER = 30.0
TIE = 10.0


def refine(
    field: Field,
    series: list[Recording],
    examples: Tensor,
    stepping: Stepping | None,
    max_steps: int,
) -> Projection:
    """Move the weights in place towards those whose orbits, by these steps, follow the series."""
    with precise(field, examples, trainable=True) as copy:
        try:
            data = Trajectories(copy.field, series, stepping)
        except NoTorusError as error:
            return Projection(
                f"the data cannot refine it. {error}".rstrip("."), method="refinement"
            )
        before = data.forecast_error(copy.field)
        steps = _anneal(copy.field, data, min(max_steps, MAX_STEPS))
        after, weights = data.forecast_error(copy.field), copy.field.copy_weights()
    field.load_weights(weights)
    finite = all(weight.isfinite().all() for weight in weights.values())
    failure = None if finite else "its weights are not finite. Check that training did not diverge"
    return Projection(failure, before, after, stepping=stepping, steps=steps, method="refinement")


def _anneal(field: Field, data: Trajectories, max_steps: int) -> int:
    """Refine in stages, and return the number of steps.

    Process noise hides a slow drift, such as a small error of frequency. So each stage lowers it
    towards none, for as long as the weights can make up for that.
    """
    smoother, steps = _descend(field, Smoother.first(field, data), math.inf, max_steps)
    best = smoother.deviance
    while steps < max_steps and not smoother.deterministic:
        start, limit = field.copy_weights(), float(smoother.process.max()) / QUIETER
        smoother, taken = _descend(field, smoother, limit, max_steps - steps)
        if not smoother.deviance < best + TIE:
            field.load_weights(start)
            break
        best, steps = min(best, smoother.deviance), steps + taken
    return steps


def _descend(
    field: Field, smoother: Smoother, most_process: float, max_steps: int
) -> tuple[Smoother, int]:
    """Take steps until the evidence asks for no more, with the process noise under a limit."""
    ceiling, steps = math.inf, 0
    while True:
        for _ in range(NOISE_UPDATES):
            smoother = smoother.with_likelier_noise(most_process)
        smoother = _settled(field, smoother)
        if steps == max_steps or (outcome := _step(field, smoother, ceiling)) is None:
            return smoother, steps
        (smoother, ceiling), steps = outcome, steps + 1


def _step(field: Field, smoother: Smoother, ceiling: float) -> tuple[Smoother, float] | None:
    """The smoother after one step, and the next ceiling on the prior's variance, or None."""
    if not 0 < smoother.misfit < math.inf:
        return None
    jacobian = _Jacobian(field, smoother)
    subspace = _Subspace.of(jacobian, smoother.innovations, ceiling)
    variance, gain = subspace.best_variance(ceiling)
    if not gain > CONVERGED:
        return None
    start = field.copy_weights()
    for _ in range(TRIES):
        multipliers, innovations = subspace.solve(variance)
        changes = jacobian.weight_change(multipliers)
        # Writing to `.data` leaves the Jacobian's graph fit for another try.
        for weight, change in zip(field.weights.values(), changes, strict=True):
            weight.data.add_(change)
        trial = _settled(field, smoother.about(field, smoother.smoothed(innovations)))
        if trial.misfit < smoother.misfit:
            return trial, NARROWING * variance
        for name, weight in field.weights.items():
            weight.data.copy_(start[name])
        variance /= NARROWING
    return None


def _settled(field: Field, smoother: Smoother) -> Smoother:
    """Linearised again about the smoothed states."""
    return smoother.about(field, smoother.smoothed(smoother.innovations))


class _Jacobian:
    """J, the innovations' derivative in the weights, each measured in its prior's width."""

    def __init__(self, field: Field, smoother: Smoother) -> None:
        data, self.smoother, self.weights = smoother.data, smoother, list(field.weights.values())
        wide = set(map(id, constants(field)))
        self.widths = [
            CONSTANT_WIDTH * weight.detach().abs().clamp(min=1) if id(weight) in wide else 1.0
            for weight in self.weights
        ]
        with torch.enable_grad():
            times = data.clock(data.left, data.middle)
            self.velocities = data.velocities(field, times, smoother.middles)
            # The gradient is linear in its multipliers, so its own gradient in them applies J.
            self.multipliers = torch.zeros_like(self.velocities, requires_grad=True)
            pulled = gradients(self.velocities, self.weights, self.multipliers, graph=True)
            self.pulled = torch.cat([part.flatten() for part in self._widened(pulled)])

    def __matmul__(self, change: Tensor) -> Tensor:
        (velocities,) = gradients(self.pulled, [self.multipliers], change)
        return self.smoother.whiten((self.smoother.gains * velocities[:, None]).sum(2)).flatten()

    def transposed(self, values: Tensor) -> Tensor:
        """Jᵀ of a flat vector."""
        return torch.cat([part.flatten() for part in self._pull(values)])

    def weight_change(self, multipliers: Tensor) -> list[Tensor]:
        """Jᵀ of a flat vector, shaped like the weights and in their own unit."""
        return self._widened(self._pull(multipliers))

    def _pull(self, values: Tensor) -> list[Tensor]:
        ends = self.smoother.whiten(values.view_as(self.velocities), transposed=True)
        multipliers = (self.smoother.gains * ends[..., None]).sum(1)
        return self._widened(gradients(self.velocities, self.weights, multipliers))

    def _widened(self, parts: list[Tensor]) -> list[Tensor]:
        return [part * width for part, width in zip(parts, self.widths, strict=True)]


@dataclass(frozen=True)
class _Subspace:
    """Golub–Kahan bidiagonalisation J V = U B, begun at the innovations r. V is not kept.

    Attributes:
        basis: Uᵀ, (rank + 1, values).
        bidiagonal: B, (rank + 1, rank).
    """

    basis: Tensor
    bidiagonal: Tensor
    innovations: Tensor

    @classmethod
    def of(cls, jacobian: _Jacobian, innovations: Tensor, ceiling: float) -> "_Subspace":
        """Grown until its weakest direction is one that the best prior would leave alone."""
        basis = innovations.new_zeros(MAX_RANK + 1, innovations.numel())
        matrix = innovations.new_zeros(MAX_RANK + 1, MAX_RANK)
        basis[0] = innovations.flatten() / innovations.norm()
        direction, beta, rank = torch.zeros_like(jacobian.pulled), 0.0, 0
        while rank < min(MAX_RANK, len(jacobian.pulled), innovations.numel() - 1):
            direction = jacobian.transposed(basis[rank]) - beta * direction
            if not (alpha := float(direction.norm())) > 1e-9 * float(matrix.max()):
                break
            direction = direction / alpha
            image = jacobian @ direction
            for _ in range(2):
                image -= (basis[: rank + 1] @ image) @ basis[: rank + 1]
            matrix[rank, rank], matrix[rank + 1, rank] = alpha, (beta := float(image.norm()))
            rank += 1
            basis[rank] = image / max(beta, 1e-300)
            if rank % RANK_STRIDE == 0:
                grown = cls(basis[: rank + 1], matrix[: rank + 1, :rank], innovations)
                weakest = float(torch.linalg.svdvals(grown.bidiagonal)[-1])
                if grown.best_variance(ceiling)[0] * weakest**2 < 1:
                    break
        return cls(basis[: rank + 1], matrix[: rank + 1, :rank], innovations)

    def best_variance(self, ceiling: float) -> tuple[float, float]:
        """The prior variance of the greatest evidence, up to a ceiling, and the log of its gain."""
        if not self.bidiagonal.numel():
            return 0.0, 0.0
        left, values, _ = torch.linalg.svd(self.bidiagonal, full_matrices=False)
        variances = (torch.logspace(-1, 14, 61).double() / values[0] ** 2).clamp(max=ceiling)
        signal = variances[:, None] * values.square()
        explained = (self.innovations.norm() * left[0]).square() * signal / (1 + signal)
        gain, best = (explained - signal.log1p()).sum(1).max(0)
        return float(variances[best]), float(gain) / 2

    def solve(self, variance: float) -> tuple[Tensor, Tensor]:
        """Multipliers a, such that Jᵀa is the step under this prior, and r + JJᵀa."""
        left, values, right = torch.linalg.svd(self.bidiagonal, full_matrices=False)
        shares = variance * values / (1 + variance * values.square())
        step = -self.innovations.norm() * (shares * left[0]) @ right
        # JᵀU = V Bᵀ in the first `rank` columns, which gives V's combination without V.
        square = self.bidiagonal[:-1].T
        multipliers = torch.linalg.solve_triangular(square, step[:, None], upper=True)[:, 0]
        change = (self.bidiagonal @ step) @ self.basis
        return multipliers @ self.basis[:-1], self.innovations + change.view_as(self.innovations)
