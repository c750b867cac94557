"""Follows a field's own orbits near a torus, to measure what a forecast would meet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...fields import Field
from ...stepping import Stepping
from .. import fourier
from ..series import Torus
from .tube import Tube

# Orbits that start on the torus, and orbits that start on the tube's wall.
ON_TORUS = 96
ON_WALL = 32
# They run for this many turns of the typical motion, or this many times 1/γ if that is longer.
TURNS = 4
DECAYS = 8
# The angle that the fastest motion covers in a step. Runge–Kutta then errs in frequency by
# 0.15⁴/120, four parts in a million.
STEP_ANGLE = 0.15
MAX_STEPS = 2048
STOPS = 16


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


def follow(
    field: Field, tubes: Sequence[Tube], stepping: Stepping | None, lengthen: int = 1
) -> Orbits:
    """Integrate in each tube with these steps, or with steps too fine to matter."""
    each = [_follow(field, tube, stepping, lengthen) for tube in tubes]
    worst = torch.tensor([(one.relative, one.distance, one.furthest) for one in each]).amax(0)
    return Orbits(torch.cat([one.drift for one in each]), *worst.tolist())


def exact_stepping(torus: Torus, rate: float = 0.0) -> Stepping:
    """Steps that follow the flow near this torus, if it attracts at this rate."""
    return Stepping("rk4", STEP_ANGLE / max(fastest_rate(torus), rate))


def _follow(field: Field, tube: Tube, stepping: Stepping | None, lengthen: int) -> Orbits:
    torus, stepping = tube.torus, stepping or exact_stepping(tube.torus, tube.rate)
    duration = max(TURNS * math.tau / tube.speed, DECAYS / tube.rate)
    between = lengthen * math.ceil(min(duration / stepping.size, MAX_STEPS) / STOPS)
    places = torch.arange(ON_TORUS + ON_WALL)
    offsets = tube.normals(places, torch.Generator().manual_seed(0)) * (places >= ON_TORUS)[:, None]
    x, path = ((tube.here.states[places] + offsets) * tube.unit).to(field.device, field.dtype), []
    for _ in range(STOPS):
        for _ in range(between):
            x = field.advance(x, stepping)
        path.append(x)
    states = torch.stack(path).cpu().double()

    times = stepping.size * between * torch.arange(1, STOPS + 1).double()
    theta = tube.theta[:ON_TORUS] + times[:, None, None] * torus.frequencies
    lead = torch.zeros_like(theta) @ tube.free
    for _ in range(3):
        near = tube.geometry(theta + lead @ tube.free.T)
        misses = states[:, :ON_TORUS] / tube.unit - near.states
        lead += (near.duals @ misses[..., None])[..., 0].clamp(-0.5, 0.5)
    # The slope of the mean lead, under a window that leaves out the first settling.
    window = torch.hann_window(STOPS + 2, periodic=False, dtype=torch.float64)[1:-1]
    centred = times - times.mean()
    drift = (window * centred) @ lead.mean(1) / (window * centred**2).sum()
    relative = float((tube.free @ drift / torus.frequencies).abs().max())
    ends = tube.torus.distance(states[-1])
    return Orbits(drift, relative, float(ends.square().mean().sqrt()), float(ends.max()))


def fastest_rate(torus: Torus) -> float:
    """The frequency of the single tone that would be as hard to integrate as this torus."""
    rates = (torus.wavevectors.double() @ torus.frequencies).square()[:, None]
    power = rates * fourier.pairs(torus.coefficients / torus.scale).square().sum(1)
    return float((power * rates**2).sum() / power.sum()) ** 0.25
