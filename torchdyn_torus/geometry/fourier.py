"""Real Fourier series on a torus, as functions of plain tensors.

A series is a set of integer wavevectors, shaped (modes, dim) and holding one of each pair ±k, and
coefficients shaped (1 + 2 modes, state): the mean, then the cosine and the sine of each mode.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class Basis:
    """`basis` for fixed wavevectors, given in the dtype and on the device of the angles."""

    def __init__(self, wavevectors: Tensor) -> None:
        # One sine serves all three, so the result is written once: cos x = sin(x + π/2).
        rows = torch.nn.functional.pad(wavevectors.repeat_interleave(2, 0), (0, 0, 1, 0))
        self.orders, self.leads = rows.T.contiguous(), rows.new_zeros(rows.shape[0])
        self.leads[0] = self.leads[1::2] = math.pi / 2

    def __call__(self, theta: Tensor) -> Tensor:
        # Not a matrix product, which `set_float32_matmul_precision` may round to three digits.
        angles = self.leads.expand(*theta.shape[:-1], -1)
        for angle, orders in zip(theta[..., None].unbind(-2), self.orders.unbind(), strict=True):
            angles = angles.addcmul(angle, orders)
        return angles.sin()


def basis(theta: Tensor, wavevectors: Tensor) -> Tensor:
    """1, cos k·θ, sin k·θ, ... along a new last axis that replaces the angles."""
    return Basis(wavevectors.to(theta))(theta)


def pairs(coefficients: Tensor) -> Tensor:
    """The cosine and sine of each mode, as a view shaped (modes, 2, state)."""
    return coefficients[1:].unflatten(0, (len(coefficients) // 2, 2))


def columns(modes: Tensor) -> Tensor:
    """Where the mean and the given modes lie in the basis."""
    waves = torch.stack([2 * modes + 1, 2 * modes + 2], -1).flatten()
    return torch.cat([modes.new_zeros(1), waves])


def derivative(coefficients: Tensor, rates: Tensor) -> Tensor:
    """The coefficients of the derivative along a flow that turns each mode at its rate k·v."""
    cosine, sine = pairs(coefficients).unbind(1)
    rates = rates.to(coefficients)
    rates = rates[:, None] if rates.ndim == 1 else rates
    turned = torch.stack([sine * rates, -cosine * rates], 1).flatten(0, 1)
    return torch.cat([turned.new_zeros(1, *turned.shape[1:]), turned])


def gradient(coefficients: Tensor, wavevectors: Tensor) -> Tensor:
    """The coefficients of DK, shaped (1 + 2 modes, state, dim)."""
    return derivative(coefficients[..., None], wavevectors[:, None])


def leading_sign(wavevectors: Tensor) -> Tensor:
    """The sign of each vector's first non-zero entry. The member of ±k that is kept has +1."""
    first = (wavevectors != 0).int().argmax(-1, keepdim=True)
    return wavevectors.gather(-1, first).squeeze(-1).sign()


def box(highest: Sequence[int]) -> Tensor:
    """All wavevectors up to the highest mode on each axis, lowest order first."""
    axes = [torch.arange(-mode, mode + 1) for mode in highest]
    wavevectors = torch.cartesian_prod(*axes).reshape(-1, len(axes))
    wavevectors = wavevectors[leading_sign(wavevectors) > 0]
    return wavevectors[wavevectors.abs().sum(1).argsort(stable=True)]


def grid(sizes: Sequence[int]) -> Tensor:
    """Evenly spaced phases, shaped (points, dim) with the last axis running fastest."""
    axes = [torch.arange(size, dtype=torch.float64) * (math.tau / size) for size in sizes]
    return torch.cartesian_prod(*axes).reshape(-1, len(axes))


def scatter(count: int, dim: int) -> Tensor:
    """Evenly spread phases that no low mode aliases on, as it would on a grid."""
    sobol = torch.quasirandom.SobolEngine(dim, scramble=True, seed=0)
    return math.tau * sobol.draw(count, dtype=torch.float64)


def wrap(theta: Tensor) -> Tensor:
    """The same angles in [−π, π]."""
    return theta.sub((theta / math.tau).round(), alpha=math.tau)
