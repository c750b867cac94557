"""Decides whether recordings settle on a torus, from the kernel field that they follow."""

from dataclasses import replace

import torch
from scipy.spatial import KDTree
from torch import Tensor

from ..data.recordings import Recording
from ..errors import NoTorusError
from ..fields import Field, precise
from ..fitting.fit import TorusFit
from ..geometry import fourier
from ..geometry.torus import Torus
from ..stability.newton import Effort, example_of, search
from ..stability.normal import measure
from .attractor import Attractor
from .kernel_field import KernelField
from .shooting import ShootingFit, shoot
from .suitability import frequency_error

# Distances here are in units of the torus's spread.

EFFORT = Effort(tolerance=1e-5, points=20_000, rounds=2, directions=(1,))
# A kernel field explains the recordings if its residual is at most `AS_GOOD` times a fitted
# torus's, or under `SMALL`, or has an autocorrelation under `WHITE`.
AS_GOOD = 1.1
SMALL = 0.02
WHITE = 0.3
# A recording settles if it ends this near, and at this share of its first distance at the most.
NEAR = 0.3
SHRINK = 0.8
# The least share of recordings that must settle, and their least first distance over the noise.
SETTLING = 0.4
CLEAR = 1.5
# The slowest decay, as a share of the rate at which the state turns. A kernel field of a system
# that conserves energy has cycles by chance, whose rates are far below this.
WEAKEST = 0.01
# Nine tenths of the torus must lie this near some recording.
COVERED = 0.5
# Long recordings give the torus fit better frequencies. They are taken if they agree this well.
AGREEMENT = 0.01


def settle(recordings: list[Recording], forcing: float | None, fit: TorusFit | None) -> Attractor:
    """The attractor with its kernel field, or a `NoTorusError` if the data shows none."""
    shooting = shoot(recordings, forcing)
    as_good = fit is not None and shooting.residual < AS_GOOD * fit.residual
    if not (as_good or shooting.residual < SMALL or shooting.autocorrelation < WHITE):
        raise NoTorusError("No smooth field of these channels follows the recordings.")
    lengths = shooting.stretch_index.bincount()
    stops = lengths.cumsum(0)
    starts, ends = shooting.paths[stops - lengths], shooting.paths[stops - 1]
    torus, rate = _main_torus(shooting.field, ends)
    _check(shooting, torus, rate, starts, ends)
    error = (
        shooting.residual / len(shooting.paths) ** 0.5
    )  # Roughly: it only decides how long to lock.
    if fit is not None and fit.kind == "long" and fit.torus.dim == torus.dim:
        ratios = fit.torus.frequencies[:, None] / torus.frequencies
        agreed = (ratios - 1).abs().min(0)
        if agreed.values.max() < AGREEMENT:
            torus.frequencies.copy_(fit.torus.frequencies[agreed.indices])
            error = frequency_error(fit)
    attractor = Attractor.of(torus, forcing, frequency_error=error)
    return replace(attractor, rate=rate, transients=(shooting.field, starts))


def _main_torus(kernel_field: KernelField, ends: Tensor) -> tuple[Torus, float]:
    """The torus that most recordings end on, and its slowest rate of attraction."""
    some = (ends[:256] - kernel_field.center) / kernel_field.scale
    start = some[torch.cdist(some, some).median(1).values.argmin()]
    standard = replace(
        kernel_field, center=0 * kernel_field.center, scale=torch.ones_like(kernel_field.scale)
    )
    with precise(Field(standard), example_of(start)) as field:
        torus = search(field, start, EFFORT)
        rate = -float(measure(field, torus, EFFORT).exponents[0])
    torus.coefficients.mul_(kernel_field.scale)[0] += kernel_field.center
    return torus, rate


def _check(shooting: ShootingFit, torus: Torus, rate: float, starts: Tensor, ends: Tensor) -> None:
    first, last = torus.distance(starts), torus.distance(ends)
    settled = (last < NEAR) & (last < SHRINK * first) & (first > CLEAR * shooting.residual)
    if rate < WEAKEST * torus.speed or settled.double().mean() < SETTLING:
        raise NoTorusError("The recordings are not seen to settle on a torus.")
    probes = torus(fourier.scatter(512, torus.dim)) / torus.unit
    gaps = KDTree((shooting.paths / torus.unit).numpy()).query(probes.numpy())[0]
    if torch.from_numpy(gaps).quantile(0.9) > COVERED:
        raise NoTorusError("The recordings pass near only a part of the torus that they settle on.")
