"""Decides whether recordings settle on a torus, from the law that they follow."""

from dataclasses import replace

import torch
from scipy.spatial import KDTree
from torch import Tensor

from ...errors import NoTorusError
from ...fields import Field
from .. import fourier
from ..fitting.fit import TorusFit
from ..fitting.recordings import Recording
from ..projecting.attractor import Attractor
from ..series import Torus
from ..stability.newton import Effort, example_of, search
from ..stability.normal import measure
from ..suitability import doubt
from .law import Law
from .shooting import Shot, shoot

# Distances here are in units of the torus's spread.

EFFORT = Effort(tolerance=1e-5, points=20_000, rounds=2, directions=(1,))
# A law explains the recordings if it leaves at most this many times a fitted torus's residual, or
# if its residuals are this small, or this close to white.
AS_GOOD = 1.1
SMALL = 0.02
MEMORY = 0.3
# A recording settles if it ends this near, and at this share of its first distance at the most.
NEAR = 0.3
SHRINK = 0.8
# This share of the recordings must, and they must start this many times the noise away.
SETTLING = 0.4
CLEAR = 1.5
# The slowest decay, as a share of the rate at which the state turns. A law fitted to a system
# that conserves energy has cycles by chance, whose rates are far below this.
WEAKEST = 0.01
# Nine tenths of the torus must lie this near some recording.
COVERED = 0.5
# Long recordings give the torus fit better frequencies. They are taken if they agree this well.
AGREEMENT = 0.01


def settle(recordings: list[Recording], forcing: float | None, fit: TorusFit | None) -> Attractor:
    """The attractor with its measured law, or a `NoTorusError` if the data shows none."""
    shot = shoot(recordings, forcing)
    as_good = fit is not None and shot.residual < AS_GOOD * fit.residual
    if not (as_good or shot.residual < SMALL or shot.memory < MEMORY):
        raise NoTorusError("No smooth field of these channels follows the recordings.")
    lengths = shot.owners.bincount()
    stops = lengths.cumsum(0)
    starts, ends = shot.paths[stops - lengths], shot.paths[stops - 1]
    torus, rate = _main_torus(shot.law, ends)
    _check(shot, torus, rate, starts, ends)
    error = shot.residual / len(shot.paths) ** 0.5  # Roughly: it only decides how long to lock.
    if fit is not None and fit.kind == "long" and fit.torus.dim == torus.dim:
        ratios = fit.torus.frequencies[:, None] / torus.frequencies
        agreed = (ratios - 1).abs().min(0)
        if agreed.values.max() < AGREEMENT:
            torus.frequencies.copy_(fit.torus.frequencies[agreed.indices])
            error = doubt(fit)
    attractor = Attractor.of(torus, forcing, doubt=error)
    return replace(attractor, rate=rate, transients=(shot.law, starts))


def _main_torus(law: Law, ends: Tensor) -> tuple[Torus, float]:
    """The torus that most recordings end on, and its slowest rate of attraction."""
    some = (ends[:256] - law.center) / law.scale
    start = some[torch.cdist(some, some).median(1).values.argmin()]
    standard = replace(law, center=0 * law.center, scale=torch.ones_like(law.scale))
    with Field(standard).precise(example_of(start)) as field:
        torus = search(field, start, EFFORT)
        rate = -float(measure(field, torus, EFFORT).exponents[0])
    torus.coefficients.mul_(law.scale)[0] += law.center
    return torus, rate


def _check(shot: Shot, torus: Torus, rate: float, starts: Tensor, ends: Tensor) -> None:
    first, last = torus.distance(starts), torus.distance(ends)
    settled = (last < NEAR) & (last < SHRINK * first) & (first > CLEAR * shot.residual)
    if rate < WEAKEST * torus.speed or settled.double().mean() < SETTLING:
        raise NoTorusError("The recordings are not seen to settle on a torus.")
    probes = torus(fourier.scatter(512, torus.dim)) / torus.unit
    gaps = KDTree((shot.paths / torus.unit).numpy()).query(probes.numpy())[0]
    if torch.from_numpy(gaps).quantile(0.9) > COVERED:
        raise NoTorusError("The recordings pass near only a part of the torus that they settle on.")
