"""Least squares for a model's coefficients, phases and frequencies.

The coefficients enter linearly, so they are eliminated (variable projection), and
Levenberg–Marquardt runs on the rest. Each recording's phases meet only their own samples, which
keeps the cost linear in the number of recordings.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from einops import einsum, rearrange
from torch import Tensor

from .. import fourier
from .samples import CHUNK, NOISE_FLOOR, Model, Samples

# Keeps the normal equations solvable, as a share of their diagonal. It also fixes the one phase
# per angle that the coefficients can absorb.
RIDGE = 1e-10
# Steps between two changes of a model's modes, which make more of them pointless.
STEPS = 4
# Refinement ends when a step gains less than this much χ², a fraction of a standard error.
CONVERGED = 0.05


def basis_slices(model: Model, samples: Samples) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some blocks at a time: their samples' numbers, their weights and the Fourier basis."""
    rows, present = samples.padded
    theta = model.angles(samples)
    blocks = max(1, CHUNK // (rows.shape[1] * len(model.coefficients)))
    for index, mask in zip(rows.split(blocks), present.split(blocks), strict=True):
        weights = samples.weights[index] * mask[..., None]
        yield index, weights, fourier.basis(theta[index], model.wavevectors)


@dataclass(frozen=True)
class LinearFit:
    """A model whose coefficients are the best for its phases.

    Attributes:
        factor: The Cholesky factor of the basis's Gram matrix, for each channel or for all.
        squares: Each channel's weighted sum of squared residuals.
    """

    model: Model
    factor: Tensor
    squares: Tensor

    @property
    def cost(self) -> float:
        return float((self.squares / self.model.noise**2).sum())


def normal_equations(model: Model, samples: Samples) -> tuple[Tensor, Tensor]:
    """ΦᵀWΦ, shaped (state or 1, basis, basis), and ΦᵀWx, shaped (basis, state)."""
    size = len(model.coefficients)
    gram = samples.values.new_zeros(samples.weights.shape[1], size, size)
    moments = torch.zeros_like(model.coefficients)
    for index, weights, basis in basis_slices(model, samples):
        basis, weights = basis.flatten(0, 1), weights.flatten(0, 1)
        for channel, weight in zip(gram, weights.T, strict=True):
            channel.addmm_(basis.T, basis * weight[:, None])
        moments.addmm_(basis.T, weights * samples.values[index.flatten()])
    gram.diagonal(dim1=1, dim2=2).add_(RIDGE * (1 + gram[:, :1, 0]))
    return gram, moments


def whiten(factor: Tensor, moments: Tensor) -> Tensor:
    """L⁻¹ applied to moments shaped (state, basis, columns), each channel with its own L."""
    if len(factor) > 1:
        return torch.linalg.solve_triangular(factor, moments, upper=False)
    side_by_side = rearrange(moments, "state basis column -> basis (state column)")
    solved = torch.linalg.solve_triangular(factor[0], side_by_side, upper=False)
    return rearrange(solved, "basis (state column) -> state basis column", state=len(moments))


def fit_coefficients(model: Model, samples: Samples) -> LinearFit:
    """Solve for K with the phases and frequencies held."""
    gram, moments = normal_equations(model, samples)
    factor = torch.linalg.cholesky(gram)
    if len(factor) > 1:
        coefficients = torch.cholesky_solve(moments.T[..., None], factor)[..., 0].T
    else:
        coefficients = torch.cholesky_solve(moments, factor[0])
    total = (samples.weights * samples.values**2).sum(0)
    squares = (total - (coefficients * moments).sum(0)).clamp(min=0)
    return LinearFit(replace(model, coefficients=coefficients), factor, squares)


def with_noise(fit: LinearFit, samples: Samples) -> LinearFit:
    """The fit with each channel's noise measured from its residuals."""
    model = fit.model
    observed = (samples.weights > 0).sum(0)
    phases = model.dim * (1 + (samples.lengths > 0).sum()) / len(model.noise)
    freedom = (observed - len(model.coefficients) - phases).clamp(min=1)
    noise = (fit.squares / freedom).sqrt().clamp(min=NOISE_FLOOR)
    return replace(fit, model=replace(model, noise=noise))


def refine(model: Model, samples: Samples, *, fixed: bool, steps: int) -> LinearFit:
    """Take up to `steps` steps towards the best phases and, unless `fixed`, frequencies."""
    fit = with_noise(fit_coefficients(model, samples), samples)
    damping = 1e-5
    for _ in range(steps):
        system = Linearisation.at(fit, samples)
        while damping < 1e3:
            frequencies, phases, promised = system.step(damping, fixed)
            if promised < CONVERGED:
                return fit
            moved = replace(
                fit.model,
                frequencies=fit.model.frequencies + frequencies,
                phases=fit.model.phases + phases,
            )
            trial = fit_coefficients(moved, samples)
            if trial.cost < fit.cost:
                break
            damping *= 30
        else:
            break
        gain, fit = fit.cost - trial.cost, with_noise(trial, samples)
        if gain < 20 * CONVERGED:
            break
        damping = max(damping / 10, RIDGE)
    return fit


@dataclass(frozen=True)
class Linearisation:
    """The Gauss–Newton system, in each recording's phases followed by its own copy of ω.

    Attributes:
        curvature: JᵀJ, (recordings, 2 dim, 2 dim).
        slope: Jᵀr, (recordings, 2 dim).
        absorbed: The part of J that the coefficients can take over, in an orthonormal basis:
            (recordings, 2 dim, coefficients).
    """

    curvature: Tensor
    slope: Tensor
    absorbed: Tensor

    @classmethod
    def at(cls, fit: LinearFit, samples: Samples) -> "Linearisation":
        model = fit.model
        (size, channels), dim = model.coefficients.shape, model.dim
        slopes = fourier.gradient(model.coefficients, model.wavevectors) / model.noise[:, None]
        curvature = slopes.new_zeros(samples.count, 2 * dim, 2 * dim)
        slope = slopes.new_zeros(samples.count, 2 * dim)
        cross = slopes.new_zeros(samples.count, channels * 2 * dim, size)
        for index, weights, basis in basis_slices(model, samples):
            residuals = (samples.values[index] - basis @ model.coefficients) / model.noise
            tangents = (basis @ slopes.flatten(1)).unflatten(-1, (channels, dim))
            jacobian = torch.cat([tangents, tangents * samples.times[index][..., None, None]], -1)
            weighted = jacobian * weights[..., None]
            owners = samples.owners[index[:, 0]]
            curvature.index_add_(0, owners, weighted.flatten(1, 2).mT @ jacobian.flatten(1, 2))
            slope.index_add_(0, owners, (weighted * residuals[..., None]).sum((1, 2)))
            cross.index_add_(0, owners, weighted.flatten(2).mT @ basis)
        cross = rearrange(cross, "r (c j) basis -> c basis (r j)", c=channels)
        absorbed = rearrange(whiten(fit.factor, cross), "c basis (r j) -> r j (c basis)", j=2 * dim)
        return cls(curvature, slope, absorbed)

    def phase_roots(self, damping: float) -> Tensor:
        """For each recording, R such that RᵀR inverts the curvature of its phases alone."""
        dim = self.slope.shape[1] // 2
        blocks = self.curvature[:, :dim, :dim]
        diagonal = blocks.diagonal(dim1=1, dim2=2)
        ridge = damping * diagonal + RIDGE * (1 + diagonal.mean(0))
        return torch.linalg.inv(torch.linalg.cholesky(blocks + ridge.diag_embed()))

    def eliminate_phases(self, damping: float) -> tuple[Tensor, Tensor]:
        """Solve the phases' equations for each frequency's column and for the slope.

        Returns those solutions (recordings, dim, dim + 1), and the equations that are left for
        the frequencies (dim, dim + 1).
        """
        dim = self.slope.shape[1] // 2
        local, shared = self.absorbed[:, :dim], self.absorbed[:, dim:].sum(0)
        coupling = self.curvature[:, :dim, dim:] - local @ shared.T
        sides = torch.cat([coupling, self.slope[:, :dim, None]], -1)

        root = self.phase_roots(damping)
        solved = _solve_deflated((root @ local).flatten(0, 1), (root @ sides).flatten(0, 1))
        solved = root.mT @ solved.unflatten(0, (-1, dim))

        own = self.curvature[:, dim:, dim:].sum(0)
        own = own + (damping * (own.diagonal() + 1)).diag_embed() - shared @ shared.T
        left = torch.cat([own, self.slope[:, dim:].sum(0)[:, None]], -1)
        return solved, left - einsum(coupling, solved, "r k i, r k j -> i j")

    def step(self, damping: float, fixed: bool) -> tuple[Tensor, Tensor, float]:
        """The change of ω and of the phases, and the fall in χ² that the linear model promises."""
        solved, left = self.eliminate_phases(damping)
        frequencies = torch.linalg.solve_ex(left[:, :-1], left[:, -1])[0].nan_to_num(0, 0, 0)
        frequencies = frequencies * (not fixed)
        phases = solved[..., -1] - solved[..., :-1] @ frequencies
        change = torch.cat([phases, frequencies.expand_as(phases)], 1)
        return frequencies, phases, float((change * self.slope).sum())


def _solve_deflated(rows: Tensor, sides: Tensor) -> Tensor:
    """(I − UUᵀ)⁻¹ B, in whichever dimension of U is smaller."""
    tall = len(rows) > rows.shape[1]
    matrix = -rows.T @ rows if tall else -rows @ rows.T
    matrix.diagonal().add_(1 + RIDGE)
    solved = torch.linalg.solve_ex(matrix, rows.T @ sides if tall else sides)[0]
    return sides + rows @ solved if tall else solved
