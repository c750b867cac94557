"""How far a fit's frequencies and forecasts may be from the truth, to first order in the noise."""

from dataclasses import dataclass
from functools import cached_property

import torch
from einops import einsum, rearrange
from scipy import stats
from torch import Tensor

from . import modes
from .model import CHUNK
from .refine import RIDGE, LinearFit, basis_slices, whiten

# Significance level of the test for correlated residuals: the chance that independent ones scatter
# as much between blocks.
CORRELATION_LEVEL = 0.01
# A shift of all the phases changes no forecast if the modes undo all but the share GAUGE of it.
GAUGE = 1e-7


@dataclass(frozen=True)
class Uncertainty:
    """The errors of a least-squares fit. `fixed` frequencies have none."""

    fit: LinearFit
    fixed: bool

    @property
    def frequency_errors(self) -> Tensor:
        """Standard errors of ω, with the phases and coefficients profiled out.

        They are those of independent noise, unless the blocks of samples disagree about ω by more
        than that noise explains. Then they come from the disagreement (the sandwich estimator).
        """
        return (self._covariance.diagonal()[: self.fit.model.dim] * self._inflation).sqrt()

    def variances(self, recording_index: Tensor, times: Tensor) -> Tensor:
        """The mean square error of the fitted curve in these recordings at these times."""
        model, inflation = self.fit.model, self._inflation
        growth = torch.cat([inflation, inflation.mean().expand(len(self._covariance) - model.dim)])
        covariance = self._covariance * growth.sqrt().outer(growth.sqrt())
        directions = torch.eye(len(covariance), dtype=covariance.dtype)
        parts = []
        width = max(len(model.coefficients), len(covariance), len(self._coupling[1]))
        for rows in torch.arange(len(times)).split(max(1, CHUNK // width // len(model.noise))):
            recordings, when = recording_index[rows], times[rows]
            theta = model.phases[recordings] + when[:, None] * model.frequencies
            effects = self._effects(theta, model.basis(theta), recordings, when, directions)
            drift = (effects @ covariance * effects).sum(-1)
            parts.append(drift + inflation.mean() * self._at_known_frequencies(theta, recordings))
        # Once the phase is lost, the error is that between two unrelated points of the torus.
        return (torch.cat(parts) + self._omitted).minimum(2 * model.power + model.noise**2)

    @cached_property
    def _omitted(self) -> Tensor:
        return modes.omitted_variance(self.fit.model, self.fit.samples)

    @cached_property
    def _eliminated(self) -> tuple[Tensor, Tensor]:
        """How far the best phases move back as ω and the warp move, and the curvature in those."""
        follow, curvature = self.fit.system.eliminate_phases(RIDGE)
        return follow[..., :-1], curvature[:, :-1]

    @cached_property
    def _absorbed(self) -> Tensor:
        """How far the best coefficients move back with ω and the warp, (basis, state, shared)."""
        model, system = self.fit.model, self.fit.system
        by_phases = einsum(self._eliminated[0], system.absorbed, "r k j, r k p -> j p")
        whitened = system.absorbed_shared - by_phases
        whitened = rearrange(whitened, "j (c basis) -> c basis j", c=len(model.noise))
        solved = torch.linalg.solve_triangular(self.fit.factor.mT, whitened, upper=True)
        return solved.transpose(0, 1) * model.noise[:, None]

    def _effects(
        self,
        theta: Tensor,
        basis: Tensor,
        recording_index: Tensor,
        times: Tensor,
        directions: Tensor,
    ) -> Tensor:
        """∂x along directions of ω and the warp, with the phases and the coefficients following."""
        model, follow = self.fit.model, self._eliminated[0][recording_index] @ directions
        changes = torch.cat([-follow, directions.expand(len(follow), -1, -1)], 1)
        moved = model.sensitivities(theta, times, basis).flatten(1, -2) @ changes
        absorbed = torch.tensordot(basis, self._absorbed @ directions, 1)
        return moved.view_as(absorbed) - absorbed

    @cached_property
    def _covariance(self) -> Tensor:
        """The covariance of ω and the warp under independent noise."""
        curvature, first = self._eliminated[1], self.fit.model.dim * self.fixed
        covariance = torch.zeros_like(curvature)
        covariance[first:, first:] = torch.linalg.pinv(curvature[first:, first:], hermitian=True)
        return covariance

    @property
    def warp_variances(self) -> Tensor:
        """The variances of the warp's coefficients, shaped like them."""
        return self._covariance.diagonal().view(-1, self.fit.model.dim)[1:]

    @cached_property
    def _inflation(self) -> Tensor:
        """The factor by which correlated residuals enlarge each frequency's variance."""
        model = self.fit.model
        directions = torch.linalg.pinv(self._eliminated[1], hermitian=True)[:, : model.dim]
        sums, width = [], len(model.noise) * len(directions)
        for part, theta, basis in basis_slices(model, self.fit.samples, width):
            influence = self._effects(theta, basis, part.recording_index, part.times, directions)
            weighted = influence * (part.weights / model.noise**2)[..., None]
            residuals = (part.values - basis @ model.coefficients)[..., None]
            sums.append(torch.stack([weighted * residuals, weighted * influence]).sum((2, 3)))
        scores, shares = torch.cat(sums, 1)
        # Blocks far from the middle of a recording weigh most, so fewer of them really count.
        freedom = (shares.sum(0) ** 2 / shares.square().sum(0) - 1).clamp(min=1)
        inflation = scores.square().sum(0) * (1 + 1 / freedom) / shares.sum(0)
        limit = torch.as_tensor(stats.chi2.isf(CORRELATION_LEVEL, freedom.numpy())) / freedom
        return inflation.where(inflation > limit, 1)

    @cached_property
    def _coupling(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Q, s and V of U = Q diag(s) V, and the roots that whiten the phases.

        U is how the whitened coefficients follow the whitened phases, whose covariance is
        therefore (I − UUᵀ)⁻¹.
        """
        model, roots = self.fit.model, self.fit.system.phase_roots(RIDGE)
        coupling = (roots @ self.fit.system.absorbed).flatten(0, 1)
        left, sizes, right = torch.linalg.svd(coupling, full_matrices=False)
        left, right = left.unflatten(0, (-1, model.dim)), right.unflatten(1, (len(model.noise), -1))
        return left, sizes, right, roots

    def _at_known_frequencies(self, theta: Tensor, recording_index: Tensor) -> Tensor:
        """The variance that the errors of the phases and the modes give, (points, state)."""
        model, (left, sizes, right, roots) = self.fit.model, self._coupling
        basis = model.basis(theta).T.expand(len(model.noise), -1, -1)
        by_modes = whiten(self.fit.factor, basis)
        by_phases = model.tangents(theta) / model.noise[:, None] @ roots[recording_index].mT
        direct = by_phases @ left[recording_index]
        shared = direct - sizes * einsum(right, by_modes, "j c b, c b p -> p c j")
        stiffness = 1 - sizes**2
        variances = (shared**2 / stiffness).where(stiffness > GAUGE, 0).sum(-1)
        variances += by_modes.square().sum(1).T + by_phases.square().sum(-1)
        return (variances - direct.square().sum(-1)).clamp(min=0) * model.noise**2
