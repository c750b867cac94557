"""Proposes an angle from the spectrum. This suits recordings that hold several cycles."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import finufft
import numpy as np
import torch
from scipy.signal import find_peaks
from torch import Tensor

from .samples import ON_GRID, Samples, winsorised

# Grid points across one peak, whose width is 2π over the recording's duration.
OVERSAMPLING = 4
# Irregular times have no Nyquist frequency. Unless the sampling repeats itself sooner, the search
# goes up to BEYOND_NYQUIST times that of their median spacing, as far as GRID_BUDGET grid points
# over all recordings allow.
BEYOND_NYQUIST = 64
GRID_BUDGET = 2**18
# Maximum number of frequencies in a band.
MAX_GRID = 2**22
# The height above which a peak of the spectral window (the sampling's spectrum) is an exact alias.
EXACT_ALIAS = 0.99
# The height in the spectral window down to which an alias may be mistaken for the true frequency.
NEAR_ALIAS = 0.7
# The number of the spectral window's highest peaks that are kept, besides its first.
MAX_ALIAS_PEAKS = 4
NUFFT: dict[str, Any] = {"eps": 1e-5, "isign": -1, "nthreads": 1, "upsampfac": 1.25}
# Maximum number of principal components whose spectra are searched.
COMPONENTS = 8


@dataclass(frozen=True)
class Band:
    """The frequencies that are searched: multiples of `step`, `size` of them.

    `alias_peaks` are the shifts of frequency that the sampling can hardly tell from none. The band
    is `truncated` if the largest grid ends below the Nyquist frequency of the median spacing.
    """

    step: float
    size: int
    alias_peaks: tuple[float, ...] = ()
    truncated: bool = False

    @classmethod
    def of(cls, samples: Samples) -> "Band":
        """The band that reaches as far as the sampling can tell frequencies apart."""
        step = math.pi / (OVERSAMPLING * float(samples.times.abs().max()))
        nyquist = math.pi / float(samples.gaps.median()) / step
        if nyquist < MAX_GRID and samples.gaps.max() < (1 + ON_GRID) * samples.gaps.min():
            return cls(step, int(nyquist) + 1)
        affordable = GRID_BUDGET / (nyquist * int((samples.lengths > 0).sum()))
        reach = min(min(max(affordable, 2), BEYOND_NYQUIST) * nyquist, samples.nyquist / step)
        # Twice the band, since an alias at ω folds the spectrum about ω/2.
        wide = cls(step, 2 * min(MAX_GRID, int(reach) + OVERSAMPLING))
        places, heights = wide._window_peaks(samples)
        # Heights are rough, so among like ones the least shifts come first.
        highest = np.argsort(-heights.round(1), kind="stable")[:MAX_ALIAS_PEAKS]
        alias_peaks = step * np.union1d(places[:1], places[highest])
        band = cls(step, wide.size // 2, tuple(alias_peaks.tolist()), nyquist > MAX_GRID)
        folds = (places[heights > EXACT_ALIAS] // 2 + 1).astype(int)
        if len(folds) and folds[0] < nyquist * EXACT_ALIAS:
            # Samples in bursts alias at low frequencies, yet resolve what moves within a burst.
            power = band.power(prepared(samples.values, samples), samples)
            if power[: folds[0]].max() < NEAR_ALIAS * power.max():
                folds = folds[folds >= nyquist * EXACT_ALIAS]
        return replace(band, size=int(folds[0])) if len(folds) else band

    @cached_property
    def _plans(self) -> dict[int, finufft.Plan]:
        """NUFFT plans by number of channels. Making one costs nearly as much as running it."""
        return {}

    def _window_peaks(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """The places and heights of the high peaks in the spectral window."""
        window = self.power(torch.ones(len(samples), 1, dtype=torch.float64), samples).numpy()
        peaks = find_peaks(window, height=NEAR_ALIAS**2 * window[0])[0]
        # The grid can miss the top of a peak by a few percent.
        below, top, above = (np.log(window[peaks + side] / window[0]) / 2 for side in (-1, 0, 1))
        offsets = (below - above) / (2 * (above + below - 2 * top))
        return peaks + offsets, np.exp(top + offsets * (above - below) / 4)

    def power(self, signal: Tensor, samples: Samples) -> Tensor:
        """|Σ x e^{−iωt}|² over each recording's length, summed over recordings and channels."""
        middle = self.size // 2
        points = (samples.times * self.step).numpy()
        strengths = signal.numpy().T * np.exp(-1j * middle * points)
        if len(strengths) not in self._plans:
            self._plans[len(strengths)] = finufft.Plan(1, (self.size,), len(strengths), **NUFFT)
        plan, power = self._plans[len(strengths)], np.zeros(self.size)
        ends = samples.lengths.cumsum(0).tolist()
        for end, length in zip(ends, samples.lengths.tolist(), strict=True):
            if length:
                plan.setpts(points[end - length : end])
                waves = plan.execute(np.ascontiguousarray(strengths[:, end - length : end]))
                for channel in waves:
                    power += (channel.real**2 + channel.imag**2) / length
        return torch.from_numpy(power)

    def peaks(self, signal: Tensor, samples: Samples, count: int) -> list[float]:
        """The frequencies of the highest peaks, leaving out those under half of the first."""
        power = self.power(signal, samples).numpy()
        places = find_peaks(power)[0]
        if not len(places):
            return []
        top = places[power[places].argmax()]
        places = places[2 * power[places] > power[top]]
        # A pulse has a comb of nearly equal peaks, and only its first tooth leads to the others.
        for place in places[(places <= top) & (places > 2 * OVERSAMPLING)]:
            teeth = place * np.arange(2, max(4, round(top / place) + 1))
            slack = teeth / place / 2 + 1
            if (np.abs(places[:, None] - teeth).min(0) <= slack).all():
                return [self.step * int(place)]
        return (self.step * places[np.argsort(-power[places], kind="stable")[:count]]).tolist()


def prepared(residuals: Tensor, samples: Samples) -> Tensor:
    """Residuals as they are searched: winsorised, weighted, centred and in few channels."""
    residuals = winsorised(residuals)
    weights = samples.weights.expand_as(residuals)
    signal = weights * (residuals - (weights * residuals).sum(0) / weights.sum(0).clamp(min=1e-9))
    return signal @ torch.linalg.eigh(signal.T @ signal).eigenvectors[:, -COMPONENTS:]


def without_tone(frequency: float, signal: Tensor, samples: Samples) -> Tensor:
    """The signal less the tone of this frequency that best fits each recording and channel."""
    angles = frequency * samples.times
    waves = torch.stack([angles.cos(), angles.sin()], -1)[..., None]
    gram, moments = (samples.per_recording(waves @ side) for side in (waves.mT, signal[:, None]))
    amplitudes = torch.linalg.pinv(gram, hermitian=True) @ moments
    return signal - (waves * amplitudes[samples.recording_index]).sum(1)


def phases_at(frequency: float, signal: Tensor, samples: Samples) -> Tensor:
    """Each recording's phase: the common factor of its channels' complex amplitudes."""
    waves = torch.exp(-1j * frequency * samples.times)[:, None]
    amplitudes = samples.per_recording(signal * waves)
    return torch.linalg.svd(amplitudes, full_matrices=False).U[:, 0].angle()
