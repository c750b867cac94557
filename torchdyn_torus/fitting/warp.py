"""A change of angles, φ = θ + u(θ), that lets few modes describe a sharp or modulated motion."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..geometry import fourier

# The modes of a warp: HARMONICS harmonics of each angle, and mixed ones up to MIXED_ORDER[dim].
HARMONICS = 6
MIXED_ORDER = {1: 0, 2: 3, 3: 2}
# The power of the state's speed at which each angle turns in the initial warp. At 1 the angle would
# measure arc length.
SPEED_EXPONENT = 0.7
# Beyond the initial warp, a mode of order n is expected to have PRIOR_AMPLITUDE / n radians.
PRIOR_AMPLITUDE = 0.3
# Points over which a mean on the torus is taken.
PROBES = 1024


@dataclass(frozen=True)
class Warp:
    """The change of angles φ = θ + u(θ), where u is a Fourier series with no mean.

    Attributes:
        wavevectors: (modes, dim).
        coefficients: The cosine and sine of each mode, (2 modes, dim).
        prior: The inverse of the variance that each coefficient is expected to have.
    """

    wavevectors: Tensor
    coefficients: Tensor
    prior: Tensor

    @classmethod
    def by_arc_length(cls, tangents: Callable[[Tensor], Tensor], dim: int) -> "Warp":
        """The warp that spends more of each angle where a torus with these tangents is fast."""
        mixed = fourier.box([MIXED_ORDER[dim]] * dim)
        mixed = mixed[(mixed.abs().sum(1) <= MIXED_ORDER[dim]) & (mixed.count_nonzero(1) > 1)]
        pure = torch.kron(torch.eye(dim, dtype=torch.long), torch.arange(1, HARMONICS + 1)[:, None])
        wavevectors = torch.cat([pure, mixed])
        orders = wavevectors.abs().sum(1, keepdim=True).double()

        theta = fourier.scatter(PROBES, dim)
        speeds = tangents(theta).norm(dim=1) ** SPEED_EXPONENT
        rates = 2 * fourier.basis(theta, wavevectors).T @ (speeds / speeds.sum(0))
        # Each angle integrates its own harmonics of its rate, tapered so that they do not ring.
        gains = (wavevectors == orders) * (-2 * (orders / HARMONICS) ** 2).exp() / orders
        cosine, sine = (fourier.pairs(rates) * gains[:, None]).unbind(1)
        variances = (cosine**2 + sine**2) / 2 + (PRIOR_AMPLITUDE / orders) ** 2
        coefficients = torch.stack([-sine, cosine], 1).flatten(0, 1)
        return cls(wavevectors, coefficients, 1 / variances.repeat_interleave(2, 0))

    def __call__(self, theta: Tensor) -> Tensor:
        return theta + self.basis(theta) @ self.coefficients

    def basis(self, theta: Tensor) -> Tensor:
        return fourier.basis(theta, self.wavevectors)[..., 1:]

    def jacobian(self, theta: Tensor) -> Tensor:
        """∂φ/∂θ, (..., dim, dim)."""
        series = torch.nn.functional.pad(self.coefficients, (0, 0, 1, 0))
        gradient = fourier.gradient(series, self.wavevectors)[1:]
        return torch.eye(theta.shape[-1]) + torch.tensordot(self.basis(theta), gradient, 1)

    @property
    def cost(self) -> float:
        """The prior's penalty, in χ²."""
        return float((self.prior * self.coefficients**2).sum())

    def moved(self, change: Tensor) -> "Warp":
        return replace(self, coefficients=self.coefficients + change.view_as(self.coefficients))
