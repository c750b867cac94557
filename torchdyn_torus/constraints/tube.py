"""A tube around a torus, and the velocities that make the torus invariant and attracting there."""

import math
from dataclasses import dataclass

import torch
from scipy.linalg import null_space
from torch import Tensor

from ..fields import Field, Stepping
from ..fields.forcing import CLOCK
from ..geometry import fourier
from ..geometry.torus import Torus, left_inverse
from . import orbits
from .smoothing import smoothed

# Phases at which the torus's geometry is computed once, by dimension.
POOL = {1: 2048, 2: 4096, 3: 8192}
# The tube stays within this share of the distance at which it would fold onto itself, which is
# measured against so many points of the torus.
REACH_SHARE = 0.5
REACH_POINTS = 512
# The narrowest that a tube gets, as a share of its radius.
NARROWEST = 0.1
# Detail along a cycle is smoothed away below this share of the radius.
BLUR = 0.2
# The default rate of attraction, as a share of the rate at which the state typically turns.
RATE_SHARE = 0.5


@dataclass(frozen=True)
class Geometry:
    """A torus at some phases, in its `unit`. Only the angles that no clock drives have tangents.

    Attributes:
        states: K, (phases, state).
        tangents: DK, (phases, state, free).
        duals: DK⁺, (phases, free, state).
    """

    states: Tensor
    tangents: Tensor
    duals: Tensor

    def normal_part(self, places: Tensor, vectors: Tensor) -> Tensor:
        along = self.tangents[places] @ (self.duals[places] @ vectors[..., None])
        return vectors - along[..., 0]


class Tube:
    """The `Constraint` that makes a torus invariant, and attracting at an imposed rate.

    At an offset v normal to the torus, the target is f(K + v) = DK ω + (Ṗ − γP) v, where P
    projects on the normal space. So v turns with that space and shrinks at the rate γ, and the
    phase advances at ω throughout the tube. A step of size h is to take K(θ) + v to
    K(θ + ωh) + w, where w is normal there and e^{−γh} times as long as v.

    Attributes:
        free: The directions in θ that leave a forcing's clock as it is, (dim, free).
        here: The geometry at a pool of phases.
        rate: γ.
    """

    imposed = True

    def __init__(
        self,
        torus: Torus,
        radius: float,
        rate: float | None,
        forced: bool,
        frequency_error: float = 0.0,
    ) -> None:
        self.frequency_error = frequency_error
        torus = torus if forced else smoothed(torus, BLUR * radius)
        self.torus, self.radius, self.forced = torus, radius, forced
        self.unit, self.speed = torus.unit, torus.speed
        self.rate = RATE_SHARE * self.speed if rate is None else rate
        self.free = torch.eye(torus.dim, dtype=torch.float64)
        if forced:
            self.free = torch.from_numpy(null_space(torus.wavevectors[clock_mode(torus), None]))
        self.directions = len(self.unit) - CLOCK * forced - self.free.shape[1]
        self.theta = fourier.scatter(POOL[torus.dim], torus.dim)
        self.here = self.geometry(self.theta)
        rates = torus.wavevectors.double() @ torus.frequencies
        motion = fourier.derivative(torus.coefficients, rates) / self.unit
        hodograph = Torus.from_series(torus.frequencies, torus.wavevectors, motion)
        self._velocities = hodograph(self.theta)
        self._turning = hodograph.tangents(self.theta) @ self.free
        reach = _reach(self.here.states, torus.tangents(self.theta) / self.unit[:, None])
        self._radii = (REACH_SHARE * reach).clamp(NARROWEST * radius, radius)
        self._later: dict[float, Geometry] = {}

    def geometry(self, theta: Tensor) -> Geometry:
        tangents = self.torus.tangents(theta) @ self.free / self.unit[:, None]
        return Geometry(self.torus(theta) / self.unit, tangents, left_inverse(tangents))

    def normals(self, places: Tensor, generator: torch.Generator) -> Tensor:
        """Random offsets from the torus to the tube's wall, at these places in the pool."""
        noise = torch.randn(len(places), len(self.unit), generator=generator).double()
        if self.forced:
            noise[:, -CLOCK:] = 0
        noise = self.here.normal_part(places, noise)
        return noise * (self._radii[places] / noise.norm(dim=1))[:, None]

    def draw(
        self, count: int, generator: torch.Generator, depth: float, step: float | None
    ) -> tuple[Tensor, Tensor]:
        """States within this share of the radius, and their velocities: the mean ones of a step."""
        return self._targets(*self._offsets(count, generator, depth), step)

    def draw_pairs(
        self, count: int, generator: torch.Generator, step: float | None
    ) -> tuple[Tensor, Tensor]:
        """The same for states on the torus, each followed by one beside it on the tube's wall."""
        places = torch.randint(len(self.theta), (count,), generator=generator)
        offsets = self.normals(places, generator)
        offsets = torch.stack([0 * offsets, offsets], 1).flatten(0, 1)
        return self._targets(places.repeat_interleave(2), offsets, step)

    def draw_tangents(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """States, and what to add to their velocities to raise each free frequency by 1."""
        places, offsets = self._offsets(count, generator, 1.0)
        states = (self.here.states[places] + offsets) * self.unit
        return states, self.here.tangents[places] * self.unit[:, None]

    def distance(self, states: Tensor) -> Tensor:
        return self.torus.distance(states)

    def follow(self, field: Field, stepping: Stepping | None, lengthen: int) -> orbits.Orbits:
        return orbits.follow(field, self, stepping, lengthen)

    def attraction(self, field: Field, stepping: Stepping | None) -> float:
        return orbits.attraction(field, self, stepping)

    def _targets(
        self, places: Tensor, offsets: Tensor, step: float | None
    ) -> tuple[Tensor, Tensor]:
        points = self.here.states[places] + offsets
        if step is None:
            swing = -(offsets[:, None] @ self._turning[places] @ self.here.duals[places])[:, 0]
            velocities = self._velocities[places] + swing - self.rate * offsets
        else:
            if step not in self._later:
                self._later[step] = self.geometry(self.theta + step * self.torus.frequencies)
            later = self._later[step]
            turned = torch.nn.functional.normalize(later.normal_part(places, offsets), dim=1)
            length = math.exp(-self.rate * step) * offsets.norm(dim=1, keepdim=True)
            velocities = (later.states[places] + length * turned - points) / step
        return points * self.unit, velocities * self.unit

    def _offsets(
        self, count: int, generator: torch.Generator, depth: float
    ) -> tuple[Tensor, Tensor]:
        places = torch.randint(len(self.theta), (count,), generator=generator)
        # Squaring keeps most points near the torus, where forecasts spend their time.
        depths = depth * torch.rand(count, 1, generator=generator).square()
        return places, depths * self.normals(places, generator)


def clock_mode(torus: Torus) -> int:
    """The number of the mode that a forced torus's clock turns with."""
    return int(fourier.pairs(torus.coefficients)[..., -CLOCK:].square().sum((1, 2)).argmax())


def _reach(states: Tensor, tangents: Tensor) -> Tensor:
    """At each point, the radius of the largest tangent ball that holds no other point."""
    others, bends = states[:REACH_POINTS], []
    frames = torch.linalg.qr(tangents).Q.mT
    # Small blocks stay in the processor's cache.
    for points, frame in zip(states.split(128), frames.split(128), strict=True):
        along = (frame @ others.T - frame @ points[..., None]).square().sum(1)
        squares = torch.cdist(points, others).square()
        bends.append(((squares - along) / squares.square()).where(squares > 1e-8, 0).amax(1))
    return torch.cat(bends).clamp(min=0).rsqrt() / 2
