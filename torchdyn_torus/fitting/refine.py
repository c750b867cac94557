"""Least squares for a model's coefficients, phases, frequencies and warp.

The coefficients enter linearly, so they are eliminated (variable projection), and
Levenberg–Marquardt runs on the rest. Each recording's phases meet only their own samples, which
keeps the cost linear in the number of recordings.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from einops import rearrange
from torch import Tensor

from .model import CHUNK, Model
from .samples import NOISE_FLOOR, Blocks, Samples

# The ridge that keeps the normal equations solvable, as a share of their diagonal. It also fixes
# the one phase per angle that the coefficients can absorb.
RIDGE = 1e-10
# Levenberg–Marquardt steps between two changes of a model's modes, which make more steps pointless.
STEPS = 4
# The predicted gain in χ² under which refinement ends: a fraction of a standard error.
CONVERGED = 0.05


def basis_slices(
    model: Model, samples: Samples, width: int = 0
) -> Iterator[tuple[Blocks, Tensor, Tensor]]:
    """Some blocks at a time, with their angles and the model's basis there.

    `width` is how many numbers the caller will hold for each sample.
    """
    stacked = samples.stacked
    count = max(1, CHUNK // (stacked.times.shape[1] * max(width, len(model.coefficients))))
    for part in map(Blocks._make, zip(*(column.split(count) for column in stacked), strict=True)):
        phases = model.phases[part.recording_index, None]
        theta = phases.addcmul(part.times[..., None], model.frequencies)
        yield part, theta, model.basis(theta)


@dataclass(frozen=True)
class LinearFit:
    """A model whose coefficients are the best for its phases.

    Attributes:
        factor: The Cholesky factor of the basis's Gram matrix, for each channel or for all.
        squares: Each channel's weighted sum of squared residuals, with its prior's penalty.
    """

    model: Model
    samples: Samples
    factor: Tensor
    squares: Tensor

    @cached_property
    def system(self) -> "Linearisation":
        return Linearisation.at(self)

    @property
    def cost(self) -> float:
        """χ², with the penalties of the priors."""
        model = self.model
        return float((self.squares / model.noise**2).sum()) + (model.warp.cost if model.warp else 0)


def normal_equations(model: Model, samples: Samples) -> tuple[Tensor, Tensor]:
    """ΦᵀWΦ, shaped (state or 1, basis, basis), and ΦᵀWx, shaped (basis, state)."""
    size = len(model.coefficients)
    gram = samples.values.new_zeros(samples.weights.shape[1], size, size)
    moments = torch.zeros_like(model.coefficients)
    for part, _, basis in basis_slices(model, samples):
        basis, weights = basis.flatten(0, 1), part.weights.flatten(0, 1)
        for channel, weight in zip(gram, weights.T, strict=True):
            channel.addmm_(basis.T, basis * weight[:, None])
        moments.addmm_(basis.T, weights * part.values.flatten(0, 1))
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
    if model.prior is not None:
        gram = gram + model.prior.T.diag_embed()
    factor = torch.linalg.cholesky(gram)
    if len(factor) > 1:
        coefficients = torch.cholesky_solve(moments.T[..., None], factor)[..., 0].T
    else:
        coefficients = torch.cholesky_solve(moments, factor[0])
    total = (samples.weights * samples.values**2).sum(0)
    squares = (total - (coefficients * moments).sum(0)).clamp(min=0)
    return LinearFit(replace(model, coefficients=coefficients), samples, factor, squares)


def with_noise(fit: LinearFit) -> LinearFit:
    """The fit with each channel's noise measured from its residuals."""
    model, samples = fit.model, fit.samples
    observed = (samples.weights > 0).sum(0)
    phases = model.dim * (1 + (samples.lengths > 0).sum()) / len(model.noise)
    # What a coefficient with a prior takes from the residuals, its penalty gives back.
    free = len(model.coefficients) if model.prior is None else 1
    freedom = (observed - free - phases).clamp(min=1)
    noise = (fit.squares / freedom).sqrt().clamp(min=NOISE_FLOOR)
    return replace(fit, model=replace(model, noise=noise))


def refine(model: Model, samples: Samples, *, fixed: bool, steps: int) -> LinearFit:
    """Take up to `steps` steps towards the best phases, warp and, unless `fixed`, frequencies."""
    return improve(with_noise(fit_coefficients(model, samples)), fixed=fixed, steps=steps)


def improve(fit: LinearFit, *, fixed: bool, steps: int) -> LinearFit:
    """`refine`, from a fit whose noise has been measured."""
    damping = 1e-5
    for _ in range(steps):
        while damping < 1e3:
            phases, shared, predicted_gain = fit.system.step(damping, fixed)
            if predicted_gain < CONVERGED:
                return fit
            trial = fit_coefficients(fit.model.moved(phases, shared), fit.samples)
            if trial.cost < fit.cost:
                break
            damping *= 30
        else:
            break
        gain, fit = fit.cost - trial.cost, with_noise(trial)
        if gain < 20 * CONVERGED:
            break
        damping = max(damping / 10, RIDGE)
    return fit


