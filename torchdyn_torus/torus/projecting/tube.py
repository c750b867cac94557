"""A tube around a torus, and the velocities that make the torus invariant and attracting there."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import fourier
from ..series import Torus, left_inverse

# Phases at which the torus's geometry is computed once, by dimension.
POOL = {1: 2048, 2: 4096, 3: 8192}
# The tube stays within this share of the distance at which it would fold onto itself.
REACH_SHARE = 0.5
REACH_POINTS = 512
# It is never narrowed to less than this share of its radius.
NARROWEST = 0.1
# The default rate of attraction, as a share of the rate at which the state typically turns.
RATE_SHARE = 0.5


@dataclass(frozen=True)
class Tube:
    """The geometry of a torus at a pool of phases, in units that give it a radius of 1.

    At an offset v normal to the torus, the target is f(K + v) = DK ω + (Ṗ − γP) v, where P
    projects on the normal space. So v turns with that space and shrinks at the rate γ, and the
    phase advances at ω throughout the tube.

    Attributes:
        unit: What each channel is divided by, (state,).
        states: K, (pool, state).
        velocities: DK ω, (pool, state).
        tangents: DK, (pool, state, dim).
        duals: DK⁺, (pool, dim, state).
        turning: The rate of change of DK along the flow, (pool, state, dim).
        radii: The tube's radius, (pool,).
        speed: The root mean square of the velocities.
        rate: γ.
    """

    unit: Tensor
    states: Tensor
    velocities: Tensor
    tangents: Tensor
    duals: Tensor
    turning: Tensor
    radii: Tensor
    speed: float
    rate: float

    @classmethod
    def around(cls, torus: Torus, radius: float, rate: float | None) -> "Tube":
        theta = fourier.scatter(POOL[torus.dim], torus.dim)
        unit = torus.scale * torus.state_size**0.5
        rates = torus.wavevectors.double() @ torus.frequencies
        motion = fourier.derivative(torus.coefficients, rates)
        hodograph = Torus.from_series(torus.frequencies, torus.wavevectors, motion)
        states, velocities = torus(theta) / unit, hodograph(theta) / unit
        tangents, turning = (part.tangents(theta) / unit[:, None] for part in (torus, hodograph))
        duals = left_inverse(tangents)
        radii = (REACH_SHARE * _reach(states, tangents)).clamp(NARROWEST * radius, radius)
        speed = float(velocities.square().sum(1).mean().sqrt())
        rate = RATE_SHARE * speed if rate is None else rate
        return cls(unit, states, velocities, tangents, duals, turning, radii, speed, rate)

    def normals(self, places: Tensor, generator: torch.Generator) -> Tensor:
        """Random offsets from the torus to the tube's wall, at these places in the pool."""
        noise = torch.randn(len(places), len(self.unit), 1, generator=generator).double()
        noise = (noise - self.tangents[places] @ (self.duals[places] @ noise))[..., 0]
        return noise * (self.radii[places] / noise.norm(dim=1))[:, None]

    def draw(
        self, count: int, generator: torch.Generator, depth: float = 1.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Places in the pool, points there within this share of the radius, and their targets."""
        places = torch.randint(len(self.states), (count,), generator=generator)
        # Squaring keeps most points near the torus, where forecasts spend their time.
        depths = depth * torch.rand(count, 1, generator=generator).square()
        offsets = depths * self.normals(places, generator)
        swing = -(offsets[:, None] @ self.turning[places] @ self.duals[places])[:, 0]
        targets = self.velocities[places] + swing - self.rate * offsets
        return places, self.states[places] + offsets, targets


def _reach(states: Tensor, tangents: Tensor) -> Tensor:
    """At each point, the radius of the largest tangent ball that holds no other point."""
    others = states[:REACH_POINTS]
    frames = torch.linalg.qr(tangents).Q.mT
    along = (frames @ others.T - frames @ states[..., None]).square().sum(1)
    squares = torch.cdist(states, others).square()
    across = (squares - along).clamp(min=1e-30).sqrt()
    return (squares / (2 * across)).where(squares > 1e-8, torch.inf).amin(1)
