"""Fits a `KernelField` so that its own orbits pass through the recordings.

Gauss–Newton runs on the coefficients, with each piece's first state eliminated. The features' width
and each channel's ridge are those of the greatest evidence.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..data.nodes import Nodes, Standardised
from ..data.recordings import Recording
from ..errors import NoTorusError
from ..fields.forcing import CLOCK
from ..fields.stepping import advance
from ..geometry.features import GaussianFeatures
from .kernel_field import KernelField

# Widths to choose from, in units of each channel's spread, and the one that is tried first.
WIDTHS = (0.7, 1.0, 1.4, 2.0, 3.0, 5.0, 8.0, 12.0)
FIRST_WIDTH = 3.0
# The width is chosen again, up to so many times, while the residuals' autocorrelation is over this.
WIDTH_ROUNDS = 3
WHITE = 0.05
# Limits on size, since a step's time grows as the values times the square of the coefficients.
MAX_CHANNELS = 10
MAX_CENTERS = 200
MAX_COEFFICIENTS = 1200
MAX_VALUES = 48_000
# The widest gap between nodes in radians, and as a share of the field's shortest time scale.
WIDEST = 0.3
REACH = 0.7
# Radians over which the first guess compares displacements with the field's integral.
FIRST_LAG = 0.8
# Radians in a piece, in turn. Short pieces are easy to fit, and long ones pin the frequencies.
DURATIONS = (10.0, 60.0)
# The most Gauss–Newton steps at one width and duration, and the fall of χ² under which they end.
STEPS = 10
CONVERGED = 10.0
# Residuals beyond this many standard deviations pull less the larger they are.
ROBUST = 3.5
NOISE_FLOOR = 1e-3


@dataclass(frozen=True)
class ShootingFit:
    """A kernel field, and its orbits through the data.

    Attributes:
        paths: The denoised states, (nodes, state).
        stretch_index: The stretch of a recording that each is in.
        residual: The distance of the samples from them, in units of the spread.
        autocorrelation: That of consecutive residuals, which is 0 if they are only noise.
    """

    field: KernelField
    paths: Tensor
    stretch_index: Tensor
    residual: float
    autocorrelation: float


def shoot(recordings: list[Recording], forcing: float | None) -> ShootingFit:
    """The kernel field of these recordings, in their own units."""
    states = torch.cat([recording.states for recording in recordings])
    varies = (states - states.nanmedian(0).values).nan_to_num().any(0)
    if len(varies) > MAX_CHANNELS or not varies.all():
        raise NoTorusError(
            f"A kernel field is fitted to at most {MAX_CHANNELS} channels, none constant."
        )
    data = Standardised.of(recordings, unscaled=CLOCK * (forcing is not None))
    center, scale, rate = data.center, data.scale, data.rate

    def posed(widest: float) -> _Problem:
        nodes = Nodes.of(data, widest, MAX_VALUES // len(scale))
        return _Problem(nodes, forcing and forcing / rate)

    problem = posed(WIDEST)
    if (widest := REACH / problem.stiffness()) < WIDEST:
        problem = posed(max(widest, WIDEST / 16))
    best = problem.solve()
    coefficients = best.field.coefficients * rate
    field = replace(
        best.field, center=center, scale=scale, coefficients=coefficients, forcing=forcing
    )
    residual = float(best.noise.square().mean().sqrt())
    return ShootingFit(
        field,
        best.paths * scale + center,
        problem.nodes.stretch_index,
        residual,
        problem.autocorrelation(best),
    )


@dataclass(frozen=True)
class _Estimate:
    """Weights (features, fitted) of some features, their ridges (fitted,), and their orbits."""

    features: GaussianFeatures
    weights: Tensor
    ridges: Tensor
    field: KernelField
    paths: Tensor
    noise: Tensor


@dataclass(frozen=True)
class _Step:
    """The solution of the linearised problem, with each piece's change of first state."""

    features: GaussianFeatures
    weights: Tensor
    ridges: Tensor
    shifts: Tensor
    evidence: float