@dataclass(frozen=True)
class Linearisation:
    """The Gauss–Newton system, in each recording's phases and in what all share: ω, then the warp.

    Attributes:
        local: The rows of Jᵀ[J | r] for the phases, (recordings, dim, dim + shared + 1).
        shared: The rows for the shared parameters, less the phases' columns, (shared, shared + 1).
        absorbed: The part of the phases' J that the coefficients can take over, in an orthonormal
            basis: (recordings, dim, coefficients).
        absorbed_shared: The absorbed part of the shared parameters' J, (shared, coefficients).
    """

    local: Tensor
    shared: Tensor
    absorbed: Tensor
    absorbed_shared: Tensor

    @classmethod
    def at(cls, fit: LinearFit) -> "Linearisation":
        model, samples, zeros = fit.model, fit.samples, fit.squares.new_zeros
        (size, channels), dim = model.coefficients.shape, model.dim
        width = dim + (model.warp.coefficients.numel() if model.warp else 0)
        local, shared = zeros(samples.count, dim, dim + width + 1), zeros(width, width + 1)
        cross, cross_shared = (
            zeros(samples.count, channels * dim, size),
            zeros(channels * width, size),
        )
        for part, theta, basis in basis_slices(model, samples, channels * width):
            residuals = part.values - basis @ model.coefficients
            jacobian = model.sensitivities(theta, part.times, basis)
            columns = torch.cat([jacobian, residuals[..., None]], -1)
            weights = (part.weights / model.noise**2)[..., None]
            own, common = jacobian[..., :dim] * weights, jacobian[..., dim:] * weights
            local.index_add_(0, part.recording_index, own.flatten(1, 2).mT @ columns.flatten(1, 2))
            shared.addmm_(common.flatten(0, 2).T, columns.flatten(0, 2)[:, dim:])
            cross.index_add_(0, part.recording_index, own.flatten(2).mT @ basis)
            cross_shared.addmm_(common.flatten(2).flatten(0, 1).T, basis.flatten(0, 1))
        if model.warp:
            shared[dim:, dim:-1].diagonal().add_(model.warp.prior.flatten())
            shared[dim:, -1] -= (model.warp.prior * model.warp.coefficients).flatten()
        cross = rearrange(cross, "r (c j) basis -> c basis (r j)", c=channels)
        cross_shared = rearrange(cross_shared, "(c j) basis -> c basis j", c=channels)
        both = whiten(fit.factor, torch.cat([cross, cross_shared], -1) * model.noise[:, None, None])
        absorbed, absorbed_shared = both.flatten(0, 1).T.tensor_split([-width])
        return cls(local, shared, absorbed.unflatten(0, (-1, dim)), absorbed_shared)

    def phase_roots(self, damping: float) -> Tensor:
        """For each recording, R such that RᵀR inverts the curvature of its phases alone."""
        blocks = self.local[..., : self.local.shape[1]]
        diagonal = blocks.diagonal(dim1=1, dim2=2)
        ridge = damping * diagonal + RIDGE * (1 + diagonal.mean(0))
        return torch.linalg.inv(torch.linalg.cholesky(blocks + ridge.diag_embed()))

    def eliminate_phases(self, damping: float) -> tuple[Tensor, Tensor]:
        """Solve the phases' equations for each shared parameter's column and for the slope.

        Returns those solutions (recordings, dim, shared + 1), and the equations that are left
        (shared, shared + 1).
        """
        dim = self.local.shape[1]
        taken = torch.nn.functional.pad(self.absorbed_shared.T, (0, 1))
        sides = self.local[..., dim:] - self.absorbed @ taken

        root = self.phase_roots(damping)
        solved = _solve_deflated((root @ self.absorbed).flatten(0, 1), (root @ sides).flatten(0, 1))
        solved = root.mT @ solved.unflatten(0, (-1, dim))

        left = self.shared - self.absorbed_shared @ taken
        left.diagonal().add_(damping * (self.shared.diagonal() + 1))
        return solved, left - sides[..., :-1].flatten(0, 1).T @ solved.flatten(0, 1)

    def step(self, damping: float, fixed: bool) -> tuple[Tensor, Tensor, float]:
        """The change of the phases and of the shared parameters, and its predicted fall in χ²."""
        solved, left = self.eliminate_phases(damping)
        shared, first = left.new_zeros(len(left)), self.local.shape[1] * fixed
        shared[first:] = torch.linalg.solve_ex(left[first:, first:-1], left[first:, -1])[0]
        shared = shared.nan_to_num(0, 0, 0)
        phases = solved[..., -1] - solved[..., :-1] @ shared
        predicted_gain = (phases * self.local[..., -1]).sum() + shared @ self.shared[:, -1]
        return phases, shared, float(predicted_gain)


def _solve_deflated(rows: Tensor, sides: Tensor) -> Tensor:
    """(I − UUᵀ)⁻¹ B, in whichever dimension of U is smaller."""
    tall = len(rows) > rows.shape[1]
    matrix = -rows.T @ rows if tall else -rows @ rows.T
    matrix.diagonal().add_(1 + RIDGE)
    solved = torch.linalg.solve_ex(matrix, rows.T @ sides if tall else sides)[0]
    return sides + rows @ solved if tall else solved
