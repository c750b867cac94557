"""A vector field made of Gaussian bumps: smooth, and linear in what is fitted."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...forcing import CLOCK, clock_field

# A centre is added while some state has this much of its prior variance left unexplained.
UNEXPLAINED = 1e-11


@dataclass(frozen=True)
class Bumps:
    """Features of standardised states, whose products approximate a Gaussian kernel."""

    centers: Tensor
    width: float
    mixing: Tensor

    @classmethod
    def over(cls, states: Tensor, width: float, most: int) -> "Bumps":
        """Centres by pivoted Cholesky: each is the state that the earlier ones explain least."""
        factor, left = states.new_zeros(most, len(states)), states.new_ones(len(states))
        pivots: list[int] = []
        while len(pivots) < most and left.max() > UNEXPLAINED:
            pivot, done = int(left.argmax()), factor[: len(pivots)]
            column = _kernel(states[pivot, None], states, width)[0] - done[:, pivot] @ done
            factor[len(pivots)] = column / left[pivot].sqrt()
            left = left - factor[len(pivots)].square()
            pivots.append(pivot)
        triangle, identity = factor[: len(pivots), pivots], torch.eye(len(pivots)).to(states)
        mixing = torch.linalg.solve_triangular(triangle, identity, upper=True)
        return cls(states[pivots], width, mixing)

    def __call__(self, states: Tensor) -> Tensor:
        return _kernel(states, self.centers, self.width) @ self.mixing


@dataclass(frozen=True)
class Law:
    """f(x) = scale · Σ cⱼ exp(−‖(x − center) / scale − zⱼ‖² / 2 width²).

    Under `forcing`, the last two channels are the clock, whose motion is known.
    """

    center: Tensor
    scale: Tensor
    centers: Tensor
    width: float
    coefficients: Tensor
    forcing: float | None

    def __call__(self, x: Tensor) -> Tensor:
        bumps = _kernel((x - self.center) / self.scale, self.centers, self.width)
        values = bumps @ self.coefficients * self.scale[: self.coefficients.shape[1]]
        if self.forcing is None:
            return values
        return torch.cat([values, clock_field(x[..., -CLOCK:], self.forcing)], -1)

    def slopes(self, z: Tensor) -> Tensor:
        """Df among the fitted channels at standardised states z, (..., fitted, fitted)."""
        size = self.coefficients.shape[1]
        bumps = _kernel(z, self.centers, self.width)
        moments = bumps @ (self.coefficients[..., None] * self.centers[:, None, :size]).flatten(1)
        means = (bumps @ self.coefficients)[..., None] * z[..., None, :size]
        return (moments.unflatten(-1, (size, size)) - means) / self.width**2


def _kernel(states: Tensor, centers: Tensor, width: float) -> Tensor:
    squares = states.square().sum(-1, keepdim=True) + centers.square().sum(-1)
    return ((states @ centers.T - squares / 2) / width**2).exp()
