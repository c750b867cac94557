"""A field's invariance equation and its linearisation, on a grid over a torus."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..fields import Precise
from ..geometry import spectral
from ..geometry.torus import Torus, left_inverse
from .steps import generator, shifted

# The share of the Nyquist wavenumber past which modes are kept empty, so that products do not alias
# onto the rest.
KEPT = 0.8
# The least thickness that the torus is taken to have in any direction, as a share of its widest. It
# limits how far the coordinates stretch that direction.
MIN_THICKNESS = 0.3
# The relative difference between the field and a channel's velocity on the torus, above which that
# channel's spread is unreliable.
MAX_CHANNEL_RESIDUAL = 0.3
# Maximum number of points in a grid, and of entries in its Jacobians.
MAX_POINTS = 150_000
MAX_ENTRIES = 10_000_000


@dataclass(frozen=True)
class Collocation:
    """K on a grid, (*sizes, state), in coordinates y for which the state is y @ `axes`."""

    field: Precise
    axes: Tensor
    frequencies: Tensor
    states: Tensor

    @classmethod
    def on(cls, field: Precise, torus: Torus, points: int = MAX_POINTS) -> "Collocation":
        """The torus on a grid that holds its modes, or as many of them as `points` allows."""
        if torus.state_size <= torus.dim or not torus.spread.any():
            raise ValueError(
                f"A torus of {torus.dim} frequencies in {torus.state_size} channels, or with no "
                "amplitude, has no normal directions. Pass one in the field's whole state."
            )
        torus = Torus.from_series(torus.frequencies, torus.wavevectors, torus.coefficients)
        sizes = [max(16, spectral.grid_size(2 * mode / KEPT + 1)) for mode in torus.modes]
        while not _affordable(sizes, torus.state_size, points) and max(sizes) > 8:
            sizes[sizes.index(max(sizes))] -= 4
        states = spectral.sample(torus.wavevectors, torus.coefficients, sizes)
        unit = _units(field, torus, states)
        # The rounder the torus, the fewer modes its normal spaces have.
        waves = torus.coefficients[1:] / unit
        variances, directions = torch.linalg.eigh(waves.T @ waves / 2)
        # The basic modes' own planes are rounded even where many channels repeat one of them.
        widest, basic = variances[-1].repeat(len(unit)), 2 * torus.dim
        widest[-basic:].clamp_(max=basic)
        lengths = variances.maximum(MIN_THICKNESS**2 * widest).sqrt()
        axes = (directions * lengths) @ directions.T * unit
        return cls(field, axes, torus.frequencies, states @ axes.inverse())

    @property
    def dim(self) -> int:
        return len(self.frequencies)

    @property
    def width(self) -> int:
        """The number of normal directions."""
        return len(self.axes) - self.dim

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.states.shape[:-1])

    @cached_property
    def spread(self) -> float:
        return float(self.states.flatten(0, -2).var(0).sum().sqrt())

    @cached_property
    def velocities(self) -> Tensor:
        return spectral.along(self.states, self.frequencies)

    @cached_property
    def speed(self) -> float:
        return size_of(self.velocities)

    @cached_property
    def defect(self) -> Tensor:
        """R = f(K) − DK ω, or by how much a solver's step through each phase misses, over h."""
        if (stepping := self.field.stepping) is None:
            return self._on_grid(self.field(self._for_field(self.states))) - self.velocities
        before, after = (self._shifted(side * stepping.size / 2) for side in (-1, 1))
        reached = self._on_grid(self.field.advance(self._for_field(before), stepping))
        return (reached - after) / stepping.size

    @cached_property
    def residual(self) -> float:
        """The size of R as a share of the speed. It is NaN if the field is."""
        return size_of(self.defect) / max(self.speed, 1e-300)

    @cached_property
    def jacobians(self) -> Tensor:
        """A = Df(K), or the A whose flow over each of a solver's steps is that step's Jacobian."""
        stepping = self.field.stepping
        # Fourth-order steps differ from the flow by less than the exponents' stated error.
        if stepping is None or (stepping.solver == "rk4" and self.field.field.forcing is None):
            return self._jacobians_on_grid(self.field.jacobian(self._for_field(self.states)))
        before = self._for_field(self._shifted(-stepping.size / 2))
        steps = self._jacobians_on_grid(self.field.jacobian(before, stepping))
        return generator(steps, self.frequencies, stepping.size)

    @cached_property
    def tangents(self) -> Tensor:
        return spectral.gradient(self.states, self.dim)

    @cached_property
    def turning(self) -> Tensor:
        """The rate of change of DK along the flow."""
        return spectral.gradient(self.velocities, self.dim)

    @cached_property
    def duals(self) -> Tensor:
        return left_inverse(self.tangents)

    @cached_property
    def projectors(self) -> Tensor:
        """P, the orthogonal projectors onto the normal spaces."""
        return torch.eye(len(self.axes)) - self.tangents @ self.duals

    @cached_property
    def swing(self) -> Tensor:
        """W = P D(DK ω) DK⁺, for which Ṗ = −W − Wᵀ."""
        return self.projectors @ self.turning @ self.duals

    @cached_property
    def normal_flow(self) -> Tensor:
        """B, for which a normal offset follows v̇ = Bv.

        Tangent vectors stay tangent under B, and shrink or grow at the mean normal rate.
        """
        inner = self.projectors @ self.jacobians @ self.projectors
        mean = inner.diagonal(dim1=-2, dim2=-1).sum(-1).mean() / self.width
        return inner + self.swing - self.swing.mT + mean * (self.tangents @ self.duals)

    def refined(self, tails: Tensor, points: int = MAX_POINTS) -> "Collocation | None":
        """A grid half as fine again along the axes of the largest tails, if `points` allows."""
        for share in (0.3, 1.0):
            grown = zip(self.sizes, tails >= share * tails.max(), strict=True)
            sizes = [spectral.grid_size(1.5 * size) if grow else size for size, grow in grown]
            if sizes != list(self.sizes) and _affordable(sizes, len(self.axes), points):
                return replace(self, states=spectral.resampled(self.states, sizes))
        return None

    def _shifted(self, time: float) -> Tensor:
        return shifted(self.states, self.frequencies, time)

    def _for_field(self, states: Tensor) -> Tensor:
        return states.flatten(0, -2) @ self.axes

    def _on_grid(self, vectors: Tensor) -> Tensor:
        return (vectors @ self.axes.inverse()).reshape_as(self.states)

    def _jacobians_on_grid(self, matrices: Tensor) -> Tensor:
        return (self.axes.inverse().T @ (matrices @ self.axes.T)).unflatten(0, self.sizes)


def _units(field: Precise, torus: Torus, states: Tensor) -> Tensor:
    """Each channel's spread, except where that is mostly the torus's error and so says nothing."""
    velocities = spectral.along(states, torus.frequencies).flatten(0, -2)
    residuals, scale = field(states.flatten(0, -2)) - velocities, torus.scale
    unreliable = residuals.norm(dim=0) > MAX_CHANNEL_RESIDUAL * velocities.norm(dim=0)
    return scale.where(~unreliable, scale.clamp(min=torus.spread.square().mean().sqrt()))


def size_of(vectors: Tensor) -> float:
    """The root mean square length."""
    return float(vectors.square().sum(-1).mean().sqrt())


def _affordable(sizes: Sequence[int], state_size: int, points: int) -> bool:
    count = torch.Size(sizes).numel()
    # One axis alone is swept in sequence, a step for each point.
    return count <= points and count * state_size**2 <= MAX_ENTRIES and max(sizes) <= 4096
