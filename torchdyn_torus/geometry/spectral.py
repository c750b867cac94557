"""Functions on a torus, held as their values on an even grid and worked on by FFT.

Values are shaped (*sizes, ...): one leading axis for each angle, then any axes of their own.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from . import fourier

# The tables of so many grids are kept. They are shared, and so never changed in place.
GRIDS = 8


@lru_cache(GRIDS)
@torch.inference_mode(False)
def wavenumbers(sizes: tuple[int, ...]) -> Tensor:
    """The wavevector at each place of a spectrum, (*sizes, dim). Nyquist's counts as 0."""
    axes = [torch.fft.fftfreq(size, 1 / size, dtype=torch.float64).round() for size in sizes]
    axes = [axis * (2 * axis.abs() < len(axis)) for axis in axes]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)


def spectrum(values: Tensor, dim: int) -> Tensor:
    return torch.fft.fftn(values, dim=tuple(range(dim)), norm="forward")


def synthesis(waves: Tensor, dim: int) -> Tensor:
    return torch.fft.ifftn(waves, dim=tuple(range(dim)), norm="forward").real.contiguous()


def filtered(values: Tensor, gains: Tensor) -> Tensor:
    """The function with each mode multiplied by its gain. `gains` is shaped (*sizes,)."""
    own = [1] * (values.ndim - gains.ndim)
    return synthesis(spectrum(values, gains.ndim) * gains.reshape(*gains.shape, *own), gains.ndim)


def along(values: Tensor, direction: Tensor) -> Tensor:
    """The derivative in a direction of the angles, such as ω."""
    return filtered(values, 1j * (wavenumbers(values.shape[: len(direction)]) @ direction))


def gradient(values: Tensor, dim: int) -> Tensor:
    """The derivatives in each angle, along a new last axis."""
    return torch.stack([along(values, axis) for axis in torch.eye(dim, dtype=torch.float64)], -1)


def resampled(values: Tensor, sizes: Sequence[int]) -> Tensor:
    """The same function on another grid, less the modes that either grid cannot hold."""
    for axis, size in enumerate(sizes):
        if size != values.shape[axis]:
            held = (min(size, values.shape[axis]) + 1) // 2
            waves = torch.fft.rfft(values, dim=axis, norm="forward").narrow(axis, 0, held)
            values = torch.fft.irfft(waves, size, dim=axis, norm="forward")
    return values.contiguous()


def tails(values: Tensor, dim: int, share: float) -> Tensor:
    """For each axis, the root mean square of the modes past this share of Nyquist's."""
    power = torch.view_as_real(spectrum(values, dim)).square().flatten(dim).sum(-1)
    return torch.stack([power[outer].sum() for outer in beyond(power.shape, share)]).sqrt()


@lru_cache(GRIDS)
@torch.inference_mode(False)
def beyond(sizes: tuple[int, ...], share: float) -> Tensor:
    """For each axis, where in a spectrum its modes past this share of Nyquist's lie."""
    axes = [2 * torch.fft.fftfreq(size).abs() > share for size in sizes]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def sample(
    wavevectors: Tensor, coefficients: Tensor, sizes: Sequence[int], shift: Tensor | None = None
) -> Tensor:
    """A series on the grid, or on the grid moved by `shift`. Exact, whatever modes it has."""
    cosine, sine = fourier.pairs(coefficients).unbind(1)
    waves = torch.complex(cosine, -sine)
    if shift is not None:
        waves = waves * torch.exp(1j * (wavevectors.to(shift) @ shift))[:, None]
    places = tuple(axis % size for axis, size in zip(wavevectors.T, sizes, strict=True))
    full = waves.new_zeros(*sizes, waves.shape[1]).index_put(places, waves, accumulate=True)
    return synthesis(full, len(sizes)) + coefficients[0]


def series(values: Tensor, dim: int, floor: float | Tensor) -> tuple[Tensor, Tensor]:
    """The wavevectors and coefficients of the modes that pass the floor in any channel."""
    values = values.flatten(dim)
    wavevectors = fourier.box([(size - 1) // 2 for size in values.shape[:dim]])
    waves = 2 * spectrum(values, dim)[tuple(wavevectors.T)]
    kept = (waves.abs() > floor).any(1)
    rows = torch.stack([waves.real, -waves.imag], 1)[kept].flatten(0, 1)
    return wavevectors[kept], torch.cat([values.flatten(0, dim - 1).mean(0, keepdim=True), rows])


def grid_size(least: float) -> int:
    """A size of at least this much that the FFT is quick on."""
    return 4 * next_fast_len(max(2, math.ceil(least / 4)), real=True)
