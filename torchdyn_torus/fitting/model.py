"""A torus and each recording's place on it, as they are while being fitted."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..geometry import fourier
from ..geometry.embedding import obstruction
from ..geometry.torus import Torus
from .samples import Samples
from .warp import PROBES, Warp

# Numbers in one slice of the Fourier basis: small enough to stay in the processor's cache.
CHUNK = 2**19
# The variance on the torus, as a share of its noise's, above which a channel counts as oscillating.
MOVING = 0.1


@dataclass(frozen=True)
class Model:
    """x(t) = K(θᵣ + ωt) for each recording r, in the units of `Samples`.

    Attributes:
        frequencies: ω, (dim,).
        phases: θᵣ, (recordings, dim).
        wavevectors: (modes, dim).
        coefficients: (1 + 2 modes, state).
        noise: Each channel's standard deviation about the model, at a weight of 1.
        warp: If there is one, the series is in the angles φ(θ) that it gives.
        prior: The noise's variance over each coefficient's prior variance, shaped like the
            coefficients. It is added to the diagonal of each channel's normal equations. A change
            of the modes drops it.
    """

    frequencies: Tensor
    phases: Tensor
    wavevectors: Tensor
    coefficients: Tensor
    noise: Tensor
    warp: Warp | None = None
    prior: Tensor | None = None

    @classmethod
    def constant(cls, samples: Samples) -> "Model":
        """The model with no angle."""
        zeros = samples.values.new_zeros
        size = samples.values.shape[1]
        nothing = torch.zeros(0, 0, dtype=torch.long)
        return cls(zeros(0), zeros(samples.count, 0), nothing, zeros(1, size), zeros(size) + 1)

    @property
    def dim(self) -> int:
        return len(self.frequencies)

    @cached_property
    def embeds(self) -> bool:
        """Whether each state on the torus has one velocity."""
        return self.dim > 0 and obstruction(self.torus()) is None

    @property
    def unit_modes(self) -> Tensor:
        """True for the modes that are one angle alone. Without them the angles mean nothing."""
        return self.wavevectors.abs().sum(1) == 1

    def angles(self, samples: Samples) -> Tensor:
        """θ at each sample, (samples, dim)."""
        phases = self.phases.index_select(0, samples.recording_index)
        return phases.addcmul(samples.times[:, None], self.frequencies)

    @property
    def power(self) -> Tensor:
        """Each channel's variance over the torus."""
        if self.warp:
            return self.at(fourier.scatter(PROBES, self.dim)).var(0)
        return self.coefficients[1:].square().sum(0) / 2

    def basis(self, theta: Tensor) -> Tensor:
        """The functions that the coefficients multiply, along a new last axis.

        Sines are several times faster in float32, whose rounding is far below `NOISE_FLOOR`.
        """
        angles = self.warp(theta) if self.warp else theta
        return self._waves(fourier.wrap(angles).float()).double()

    @cached_property
    def _waves(self) -> Callable[[Tensor], Tensor]:
        return fourier.Basis(self.wavevectors.float())

    def at(self, theta: Tensor, coefficients: Tensor | None = None) -> Tensor:
        """K(θ) for θ of shape (points, dim), or another series (basis, ...) of the same modes."""
        series = self.coefficients if coefficients is None else coefficients
        parts = theta.split(max(1, CHUNK // len(series)))
        values = [self.basis(part) @ series.flatten(1) for part in parts]
        return torch.cat(values).unflatten(1, series.shape[1:])

    @cached_property
    def gradient(self) -> Tensor:
        """The coefficients of the series' derivatives in its own angles, (basis, state, dim)."""
        return fourier.gradient(self.coefficients, self.wavevectors)

    def tangents(self, theta: Tensor) -> Tensor:
        """DK(θ), (points, state, dim)."""
        slopes = self.at(theta, self.gradient)
        return slopes @ self.warp.jacobian(theta) if self.warp else slopes

    def sensitivities(self, theta: Tensor, times: Tensor, basis: Tensor) -> Tensor:
        """∂x/∂(θᵣ, ω, the warp's coefficients), shaped (..., state, parameters)."""
        slopes = (basis @ self.gradient.flatten(1)).unflatten(-1, (-1, self.dim))
        if self.warp is None:
            return torch.cat([slopes, slopes * times[..., None, None]], -1)
        tangents = slopes @ self.warp.jacobian(theta)
        by_warp = self.warp.basis(theta)[..., None, :, None] * slopes[..., None, :]
        return torch.cat([tangents, tangents * times[..., None, None], by_warp.flatten(-2)], -1)

    def moved(self, phases: Tensor, shared: Tensor) -> "Model":
        """The model after a step in its phases and in the `shared` parameters: ω, then the warp."""
        return replace(
            self,
            phases=self.phases + phases,
            frequencies=self.frequencies + shared[: self.dim],
            warp=self.warp and self.warp.moved(shared[self.dim :]),
        )

    def residuals(self, samples: Samples) -> Tensor:
        """x − K(θ), and 0 where x is missing."""
        return (samples.values - self.at(self.angles(samples))) * (samples.weights > 0)

    def size(self, squares: Tensor) -> float:
        """Per-channel mean squares as one share of the spread of the channels that oscillate."""
        power = self.power
        moving = power > MOVING * self.noise**2
        moving = moving if moving.any() else ~moving
        return float((squares[moving].sum() / (power + self.noise**2)[moving].sum()).sqrt())

    def torus(self) -> Torus:
        """The torus of a model without a warp, in the same units."""
        # During the search a frequency may be negative, which is the same motion in −θ.
        signs = torch.where(self.frequencies < 0, -1, 1)
        frequencies = self.frequencies.abs().clamp(min=torch.finfo(torch.float64).eps)
        return Torus.from_series(frequencies, self.wavevectors * signs, self.coefficients)

    def with_modes(self, wavevectors: Tensor) -> "Model":
        """The model with further modes, of amplitude zero."""
        zeros = self.coefficients.new_zeros(2 * len(wavevectors), len(self.noise))
        return replace(
            self,
            wavevectors=torch.cat([self.wavevectors, wavevectors]),
            coefficients=torch.cat([self.coefficients, zeros]),
            prior=None,
        )

    def with_angle(self, frequency: float, phases: Tensor) -> "Model":
        """The model with one more angle and its unit mode."""
        wider = replace(
            self,
            frequencies=torch.cat([self.frequencies, self.frequencies.new_tensor([frequency])]),
            phases=torch.cat([self.phases, phases[:, None]], 1),
            wavevectors=torch.nn.functional.pad(self.wavevectors, (0, 1)),
        )
        return wider.with_modes(torch.eye(wider.dim, dtype=torch.long)[-1:])

    def keeping(self, modes: Tensor) -> "Model":
        """The model with only the modes at these indices."""
        coefficients = self.coefficients[fourier.columns(modes)]
        wavevectors = self.wavevectors[modes]
        return replace(self, wavevectors=wavevectors, coefficients=coefficients, prior=None)