class _Problem:
    def __init__(self, nodes: Nodes, forcing: float | None) -> None:
        self.nodes, self.forcing = nodes, forcing
        self.size = nodes.values.shape[1] - CLOCK * (forcing is not None)
        self.values, self.weights = nodes.values[:, : self.size], nodes.weights[:, : self.size]
        self._cut(DURATIONS[0])

    def solve(self) -> _Estimate:
        estimate = self._refined(self._first_guess)
        for _ in range(WIDTH_ROUNDS):
            width = estimate.features.width
            estimate = self._refined(self._at_best_width(estimate))
            if estimate.features.width == width or self.autocorrelation(estimate) < WHITE:
                break
        for duration in DURATIONS[1:]:
            count = len(self.rows)
            self._cut(duration)
            if len(self.rows) < count:
                estimate = self._refined(self._moved(estimate))
        return estimate

    def stiffness(self) -> float:
        """The fastest rate that a first guess of the field has at all but a few samples."""
        slopes = self._first_guess.field.slopes(self.nodes.values[:: 1 + len(self.values) // 1000])
        return float(torch.linalg.eigvals(slopes).abs().amax(1).quantile(0.98))

    def autocorrelation(self, estimate: _Estimate) -> float:
        misses = (self.values - estimate.paths[:, : self.size]) / estimate.noise
        misses = misses[self.weights.all(1)].clamp(-ROBUST, ROBUST)
        return float((misses[1:] * misses[:-1]).sum() / misses.square().sum())

    def _cut(self, duration: float) -> None:
        self.rows, self.present = self.nodes.pieces(duration)
        self.gaps = self.nodes.times[self.rows].diff()[..., None]

    def _features(self, states: Tensor, width: float) -> GaussianFeatures:
        return GaussianFeatures.over(states, width, min(MAX_CENTERS, MAX_COEFFICIENTS // self.size))

    @cached_property
    def _first_guess(self) -> _Estimate:
        """A ridge regression of displacements on the features' integrals along the raw data."""
        features, values = self._features(self.nodes.values, FIRST_WIDTH), self.values[self.rows]
        basis = features(self.nodes.values)[self.rows]
        integrals = (self.gaps * (basis[:, 1:] + basis[:, :-1]) / 2).cumsum(1)
        integrals = torch.nn.functional.pad(integrals, (0, 0, 1, 0))
        typical = int(self.present.sum(1).median()) - 1
        lag = max(1, min(round(FIRST_LAG / float(self.gaps[self.gaps > 0].median())), typical))
        inputs = (integrals[:, lag:] - integrals[:, :-lag])[self.present[:, lag:]]
        moves = (values[:, lag:] - values[:, :-lag])[self.present[:, lag:]]
        ridges, noise = moves.new_ones(self.size), moves.std(0) / 10
        gram, moments = inputs.T @ inputs, inputs.T @ moves
        for _ in range(3):
            blocks = torch.block_diag(*(gram / deviation**2 for deviation in noise))
            weights, ridges, _ = _ridge(blocks, (moments / noise**2).T.flatten(), ridges)
            noise = (moves - inputs @ weights).std(0).clamp(min=NOISE_FLOOR)
        return self._integrated(features, weights, ridges, self.nodes.values[self.rows[:, 0]])

    def _integrated(
        self, features: GaussianFeatures, weights: Tensor, ridges: Tensor, starts: Tensor
    ) -> _Estimate:
        zero, coefficients = torch.zeros_like(starts[0]), features.mixing @ weights
        field = KernelField(
            zero, zero + 1, features.centers, features.width, coefficients, self.forcing
        )
        orbits = [starts]
        for gaps in self.gaps.unbind(1):
            orbits.append(advance(lambda _, x: field(x), orbits[-1], gaps, "rk4"))
        paths = torch.stack(orbits, 1)[self.present]
        squares = self.weights * (paths[:, : self.size] - self.values).square()
        squares = squares.where(self.weights > 0, torch.nan)
        # Wild values are cut off far enough out that Gaussian noise loses next to nothing.
        squares = squares.minimum(ROBUST**4 * squares.nanmedian(0).values)
        freedom = ((self.weights > 0).sum(0) - len(starts)).clamp(min=1)
        noise = (squares.nansum(0) / freedom).sqrt().clamp(min=NOISE_FLOOR)
        return _Estimate(features, weights, ridges, field, paths, noise)

    def _moved(self, old: _Estimate, step: _Step | None = None, length: float = 1) -> _Estimate:
        starts = old.paths[self.rows[:, 0]]
        if step is None:
            return self._integrated(old.features, old.weights, old.ridges, starts)
        starts[:, : self.size] += length * step.shifts
        weights = old.weights.lerp(step.weights, length) if length < 1 else step.weights
        return self._integrated(step.features, weights, step.ridges, starts)

    def _refined(self, estimate: _Estimate) -> _Estimate:
        for _ in range(STEPS):
            step = self._step(estimate, estimate.features)
            before = self._cost(estimate, step.ridges)
            for length in (1, 0.3, 0.1, 0.03):
                trial = self._moved(estimate, step, length)
                if (gain := before - self._cost(trial, step.ridges)) > 0:
                    estimate = trial
                    break
            if not gain > CONVERGED:
                break
        return estimate

    def _cost(self, estimate: _Estimate, ridges: Tensor) -> float:
        misfit = 2 * (self.weights > 0).sum(0) * estimate.noise.log()
        return float((misfit + ridges * estimate.weights.square().sum(0)).sum())

    def _at_best_width(self, estimate: _Estimate) -> _Estimate:
        """Climb the evidence, which one linearisation gives for any features."""
        place = WIDTHS.index(estimate.features.width)
        best = first = self._step(estimate, self._features(estimate.paths, WIDTHS[place]))
        for widths in (WIDTHS[place + 1 :], WIDTHS[:place][::-1]):
            for width in widths if best is first else ():
                step = self._step(estimate, self._features(estimate.paths, width))
                if not step.evidence > best.evidence:
                    break
                best = step
        return self._moved(estimate, best)

    def _step(self, estimate: _Estimate, features: GaussianFeatures) -> _Step:
        size, paths = self.size, estimate.paths
        misses = (self.values - paths[:, :size]) / estimate.noise
        trust = (ROBUST / (misses * self.weights.sqrt()).abs()).clamp(max=1)
        roots = (trust * self.weights.sqrt() / estimate.noise)[self.rows] * self.present[..., None]
        design = self._sensitivities(estimate, features)
        design[..., -1] += (misses * estimate.noise)[self.rows]
        design = design.mul_(roots[..., None]).flatten(1, 2)
        starts, rest = design[..., :size], design[..., size:]
        factor = torch.linalg.cholesky_ex(starts.mT @ starts + torch.eye(size))[0]
        absorbed = torch.linalg.solve_triangular(factor, starts.mT @ rest, upper=False)
        rest, flat = rest.flatten(0, 1), absorbed.flatten(0, 1)
        gram = _gram(rest) - flat.T @ flat
        ridges = estimate.ridges
        for _ in range(1 if features is estimate.features else 5):
            weights, ridges, evidence = _ridge(gram[:-1, :-1], gram[:-1, -1], ridges)
        left = absorbed[..., -1] - absorbed[..., :-1] @ weights.T.flatten()
        shifts = torch.linalg.solve_triangular(factor.mT, left[..., None], upper=True)[..., 0]
        return _Step(features, weights, ridges, shifts, evidence)

    def _sensitivities(self, estimate: _Estimate, features: GaussianFeatures) -> Tensor:
        """How each node moves with its piece's first state, each weight and the present field.

        The result is (pieces, nodes, fitted, those columns), by the trapezoid rule.
        """
        size, field = self.size, estimate.field
        slopes = field.slopes(estimate.paths)[self.rows]
        flows = torch.matrix_exp(self.gaps[..., None] * (slopes[:, 1:] + slopes[:, :-1]) / 2)
        basis, values = features(estimate.paths)[self.rows], field(estimate.paths)[self.rows]
        table = values.new_zeros(*self.rows.shape, size, size + size * basis.shape[-1] + 1)

        def push(columns: Tensor, node: int, gaps: Tensor) -> Tensor:
            own = columns[..., size:-1].unflatten(-1, (size, -1)).diagonal(dim1=1, dim2=2)
            own += (gaps / 2 * basis[:, node])[..., None]
            columns[..., -1] += gaps / 2 * values[:, node, :size]
            return columns

        table[:, 0, :, :size] = torch.eye(size)
        for node, gaps in enumerate(self.gaps.unbind(1)):
            carried = flows[:, node] @ push(table[:, node].clone(), node, gaps)
            table[:, node + 1] = push(carried, node + 1, gaps)
        return table


def _gram(rows: Tensor) -> Tensor:
    """rowsᵀ rows. NumPy sees the symmetry, and does half the work."""
    array = rows.contiguous().numpy()
    return torch.from_numpy(array.T @ array)


def _ridge(gram: Tensor, moments: Tensor, ridges: Tensor) -> tuple[Tensor, Tensor, float]:
    """The weights at these ridges, MacKay's next ridges, and the log evidence up to a constant."""
    count = len(moments) // len(ridges)
    penalties = ridges.repeat_interleave(count)
    factor, failed = torch.linalg.cholesky_ex(gram + penalties.diag())
    if failed or not gram.isfinite().all():
        return moments.new_zeros(count, len(ridges)), 100 * ridges, -math.inf
    covariance = torch.cholesky_inverse(factor)
    flat = covariance @ moments
    evidence = (flat @ moments + penalties.log().sum()) / 2 - factor.diagonal().log().sum()
    weights = flat.reshape(len(ridges), count).T
    determined = (1 - penalties * covariance.diagonal()).reshape(len(ridges), count).sum(1)
    return weights, determined.clamp(min=1) / weights.square().sum(0), float(evidence)
