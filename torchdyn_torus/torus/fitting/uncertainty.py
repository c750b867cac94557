"""How far a fit's frequencies and forecasts may be from the truth, to first order in the noise."""

from dataclasses import dataclass
from functools import cached_property

import torch
from einops import einsum, rearrange
from scipy import stats
from torch import Tensor

from .. import fourier
from . import modes
from .refine import RIDGE, LinearFit, Linearisation, whiten
from .samples import CHUNK, Samples

# Residuals count as correlated once independent ones would scatter so much this rarely.
CORRELATION_LEVEL = 0.01
# A shift of all the phases that the modes undo to within this share changes no forecast.
GAUGE = 1e-7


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
        covariance, inflation = self._frequency_covariance
        return (covariance.diagonal() * inflation).sqrt() * (not self.fixed)

    def variances(self, owners: Tensor, times: Tensor) -> Tensor:
        """The mean square error of the fitted curve in these recordings at these times."""
        model = self.fit.model
        covariance, inflation = self._frequency_covariance
        covariance = covariance * inflation.sqrt().outer(inflation.sqrt()) * (not self.fixed)
        width = len(model.noise) * max(len(model.coefficients), len(self._coupling[1]))
        parts = []
        for rows in torch.arange(len(times)).split(max(1, CHUNK // width)):
            theta = model.phases[owners[rows]] + times[rows, None] * model.frequencies
            effects = self._effects(theta, owners[rows], times[rows])
            drift = (effects @ covariance * effects).sum(-1)
            parts.append(drift + inflation.mean() * self._at_known_frequencies(theta, owners[rows]))
        # Once the phase is lost, the error is that between two unrelated points of the torus.
        return (torch.cat(parts) + self._omitted).minimum(2 * model.power + model.noise**2)

    @cached_property
    def _system(self) -> Linearisation:
        return Linearisation.at(self.fit, self.samples)

    @cached_property
    def _omitted(self) -> Tensor:
        return modes.omitted_variance(self.fit.model, self.samples)

    @cached_property
    def _follow(self) -> Tensor:
        """How far each recording's best phases move back as ω moves, (recordings, dim, dim)."""
        return self._system.eliminate_phases(RIDGE)[0][..., :-1]

    def _effects(self, theta: Tensor, owners: Tensor, times: Tensor) -> Tensor:
        """∂x/∂ω with the phases and the coefficients following, (points, state, dim)."""
        model = self.fit.model
        slopes = fourier.gradient(model.coefficients, model.wavevectors)
        tangents, absorbed = model.at(theta, torch.stack([slopes, self._absorbed], 1)).unbind(1)
        return tangents * times[:, None, None] - tangents @ self._follow[owners] - absorbed

    @cached_property
    def _absorbed(self) -> Tensor:
        """How far the best coefficients move back as ω moves, (basis, state, dim)."""
        model, system = self.fit.model, self._system
        phases, frequencies = system.absorbed.chunk(2, 1)
        whitened = frequencies.sum(0) - einsum(self._follow, phases, "r k j, r k p -> j p")
        whitened = rearrange(whitened, "j (c basis) -> c basis j", c=len(model.noise))
        solved = torch.linalg.solve_triangular(self.fit.factor.mT, whitened, upper=True)
        return solved.transpose(0, 1) * model.noise[:, None]

    @cached_property
    def _frequency_covariance(self) -> tuple[Tensor, Tensor]:
        """That of independent noise, and the factor by which each variance is really larger."""
        model, samples = self.fit.model, self.samples
        design = self._effects(model.angles(samples), samples.owners, samples.times)
        weighted = design * (samples.weights / model.noise**2)[..., None]
        information = einsum(weighted, design, "s c i, s c j -> i j")
        covariance = torch.linalg.pinv(information, hermitian=True)

        pulls = einsum(weighted, model.residuals(samples), "s c i, s c -> s i") @ covariance
        shares = (design @ covariance * (weighted @ covariance)).sum(1)
        both = pulls.new_zeros(int(samples.blocks[-1]) + 1, 2, model.dim)
        both.index_add_(0, samples.blocks, torch.stack([pulls, shares], 1))
        pulls, shares = both.unbind(1)
        # Blocks far from the middle of a recording weigh most, so fewer of them really count.
        freedom = (shares.sum(0) ** 2 / shares.square().sum(0) - 1).clamp(min=1)
        inflation = pulls.square().sum(0) * (1 + 1 / freedom) / covariance.diagonal()
        limit = torch.as_tensor(stats.chi2.isf(CORRELATION_LEVEL, freedom.numpy())) / freedom
        return covariance, inflation.where(inflation > limit, 1)

    @cached_property
    def _coupling(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Q, s and V of U = Q diag(s) V, and the roots that whiten the phases.

        U is how the whitened coefficients follow the whitened phases, whose covariance is
        therefore (I − UUᵀ)⁻¹.
        """
        model, roots = self.fit.model, self._system.phase_roots(RIDGE)
        coupling = (roots @ self._system.absorbed[:, : model.dim]).flatten(0, 1)
        left, sizes, right = torch.linalg.svd(coupling, full_matrices=False)
        left, right = left.unflatten(0, (-1, model.dim)), right.unflatten(1, (len(model.noise), -1))
        return left, sizes, right, roots

    def _at_known_frequencies(self, theta: Tensor, owners: Tensor) -> Tensor:
        """The variance that the errors of the phases and the modes give, (points, state)."""
        model, (left, sizes, right, roots) = self.fit.model, self._coupling
        basis = fourier.basis(theta, model.wavevectors).T.expand(len(model.noise), -1, -1)
        by_modes = whiten(self.fit.factor, basis)
        by_phases = model.tangents(theta) / model.noise[:, None] @ roots[owners].mT
        direct = by_phases @ left[owners]
        shared = direct - sizes * einsum(right, by_modes, "j c b, c b p -> p c j")
        stiffness = 1 - sizes**2
        variances = (shared**2 / stiffness).where(stiffness > GAUGE, 0).sum(-1)
        variances += by_modes.square().sum(1).T + by_phases.square().sum(-1)
        return (variances - direct.square().sum(-1)).clamp(min=0) * model.noise**2
