"""Follows a field's own orbits near a torus, to measure what a forecast would meet."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...fields import Field, runge_kutta
from .. import fourier
from ..series import Torus, left_inverse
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
        drift: The field's frequencies less the torus's, (dim,).
        distance: How far from the torus the orbits ended, as a root mean square.
        furthest: The greatest such distance.
    """

    drift: Tensor
    distance: float
    furthest: float


def follow(field: Field, torus: Torus, tube: Tube, step: float | None) -> Orbits:
    """Integrate with Runge–Kutta steps of this size, or with steps too fine to matter."""
    step = step or STEP_ANGLE / max(fastest_rate(torus), tube.rate)
    duration = max(TURNS * math.tau / tube.speed, DECAYS / tube.rate)
    between = math.ceil(min(duration / step, MAX_STEPS) / STOPS)
    places = torch.arange(ON_TORUS + ON_WALL)
    offsets = tube.normals(places, torch.Generator().manual_seed(0)) * (places >= ON_TORUS)[:, None]
    path = [((tube.states[places] + offsets) * tube.unit).to(field.device, field.dtype)]
    for _ in range(STOPS):
        path.append(runge_kutta(field, path[-1], step, between))
    states = torch.stack(path[1:]).cpu().double()

    times = step * between * torch.arange(1, STOPS + 1).double()
    theta = fourier.scatter(len(places), torus.dim) + times[:, None, None] * torus.frequencies
    lead = torch.zeros_like(theta)
    for _ in range(3):
        misses = (states - torus(theta + lead)) / tube.unit
        duals = left_inverse(torus.tangents(theta + lead) / tube.unit[:, None])
        lead += (duals @ misses[..., None])[..., 0].clamp(-0.5, 0.5)
    # The slope of the mean lead, under a window that leaves out the first settling.
    window = torch.hann_window(STOPS + 2, periodic=False, dtype=torch.float64)[1:-1]
    centred = times - times.mean()
    drift = (window * centred) @ lead[:, :ON_TORUS].mean(1) / (window * centred**2).sum()
    ends = ((states[-1] - torus(torus.phase(states[-1]))) / tube.unit).norm(dim=1)
    return Orbits(drift, float(ends.square().mean().sqrt()), float(ends.max()))


def fastest_rate(torus: Torus) -> float:
    """The frequency of the single tone that would be as hard to integrate as this torus."""
    rates = (torus.wavevectors.double() @ torus.frequencies).square()[:, None]
    power = rates * fourier.pairs(torus.coefficients / torus.scale).square().sum(1)
    return float((power * rates**2).sum() / power.sum()) ** 0.25
