"""How far a fit's frequencies and forecasts may be from the truth, to first order in the noise."""

from dataclasses import dataclass
from functools import cached_property

import torch
from einops import einsum, rearrange
from scipy import stats
from torch import Tensor

from .. import fourier
from . import modes
from .model import CHUNK
from .refine import RIDGE, LinearFit, Linearisation, whiten
from .samples import Samples

# Residuals count as correlated once independent ones would scatter so much this rarely.
CORRELATION_LEVEL = 0.01
# A shift of all the phases that the modes undo to within this share changes no forecast.
GAUGE = 1e-7
# Points over which the spread of a torus is taken.
PROBES = 1024


@dataclass(frozen=True)
class Uncertainty:
    """The errors of a least-squares fit to these samples. `fixed` frequencies have none."""

    fit: LinearFit
    samples: Samples
    fixed: bool

    @property
    def frequency_errors(self) -> Tensor:
        """Standard errors of ω, with the phases and coefficients profiled out.

        They are those of independent noise, unless the blocks of samples disagree about ω by more
        than that noise explains. Then they come from the disagreement (the sandwich estimator).
        """
        return (self._covariance.diagonal()[: self.fit.model.dim] * self._inflation).sqrt()

    def variances(self, owners: Tensor, times: Tensor) -> Tensor:
        """The mean square error of the fitted curve in these recordings at these times."""
        model, inflation = self.fit.model, self._inflation
        growth = torch.cat([inflation, inflation.mean().expand(len(self._covariance) - model.dim)])
        covariance = self._covariance * growth.sqrt().outer(growth.sqrt())
        directions = torch.eye(len(covariance), dtype=covariance.dtype)
        parts = []
        for rows in self._slices(len(times), len(covariance), len(self._coupling[1])):
            theta = model.phases[owners[rows]] + times[rows, None] * model.frequencies
            effects = self._effects(theta, owners[rows], times[rows], directions)
            drift = (effects @ covariance * effects).sum(-1)
            parts.append(drift + inflation.mean() * self._at_known_frequencies(theta, owners[rows]))
        # Once the phase is lost, the error is that between two unrelated points of the torus.
        power = model.at(fourier.scatter(PROBES, model.dim)).var(0)
        return (torch.cat(parts) + self._omitted).minimum(2 * power + model.noise**2)

    def _slices(self, points: int, *widths: int) -> tuple[Tensor, ...]:
        model = self.fit.model
        width = len(model.noise) * max(len(model.coefficients), *widths)
        return torch.arange(points).split(max(1, CHUNK // width))

    @cached_property
    def _system(self) -> Linearisation:
        return Linearisation.at(self.fit, self.samples)

    @cached_property
    def _omitted(self) -> Tensor:
        return modes.omitted_variance(self.fit.model, self.samples)

    @cached_property
    def _eliminated(self) -> tuple[Tensor, Tensor]:
        """How far the best phases move back as ω and the warp move, and the curvature in those."""
        follow, curvature = self._system.eliminate_phases(RIDGE)
        return follow[..., :-1], curvature[:, :-1]

    @cached_property
    def _absorbed(self) -> Tensor:
        """How far the best coefficients move back, (basis, state, shared)."""
        model, system = self.fit.model, self._system
        by_phases = einsum(self._eliminated[0], system.absorbed, "r k j, r k p -> j p")
        whitened = system.absorbed_shared - by_phases
        whitened = rearrange(whitened, "j (c basis) -> c basis j", c=len(model.noise))
        solved = torch.linalg.solve_triangular(self.fit.factor.mT, whitened, upper=True)
        return solved.transpose(0, 1) * model.noise[:, None]

    def _effects(self, theta: Tensor, owners: Tensor, times: Tensor, directions: Tensor) -> Tensor:
        """∂x along directions of ω and the warp, with the phases and the coefficients following."""
        model = self.fit.model
        basis = model.basis(theta)
        tangents, direct = model.sensitivities(theta, times, basis).tensor_split([model.dim], -1)
        absorbed = torch.tensordot(basis, self._absorbed @ directions, 1)
        return (
            direct @ directions - tangents @ (self._eliminated[0][owners] @ directions) - absorbed
        )

    @cached_property
    def _covariance(self) -> Tensor:
        """That of ω and the warp under independent noise."""
        curvature, first = self._eliminated[1], self.fit.model.dim * self.fixed
        covariance = torch.zeros_like(curvature)
        covariance[first:, first:] = torch.linalg.pinv(curvature[first:, first:], hermitian=True)
        return covariance

    @property
    def warp_variances(self) -> Tensor:
        """Those of the warp's coefficients, shaped like them."""
        return self._covariance.diagonal().view(-1, self.fit.model.dim)[1:]

    @cached_property
    def _inflation(self) -> Tensor:
        """The factor by which each frequency's variance is really larger."""
        model, samples = self.fit.model, self.samples
        theta, residuals = model.angles(samples), model.residuals(samples)
        covariance = self._covariance
        if self.fixed:
            covariance = torch.linalg.pinv(self._eliminated[1], hermitian=True)
        both = theta.new_zeros(int(samples.blocks[-1]) + 1, 2, model.dim)
        for rows in self._slices(len(samples), len(covariance)):
            where = (theta[rows], samples.owners[rows], samples.times[rows])
            influence = self._effects(*where, covariance[:, : model.dim])
            weighted = influence * (samples.weights[rows] / model.noise**2)[..., None]
            pulls, shares = weighted * residuals[rows, :, None], weighted * influence
            both.index_add_(0, samples.blocks[rows], torch.stack([pulls, shares], 1).sum(2))
        pulls, shares = both.unbind(1)
        # Blocks far from the middle of a recording weigh most, so fewer of them really count.
        freedom = (shares.sum(0) ** 2 / shares.square().sum(0) - 1).clamp(min=1)
        inflation = pulls.square().sum(0) * (1 + 1 / freedom) / shares.sum(0)
        limit = torch.as_tensor(stats.chi2.isf(CORRELATION_LEVEL, freedom.numpy())) / freedom
        return inflation.where(inflation > limit, 1)

    @cached_property
    def _coupling(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Q, s and V of U = Q diag(s) V, and the roots that whiten the phases.

        U is how the whitened coefficients follow the whitened phases, whose covariance is
        therefore (I − UUᵀ)⁻¹.
        """
        model, roots = self.fit.model, self._system.phase_roots(RIDGE)
        coupling = (roots @ self._system.absorbed).flatten(0, 1)
        left, sizes, right = torch.linalg.svd(coupling, full_matrices=False)
        left, right = left.unflatten(0, (-1, model.dim)), right.unflatten(1, (len(model.noise), -1))
        return left, sizes, right, roots

    def _at_known_frequencies(self, theta: Tensor, owners: Tensor) -> Tensor:
        """The variance that the errors of the phases and the modes give, (points, state)."""
        model, (left, sizes, right, roots) = self.fit.model, self._coupling
        basis = model.basis(theta).T.expand(len(model.noise), -1, -1)
        by_modes = whiten(self.fit.factor, basis)
        by_phases = model.tangents(theta) / model.noise[:, None] @ roots[owners].mT
        direct = by_phases @ left[owners]
        shared = direct - sizes * einsum(right, by_modes, "j c b, c b p -> p c j")
        stiffness = 1 - sizes**2
        variances = (shared**2 / stiffness).where(stiffness > GAUGE, 0).sum(-1)
        variances += by_modes.square().sum(1).T + by_phases.square().sum(-1)
        return (variances - direct.square().sum(-1)).clamp(min=0) * model.noise**2
