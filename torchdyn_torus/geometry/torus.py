"""The `Torus` module: a closed surface in state space with a constant rotation on it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from scipy.spatial import KDTree
from torch import Tensor, nn

from ..numerics import Float64Module, on_the_cpu
from . import fourier, spectral

MAX_DIM = 3
# Past this many modes one evaluation of a batch takes gigabytes.
MAX_MODES = 50_000
# Phases that `phase` starts its search from, by dimension: a small fraction of a radian apart.
LOOKUP_POINTS = {1: 1024, 2: 4096, 3: 16384}
# Gauss–Newton steps from there. Each gains the ratio of the distance to the radius of curvature.
DESCENT_STEPS = 8
# A channel that moves less than this share of the others is taken as constant, and so unscaled.
FLAT = 1e-6
# `from_function` stops refining its grid at this many points.
MAX_GRID = 2**18


class Torus(Float64Module):
    r"""A Fourier torus :math:`K(\theta) = \sum_k \hat K_k e^{i k \cdot \theta}`.

    Motion on it is :math:`x(t) = K(\theta_0 + \omega t)`. With one frequency it is a limit cycle.
    It computes in its own dtype, float64 unless cast, and answers in the dtype and on the device
    of its argument.

    Args:
        frequencies: One to three frequencies ω, in radians per unit of time.
        state_size: The number of channels.
        modes: The highest mode, for all axes or for each; or the wavevectors themselves, as an
            integer tensor shaped (modes, dim). The coefficients start at zero, and
            `load_state_dict` takes a torus with any modes.
    """

    frequencies: Tensor
    wavevectors: Tensor

    @on_the_cpu()
    def __init__(
        self,
        frequencies: Sequence[float] | Tensor,
        state_size: int,
        *,
        modes: int | Sequence[int] | Tensor,
    ) -> None:
        super().__init__()
        self.register_buffer("frequencies", as_frequencies(frequencies))
        self.register_buffer("wavevectors", _wavevectors(modes, self.dim))
        size = (1 + 2 * len(self.wavevectors), state_size)
        self.coefficients = nn.Parameter(torch.zeros(size, dtype=torch.float64))

    @classmethod
    def from_series(cls, frequencies: Tensor, wavevectors: Tensor, coefficients: Tensor) -> "Torus":
        """A fixed torus, with coefficients in the order mean, cos k₁·θ, sin k₁·θ, cos k₂·θ, ..."""
        torus = cls(frequencies, coefficients.shape[1], modes=wavevectors).requires_grad_(False)
        torus.coefficients.copy_(coefficients.detach())
        return torus

    @classmethod
    @torch.no_grad()
    @on_the_cpu()
    def from_function(
        cls,
        embedding: Callable[[Tensor], Tensor],
        frequencies: Sequence[float] | Tensor,
        *,
        tolerance: float = 1e-10,
    ) -> "Torus":
        """The series of `embedding`, which maps float64 phases (batch, dim) to (batch, state).

        Modes under `tolerance` of their channel's size are dropped.
        """
        frequencies = as_frequencies(frequencies)
        dim = len(frequencies)
        probes = fourier.scatter(64, dim)
        expected = torch.as_tensor(embedding(probes))
        if expected.ndim != 2 or len(expected) != len(probes) or not expected.isfinite().all():
            raise ValueError(
                f"The embedding maps phases of shape {tuple(probes.shape)} to shape "
                f"{tuple(expected.shape)}. It must return finite states, shaped (batch, state)."
            )
        floor = max(tolerance, torch.finfo(expected.dtype).eps) * expected.abs().amax(0).double()
        size = 16
        while size**dim <= MAX_GRID:
            values = torch.as_tensor(embedding(fourier.grid([size] * dim))).double()
            wavevectors, rows = spectral.series(values.unflatten(0, [size] * dim), dim, floor)
            if len(wavevectors) > MAX_MODES:
                break
            torus = cls.from_series(frequencies, wavevectors, rows)
            # The dropped modes add up, so the whole is allowed more than each.
            if ((torus(probes) - expected).abs() <= 100 * floor).all():
                return torus
            size *= 2
        raise ValueError(
            f"The embedding's Fourier series does not reach a tolerance of {tolerance:g}. Check "
            "that it is smooth and 2π-periodic in each phase, or pass a larger tolerance."
        )

    @property
    def dim(self) -> int:
        """The number of frequencies."""
        return len(self.frequencies)

    @property
    def state_size(self) -> int:
        """The number of channels."""
        return self.coefficients.shape[1]

    @property
    def periods(self) -> Tensor:
        """2π/ω."""
        return math.tau / self.frequencies

    @property
    def modes(self) -> tuple[int, ...]:
        """The highest mode on each axis."""
        return tuple(max(axis, default=0) for axis in self.wavevectors.abs().T.tolist())

    @property
    def spread(self) -> Tensor:
        """Each channel's standard deviation over the torus."""
        return (self.coefficients[1:].square().sum(0) / 2).sqrt()

    @property
    def scale(self) -> Tensor:
        """The unit of each channel when distances are measured: its spread, if it has any."""
        spread = self.spread.detach()
        return spread.where(spread > FLAT * spread.max(), spread.square().mean().sqrt())

    @property
    def unit(self) -> Tensor:
        """What to divide each channel by to give the torus a radius of 1."""
        return self.scale * self.state_size**0.5

    @property
    def speed(self) -> float:
        """The root mean square velocity in those units: the rate at which the state turns."""
        rates = self.wavevectors.to(self.frequencies) @ self.frequencies
        motion = fourier.derivative(self.coefficients.detach() / self.unit, rates)
        return float(motion.square().sum() / 2) ** 0.5

    def forward(self, theta: Tensor) -> Tensor:
        """K(θ): phases (..., dim) to states (..., state)."""
        return self._evaluate(theta, self.coefficients)

    def velocity(self, theta: Tensor) -> Tensor:
        """DK(θ) ω, shaped (..., state)."""
        rates = self.wavevectors.to(self.frequencies) @ self.frequencies
        return self._evaluate(theta, fourier.derivative(self.coefficients, rates))

    def tangents(self, theta: Tensor) -> Tensor:
        """DK(θ), shaped (..., state, dim)."""
        return self._evaluate(theta, fourier.gradient(self.coefficients, self.wavevectors))

    @torch.no_grad()
    @on_the_cpu()
    def phase(self, x: Tensor, near: Tensor | None = None) -> Tensor:
        """The phases, in [0, 2π), of the torus points nearest to the states x (..., state).

        Distance is measured in units of `scale`. With `near`, the search is a local one from
        those phases. A state with a NaN has NaN phases.
        """
        x = self._checked(x, "x", self.state_size, "channels")
        states, scale = _moved(x, self.coefficients), self.scale
        known = states.isfinite().all(-1, keepdim=True)
        states = states.where(known, 0)
        theta = self._look_up(states) if near is None else _moved(near, states)
        for _ in range(DESCENT_STEPS):
            tangents = self.tangents(theta) / scale[:, None]
            miss = (states - self(theta)) / scale
            step = (left_inverse(tangents) @ miss[..., None]).squeeze(-1)
            # Far from a curved torus a full step overshoots, so take the best of a few lengths.
            trials = torch.stack([theta + length * step for length in (1, 0.5, 0.1, 0)])
            best = ((states - self(trials)) / scale).square().sum(-1).argmin(0)
            theta = trials.take_along_dim(best[None, ..., None], 0)[0]
        return _moved((theta % math.tau).where(known, math.nan), x)

    def distance(self, x: Tensor) -> Tensor:
        """How far the states x (..., state) are from the torus, whose own radius counts as 1."""
        return ((x - self(self.phase(x))) / _moved(self.unit, x)).norm(dim=-1)

    @on_the_cpu()
    def forecast(self, x0: Tensor, t: Tensor) -> Tensor:
        """Follow the torus from the points nearest to x0 (batch, state), the states at t[0].

        `t` is (time,) or (batch, time), and the result is (batch, time, state).
        """
        x0 = self._checked(x0, "x0", self.state_size, "channels")
        t = t if isinstance(t, Tensor) else torch.as_tensor(t, dtype=torch.float64)
        t = _moved(t, self.frequencies)
        start = self.phase(_moved(x0, self.coefficients))[..., None, :]
        return _moved(self(start + (t - t[..., :1])[..., None] * self.frequencies), x0)

    def extra_repr(self) -> str:
        frequencies = ", ".join(f"{value:.7g}" for value in self.frequencies.tolist())
        return f"frequencies=[{frequencies}], state_size={self.state_size}, modes={self.modes}"

    def _evaluate(self, theta: Tensor, coefficients: Tensor) -> Tensor:
        theta = self._checked(theta, "theta", self.dim, "phases")
        flat = _moved(theta, coefficients).reshape(-1, self.dim)
        parts = flat.split(max(1, 2**22 // len(coefficients)))  # 32 MB of basis at a time
        values = [fourier.basis(part, self.wavevectors) @ coefficients.flatten(1) for part in parts]
        return _moved(torch.cat(values).reshape(*theta.shape[:-1], *coefficients.shape[1:]), theta)

    def _look_up(self, states: Tensor) -> Tensor:
        theta = fourier.scatter(LOOKUP_POINTS[self.dim], self.dim).to(states)
        tree = KDTree((self(theta) / self.scale).cpu().numpy())
        _, nearest = tree.query((states / self.scale).cpu().numpy())
        return theta[torch.as_tensor(nearest)]

    @staticmethod
    def _checked(value: Tensor, name: str, size: int, what: str) -> Tensor:
        value = value if isinstance(value, Tensor) else torch.as_tensor(value)
        if value.shape[-1:] != (size,):
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but its last axis must hold this "
                f"torus's {size} {what}."
            )
        return value if value.is_floating_point() else value.double()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # A fit chooses its own modes, so whoever loads it cannot know them beforehand.
        wavevectors = state.get(prefix + "wavevectors")
        if wavevectors is not None and len(wavevectors) != len(self.wavevectors):
            self.wavevectors = self.wavevectors.new_zeros(len(wavevectors), self.dim)
            size = (1 + 2 * len(wavevectors), self.state_size)
            self.coefficients.data = self.coefficients.new_zeros(size)
        super()._load_from_state_dict(state, prefix, *args)


def _moved(values: Tensor, like: Tensor) -> Tensor:
    """`values.to(like)`, cast on the side that is sure to have float64."""
    if like.dtype == torch.float64:
        return values.to(like.device).to(like.dtype)
    return values.to(like.dtype).to(like.device)


def left_inverse(tangents: Tensor) -> Tensor:
    """DK⁺, shaped (..., dim, state). It stays finite where the tangents lose rank."""
    metric = tangents.mT @ tangents
    limits = torch.finfo(metric.dtype)
    diagonal = metric.diagonal(dim1=-2, dim2=-1)
    ridge = 10 * limits.eps * diagonal.sum(-1, keepdim=True) + limits.tiny**0.5
    return torch.linalg.solve(metric + ridge.expand_as(diagonal).diag_embed(), tangents.mT)


def as_frequencies(values: Sequence[float] | Tensor) -> Tensor:
    """The frequencies as a float64 vector of their own, once they are known to be usable."""
    frequencies = torch.as_tensor(values, dtype=torch.float64).detach().cpu().reshape(-1).clone()
    usable = frequencies.isfinite() & (frequencies > 0)
    if not 1 <= len(frequencies) <= MAX_DIM or not usable.all():
        raise ValueError(
            f"frequencies is {frequencies.tolist()}. Pass 1 to {MAX_DIM} positive numbers, in "
            "radians per unit of time (2π over each period)."
        )
    return frequencies


def _wavevectors(modes: int | Sequence[int] | Tensor, dim: int) -> Tensor:
    given = torch.as_tensor(modes)
    fits = given.ndim == 0 or (given.ndim <= 2 and given.shape[-1] == dim)
    if given.is_floating_point() or not fits or (given.ndim < 2 and given.min() < 0):
        raise ValueError(
            f"modes is {modes}. Pass the highest mode as a whole number, one for each of the "
            f"{dim} frequencies, or integer wavevectors shaped (modes, {dim})."
        )
    if given.ndim == 2:
        return given.long().cpu().clone()
    highest = given.expand(dim).tolist()
    count = math.prod(2 * mode + 1 for mode in highest) // 2
    if count > MAX_MODES:
        raise ValueError(f"modes={modes} makes {count:,} modes. Lower it to at most {MAX_MODES:,}.")
    return fourier.box(highest)
