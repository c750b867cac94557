"""A vector field made of Gaussian kernels: smooth, and linear in what is fitted."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..fields.forcing import CLOCK, clock_field
from ..geometry.features import gaussian_kernel


@dataclass(frozen=True)
class KernelField:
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
        features = gaussian_kernel((x - self.center) / self.scale, self.centers, self.width)
        values = features @ self.coefficients * self.scale[: self.coefficients.shape[1]]
        if self.forcing is None:
            return values
        return torch.cat([values, clock_field(x[..., -CLOCK:], self.forcing)], -1)

    def slopes(self, z: Tensor) -> Tensor:
        """Df among the fitted channels at standardised states z, (..., fitted, fitted)."""
        size = self.coefficients.shape[1]
        features = gaussian_kernel(z, self.centers, self.width)
        moments = features @ (self.coefficients[..., None] * self.centers[:, None, :size]).flatten(
            1
        )
        means = (features @ self.coefficients)[..., None] * z[..., None, :size]
        return (moments.unflatten(-1, (size, size)) - means) / self.width**2
