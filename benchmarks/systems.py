"""Dynamical systems with known answers, and noisy recordings of them. The tests use them too."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from torchdyn_torus.fields import runge_kutta

STEP = 0.1
Field = Callable[[Tensor], Tensor]


def rotors(*frequencies: float) -> Field:
    """Stuart–Landau oscillators: unit circles that attract at the rate 1."""

    def field(x: Tensor) -> Tensor:
        planes = x.unflatten(-1, (-1, 2))
        turned = torch.stack([-planes[..., 1], planes[..., 0]], -1)
        growth = (1 - planes.square().sum(-1, keepdim=True)) / 2
        return (growth * planes + x.new_tensor(frequencies)[:, None] * turned).flatten(-2)

    return field


def van_der_pol(mu: float) -> Field:
    def field(x: Tensor) -> Tensor:
        position, velocity = x.unbind(-1)
        return torch.stack([velocity, mu * (1 - position**2) * velocity - position], -1)

    return field


def coupled_van_der_pol(x: Tensor) -> Tensor:
    positions, velocities = x[..., ::2], x[..., 1::2]
    forces = (1 - positions**2) * velocities / 2 - x.new_tensor([1, 2.9422]) * positions
    return torch.stack([velocities, forces + (positions.flip(-1) - positions) / 2], -1).flatten(-2)


def warp(x: Tensor, sign: float = 1) -> Tensor:
    """Bends the last plane by the first. A sign of −1 undoes it."""
    bend = torch.stack([0.6 * (2 * x[..., 0]).sin(), 0.5 * (x[..., 0] * x[..., 1] * 3).tanh()], -1)
    return torch.cat([x[..., :2], x[..., 2:] + sign * bend], -1)


def warped_rotors(x: Tensor) -> Tensor:
    """Two rotors in bent coordinates: not polynomial, with the same frequencies and exponents."""
    flat = warp(x, -1)
    velocity = rotors(1.3, 2.1173)(flat)
    (a, b), (da, db) = flat[..., :2].unbind(-1), velocity[..., :2].unbind(-1)
    slopes = [1.2 * (2 * a).cos() * da, 1.5 * (da * b + a * db) / (3 * a * b).cosh() ** 2]
    return torch.cat([velocity[..., :2], velocity[..., 2:] + torch.stack(slopes, -1)], -1)


def repressilator(x: Tensor) -> Tensor:
    """Three genes in a ring, each repressing the next."""
    return 2 * (10 / (1 + x.roll(1, -1).abs() ** 3) - x)


def rossler(x: Tensor) -> Tensor:
    """Chaos that keeps its phase well. The state is divided by 5."""
    a, b, c = x.unbind(-1)
    return 1.5 * torch.stack([-b - c, a + 0.2 * b, 0.04 + c * (5 * a - 5.7)], -1)


def duffing(damping: float) -> Field:
    """Without damping a family of cycles, and with it a decay."""

    def field(x: Tensor) -> Tensor:
        position, velocity = x.unbind(-1)
        return torch.stack([velocity, -2 * position - position**3 - damping * velocity], -1)

    return field


def two_rings(x: Tensor) -> Tensor:
    """Two cycles that attract: of radius 1 at the frequency 2, and of radius 2 at 1.3."""
    radius = x.norm(dim=-1, keepdim=True)
    growth = -(radius - 1) * (radius - 1.5) * (radius - 2) * 2 / radius
    return growth * x + (2.7 - 0.7 * radius) * torch.stack([-x[..., 1], x[..., 0]], -1)


@dataclass(frozen=True)
class System:
    """A field, where to release it, and its frequencies where they are known exactly."""

    field: Field
    center: tuple[float, ...]
    frequencies: tuple[float, ...] = ()
    settles: bool = True
    scatter: float = 0.4


SYSTEMS = {
    # The period is the published one.
    "van der Pol": System(van_der_pol(1), (1, 0), (math.tau / 6.6632868593231,)),
    "relaxation": System(van_der_pol(3), (1, 0)),
    "repressilator": System(repressilator, (1, 2, 3)),
    "two rotors": System(rotors(1, math.sqrt(2)), (0,) * 4, (1, math.sqrt(2))),
    "warped rotors": System(warped_rotors, (0,) * 4, (1.3, 2.1173)),
    "three rotors": System(rotors(1, 1.618, 2.414), (0,) * 6, (1, 1.618, 2.414)),
}
COUPLED = System(coupled_van_der_pol, (0.3,) * 4)
NO_TORUS = {
    "chaos": System(rossler, (0.3, 0, 0), scatter=0.1),
    "family": System(duffing(0), (0, 0), settles=False),
    "decay": System(duffing(0.5), (0, 0), settles=False),
}


@torch.no_grad()
def orbits(field: Field, start: Tensor, samples: int, substeps: int = 3) -> Tensor:
    """States every STEP, shaped (batch, samples, state)."""
    path = [start]
    while len(path) < samples:
        path.append(runge_kutta(field, path[-1], STEP / substeps, substeps))
    return torch.stack(path, 1)


@cache
def settled(system: System, count: int, seed: int) -> Tensor:
    """States on the attractor, at random phases."""
    generator = torch.Generator().manual_seed(seed)
    scatter = torch.randn(count, len(system.center), generator=generator, dtype=torch.float64)
    start = torch.tensor(system.center) + system.scatter * scatter
    if not system.settles:
        return start
    path = orbits(system.field, runge_kutta(system.field, start, STEP / 2, 600), 200, 2)
    return path[torch.arange(count), torch.randint(200, (count,), generator=generator)]


def spread(system: System) -> float:
    return float(settled(system, 256, 0).var(0).mean().sqrt())


def record(
    system: System,
    count: int = 64,
    samples: int = 21,
    noise: float = 0.02,
    kick: float = 0.0,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """Times and float32 recordings. Noise and the kick off the attractor are in spreads."""
    generator = torch.Generator().manual_seed(seed)
    start = settled(system, count, seed)
    start = start + kick * spread(system) * torch.randn(start.shape, generator=generator)
    x = orbits(system.field, start, samples)
    x = x + noise * spread(system) * torch.randn(x.shape, generator=generator)
    return STEP * torch.arange(samples), x.float()


@cache
def future(system: System, samples: int) -> Tensor:
    """Clean orbits from states that no recording starts at."""
    return orbits(system.field, settled(system, 16, 10**6), samples)


def forecast_error(system: System, field: Field, samples: int = 1001) -> float:
    """The root mean square error of a float32 field under Runge–Kutta steps, in spreads."""
    truth = future(system, samples)
    guess = orbits(field, truth[:, 0].float(), samples, 1)
    return float((guess - truth).square().mean().sqrt().nan_to_num(math.inf)) / spread(system)
