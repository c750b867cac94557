"""A torus for a latent state, prescribed from a fit of the observations.

Regressing a trained model's latent states on the phases is unreliable, since they are often no
function of the phases. So the latent torus is chosen first, and the encoder is taught to reach it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..data.recordings import Layout, Recording
from ..errors import NoTorusError
from ..fitting.fit import TorusFit
from ..geometry import fourier
from ..geometry.embedding import obstruction
from ..geometry.frames import orthonormal
from ..geometry.torus import Torus
from ..numerics import on_the_users_device

Encode = Callable[[Any, Any], Any]

# Simulated recordings in each step's loss, and in the look at the encoder before training.
BATCH = 64
SURVEY = 1024
# The largest coordinate of a prescribed torus. The range of an encoder that ends in a squashing
# function shows when its weights are this many times larger, and the torus fills this share of it.
EXTENT = 2.0
SATURATION = 100.0
FILL = 0.9
# Shares of the observations' harmonics that are mixed into the circles, until the result embeds.
SHARES = (1.0, 0.5, 0.0)
# Outputs that no weight can change must be a function of the phases, to this share of their spread.
# That function has the fit's modes, and all modes up to this order.
FUNCTION = 0.1
LOW_ORDER = {1: 8, 2: 4, 3: 2}


@dataclass(frozen=True)
class Simulator:
    """Draws recordings from a fit: at random phases, with the data's times, gaps and noise.

    Attributes:
        shared_times: Whether `t` was one vector for all recordings.
    """

    fit: TorusFit
    recordings: list[Recording]
    layout: Layout
    shared_times: bool

    def draw(
        self, count: int, like: Tensor, start: float | None, seed: int, noise: float = 1.0
    ) -> tuple[Tensor, Any, Any]:
        """The phases of the first latent states, and `t` and `y` laid out as the data is.

        Those states are at the `start` of the solver's clock, if every recording begins soon after
        it. Otherwise each is at its recording's first time. `like` gives the dtype and the device.
        """
        generator, torus = torch.Generator().manual_seed(seed), self.fit.torus
        picks = torch.randint(len(self.recordings), (count,), generator=generator)
        chosen = [self.recordings[pick] for pick in picks.tolist()]
        lengths = [len(part.times) for part in chosen]
        recording_index = torch.arange(count).repeat_interleave(torch.tensor(lengths))
        times = torch.cat([part.times for part in chosen])
        elapsed = times - self._origins(start)[picks][recording_index]
        theta = math.tau * torch.rand(count, torus.dim, generator=generator, dtype=torch.float64)
        y = torus(theta[recording_index] + elapsed[:, None] * torus.frequencies)
        errors = torch.cat([part.errors for part in chosen])
        errors = noise * self.fit.noise * errors / errors.nanmedian(0).values
        y += errors * torch.randn(y.shape, generator=generator)
        y = y.where(~torch.cat([part.states for part in chosen]).isnan(), math.nan)
        y = y.reshape(len(y), *self.layout.state_shape).to(like)
        # Times far from zero would lose their spacing in float32.
        precise = times.nan_to_num().abs().max() > 1e3 * elapsed.nan_to_num().abs().max()
        times = times.to(like.device) if precise else times.to(like)
        if self.layout.listed:
            t, y_parts = list(times.split(lengths)), list(y.split(lengths))
            return theta, t[0] if self.shared_times else t, y_parts
        times = times.view(count, -1)
        return theta, times[0] if self.shared_times else times, y.unflatten(0, (count, -1))

    def _origins(self, start: float | None) -> Tensor:
        first, last = self._ends.unbind(1)
        duration = (last - first).median()
        if start is None or first.min() < start - 1e-6 * duration or first.max() > start + duration:
            return first
        return torch.full_like(first, start)

    @cached_property
    def _ends(self) -> Tensor:
        known = (part.times[~part.times.isnan()] for part in self.recordings)
        return torch.stack([torch.stack(times.aminmax()) for times in known])


def first_states(encode: Encode, t: Any, y: Any) -> Tensor:
    """What the encoder gives: of a distribution its mean, and of a tuple the first entry."""
    with on_the_users_device():
        z = encode(t, y)
    z = z.mean if isinstance(z, torch.distributions.Distribution) else z
    z = z[0] if isinstance(z, tuple | list) else z
    if not isinstance(z, Tensor) or z.ndim != 2 or len(z) != len(y):
        raise ValueError(
            f"encode(t, y) returns {tuple(z.shape) if isinstance(z, Tensor) else type(z).__name__} "
            f"for {len(y)} recordings. It must return their first latent states, (batch, state)."
        )
    return z


def encoder_loss(
    encode: Encode, simulator: Simulator, like: Tensor, torus: Torus, start: float | None, seed: int
) -> Tensor:
    """The mean of ‖encode(t, y) − K(θ)‖² on fresh recordings."""
    theta, t, y = simulator.draw(BATCH, like, start, seed)
    z = first_states(encode, t, y)
    return (z - torus(theta).to(z)).square().mean()


def prescribe(
    encode: Encode, weights: Sequence[Tensor], simulator: Simulator, like: Tensor
) -> Torus:
    """A latent torus that this encoder can learn to reach, by these weights."""
    observed = simulator.fit.torus
    theta, t, y = simulator.draw(SURVEY, like, None, 0, noise=0)
    lowest = fourier.box([LOW_ORDER[observed.dim]] * observed.dim)
    signed = observed.wavevectors * fourier.leading_sign(observed.wavevectors)[:, None]
    wavevectors = torch.cat([signed, lowest]).unique(dim=0)
    basis = fourier.basis(theta, wavevectors)
    with torch.no_grad():
        z = first_states(encode, t, y).cpu().double()
    free, remembers = _abilities(encode, weights, simulator, like)
    if not z.isfinite().all():
        raise ValueError("encode(t, y) returns NaN. It must skip the missing values in y and t.")
    coefficients = torch.linalg.lstsq(basis, z).solution
    misses = (z - basis @ coefficients)[:, ~free]
    if misses.norm() > FUNCTION * (z - z.mean(0))[:, ~free].norm():
        raise NoTorusError(
            "The encoder's outputs that have no trainable weights are no function of the phases. "
            "Let the encoder train."
        )
    if not free.all():
        # What an `Augmenter` or a frozen encoder already gives may be enough.
        given = Torus.from_series(observed.frequencies, wavevectors, coefficients)
        if (reason := obstruction(given)) is None and (remembers or not obstruction(observed)):
            return _without_empty_modes(given)
        if not free.any():
            raise NoTorusError(reason)
    if not remembers and obstruction(observed):
        raise NoTorusError(
            "The encoder reads one sample, and that does not show the phases. Use an encoder "
            "that reads the whole recording."
        )
    low, high = _room(encode, weights, t, y, free)
    for shape in _shapes(observed, theta, int(free.sum())):
        turned = shape @ orthonormal(shape.T @ (z - z.mean(0))[:, free])
        turned = (low + high) / 2 + (high - low) / 2 * turned / turned.abs().max()
        coefficients[:, free] = torch.linalg.lstsq(basis, turned).solution
        torus = Torus.from_series(observed.frequencies, wavevectors, coefficients)
        if obstruction(torus) is None:
            return _without_empty_modes(torus)
    raise NoTorusError(
        f"A torus of {observed.dim} frequencies needs {2 * observed.dim} latent channels that the "
        f"encoder can learn, and it has {int(free.sum())}. Enlarge the latent state."
    )


def _abilities(
    encode: Encode, weights: Sequence[Tensor], simulator: Simulator, like: Tensor
) -> tuple[Tensor, bool]:
    """Which outputs the weights can change, and whether any depends on more than one sample."""
    _, t, y = simulator.draw(4, like, None, 0)
    rows = [row.detach().requires_grad_() for row in y]
    with torch.enable_grad():
        z = first_states(encode, t, rows if isinstance(y, list) else torch.stack(rows))
        if not z.requires_grad:
            raise ValueError("encode(t, y) must be differentiable. Remove any detach or no_grad.")
        slopes = [
            torch.autograd.grad(
                total, [rows[0], *weights], retain_graph=True, materialize_grads=True
            )
            for total in z.sum(0)
        ]
    free = torch.tensor([any(bool(part.any()) for part in each[1:]) for each in slopes])
    read = torch.stack([each[0] for each in slopes]).reshape(len(slopes), len(rows[0]), -1)
    # A last layer that starts at zero hides the dependence, and gets the benefit of the doubt.
    return free, int(read.nan_to_num().any(0).any(1).sum()) != 1


@torch.no_grad()
def _room(
    encode: Encode, weights: Sequence[Tensor], t: Any, y: Any, free: Tensor
) -> tuple[float, float]:
    """The interval that the torus's coordinates are to fill."""
    originals = [weight.clone() for weight in weights]
    try:
        for weight in weights:
            weight.mul_(SATURATION)
        z = first_states(encode, t, y).cpu()[:, free]
    except (RuntimeError, ValueError):  # Such weights are beyond what it was written for.
        return -EXTENT, EXTENT
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)
    low, high = float(z.min()), float(z.max())
    if not 0 < high - low <= 2:
        return -EXTENT, EXTENT
    margin = (1 - FILL) * (high - low) / 2
    return low + margin, high - margin


