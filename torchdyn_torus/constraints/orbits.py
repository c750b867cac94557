"""Follows a field's own orbits near a torus, to measure what a forecast would meet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..fields import Field
from ..fields.stepping import Stepping
from ..geometry import fourier
from ..geometry.torus import Torus

if TYPE_CHECKING:
    from .tube import Tube

# Orbits that start on the torus, and orbits that start on the tube's wall.
ON_TORUS = 113
ON_WALL = 32
# Orbits on the torus start at the multiples of this vector, by dimension. Over that lattice each
# mode below the order 15 (7 with three angles) averages to zero, so no wobble is taken for drift.
LATTICE = {1: (1,), 2: (1, 15), 3: (1, 54, 91)}
# Orbits run for this many turns of the typical motion, or this many times 1/γ if that is longer.
TURNS = 4
DECAYS = 8
# The angle that the fastest motion covers in a step. Runge–Kutta then errs in frequency by
# 0.15⁴/120, four parts in a million.
STEP_ANGLE = 0.15
# The most solver steps of an orbit, and the stops at which its state is read.
MAX_STEPS = 2048
STOPS = 16
# The size of the offsets whose decay is measured: small for the torus, and large for float32.
NUDGE = 3e-3
# The time over which offsets decay, in units of 1/γ, and the last stops, at which the slowest
# direction has taken over.
SORTING = 10
SORTED = 6


@dataclass(frozen=True)
class Orbits:
    """What the orbits did.

    Attributes:
        drift: The field's frequencies less the torus's, along each free direction of a tube.
        relative: The largest such difference, as a share of its frequency.
        distance: How far from the torus the orbits ended, as a root mean square.
        furthest: The greatest such distance.
    """

    drift: Tensor
    relative: float
    distance: float
    furthest: float

    @classmethod
    def together(cls, each: Sequence["Orbits"]) -> "Orbits":
        """The drifts of several attractors' orbits in a row, and the worst of the other figures."""
        worst = torch.tensor([(one.relative, one.distance, one.furthest) for one in each]).amax(0)
        return cls(torch.cat([one.drift for one in each]), *worst.tolist())


def attraction(field: Field, tube: "Tube", stepping: Stepping | None) -> float:
    """The rate at which the slowest of small offsets from the torus shrink, by power iteration."""
    leg = _Leg.of(field, tube, stepping, SORTING / tube.rate)
    times = leg.duration * torch.arange(STOPS + 1).double()
    theta = tube.theta[:ON_WALL] + times[:, None, None] * tube.torus.frequencies
    path, stops = tube.geometry(theta.flatten(0, 1)), torch.arange(theta[..., 0].numel())
    offsets, factors = tube.normals(stops[:ON_WALL], torch.Generator().manual_seed(0)), []
    for now, later in pairwise(stops.split(ON_WALL)):
        starts = torch.cat([path.states[now], path.states[now] + NUDGE * normalize(offsets)])
        on, beside = leg(starts).chunk(2)
        offsets = path.normal_part(later, beside - on)
        factors.append(offsets.norm(dim=1) / NUDGE)
    return -float(torch.stack(factors[-SORTED:]).log().mean()) / leg.duration


def exact_stepping(torus: Torus, rate: float = 0.0) -> Stepping:
    """Steps that follow the flow near this torus, if it attracts at this rate."""
    return Stepping("rk4", STEP_ANGLE / max(fastest_rate(torus), rate))


@dataclass(frozen=True)
class _Leg:
    """Takes states, in a tube's unit, from one stop to the next."""

    field: Field
    unit: Tensor
    stepping: Stepping
    steps: int

    @classmethod
    def of(
        cls, field: Field, tube: "Tube", stepping: Stepping | None, total: float, lengthen: int = 1
    ) -> "_Leg":
        stepping = stepping or exact_stepping(tube.torus, tube.rate)
        steps = lengthen * math.ceil(min(total / stepping.size, MAX_STEPS) / STOPS)
        return cls(field, tube.unit, stepping, steps)

    @property
    def duration(self) -> float:
        return self.steps * self.stepping.size

    def __call__(self, states: Tensor) -> Tensor:
        x = self.field.native(states * self.unit)
        for _ in range(self.steps):
            x = self.field.advance(x, self.stepping)
        return x.cpu().double() / self.unit


def follow(field: Field, tube: "Tube", stepping: Stepping | None, lengthen: int) -> Orbits:
    """Integrate in the tube with these steps, or with steps too fine to matter."""
    torus, total = tube.torus, max(TURNS * math.tau / tube.speed, DECAYS / tube.rate)
    leg = _Leg.of(field, tube, stepping, total, lengthen)
    starts = torch.arange(ON_TORUS).double().outer(torch.tensor(LATTICE[torus.dim]).double())
    starts, places = starts % ON_TORUS * (math.tau / ON_TORUS), torch.arange(ON_WALL)
    walls = tube.here.states[places] + tube.normals(places, torch.Generator().manual_seed(0))
    path = [torch.cat([torus(starts) / tube.unit, walls])]
    for _ in range(STOPS):
        path.append(leg(path[-1]))
    states = torch.stack(path[1:])

    times = leg.duration * torch.arange(1, STOPS + 1).double()
    theta = starts + times[:, None, None] * torus.frequencies
    lead = torch.zeros_like(theta) @ tube.free
    for _ in range(3):
        near = tube.geometry(theta + lead @ tube.free.T)
        misses = states[:, :ON_TORUS] - near.states
        lead += (near.duals @ misses[..., None])[..., 0].clamp(-0.5, 0.5)
    # The slope of the mean lead, under a window that leaves out the first settling.
    window = torch.hann_window(STOPS + 2, periodic=False, dtype=torch.float64)[1:-1]
    centred = times - times.mean()
    drift = (window * centred) @ lead.mean(1) / (window * centred**2).sum()
    relative = float((tube.free @ drift / torus.frequencies).abs().max())
    ends = tube.torus.distance(states[-1] * tube.unit)
    return Orbits(drift, relative, float(ends.square().mean().sqrt()), float(ends.max()))


def fastest_rate(torus: Torus) -> float:
    """The frequency of the single tone that would be as hard to integrate as this torus."""
    rates = (torus.wavevectors.double() @ torus.frequencies).square()[:, None]
    power = rates * fourier.pairs(torus.coefficients / torus.scale).square().sum(1)
    return float((power * rates**2).sum() / power.sum()) ** 0.25