def _shapes(observed: Torus, theta: Tensor, size: int) -> list[Tensor]:
    """Latent states at these phases, best first, from which a linear map gives the observations.

    With circles u = √2 (cos θ, sin θ) and observations y = Au + r, spare channels hold the main
    components of r, and the circles take up the rest as u + A⁺r.
    """
    y = (observed(theta) - observed.coefficients[0]) / observed.scale
    circles = 2**0.5 * torch.cat([theta.cos(), theta.sin()], 1)
    if size < circles.shape[1]:
        return [y @ torch.linalg.svd(y, full_matrices=False).Vh[:size].T]
    mixing = torch.linalg.lstsq(circles, y).solution
    rest = y - circles @ mixing
    main = torch.linalg.svd(rest, full_matrices=False).Vh[: size - circles.shape[1]]
    bends = (rest - rest @ main.T @ main) @ torch.linalg.pinv(mixing, rtol=0.1)
    return [torch.cat([circles + share * bends, rest @ main.T], 1) for share in SHARES]


def _without_empty_modes(torus: Torus) -> Torus:
    sizes = fourier.pairs(torus.coefficients).norm(dim=(1, 2))
    kept = (sizes > 1e-4 * sizes.max()).nonzero().flatten()
    coefficients = torus.coefficients[fourier.columns(kept)]
    return Torus.from_series(torus.frequencies, torus.wavevectors[kept], coefficients)
