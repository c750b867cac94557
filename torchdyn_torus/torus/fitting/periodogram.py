"""Proposes an angle from the spectrum. This suits recordings that hold several cycles."""

import math
from dataclasses import dataclass

import finufft
import numpy as np
import torch
from scipy.signal import find_peaks
from torch import Tensor

from .samples import Samples, winsorised

# Grid points across one peak, whose width is 2π over the recording's duration.
OVERSAMPLING = 4
# Irregular times have no Nyquist frequency. Unless the sampling repeats itself sooner, the search
# goes up to this many times that of their median spacing, as far as a budget of grid points over
# all recordings allows.
BEYOND_NYQUIST = 64
GRID_BUDGET = 2**18
MAX_GRID = 2**22
# A frequency at which the sampling's own spectrum returns to this height is a true alias.
ALIAS = 0.99
# Many channels are searched through this many principal components.
COMPONENTS = 8


@dataclass(frozen=True)
class Band:
    """The frequencies that are searched: multiples of `step`, `size` of them."""

    step: float
    size: int

    @classmethod
    def of(cls, samples: Samples) -> "Band":
        """As far as the sampling can tell frequencies apart."""
        step = math.pi / (OVERSAMPLING * float(samples.times.abs().max()))
        nyquist = math.pi / float(samples.gaps.median()) / step
        # Twice the band, since an alias at ω folds the spectrum about ω/2. Even sampling ends
        # the search in the first, short scan.
        affordable = GRID_BUDGET / (nyquist * int((samples.lengths > 0).sum()))
        for reach in (1.01, min(max(affordable, 2), BEYOND_NYQUIST)):
            wide = cls(step, 2 * min(MAX_GRID, int(reach * nyquist) + OVERSAMPLING))
            window = wide.power(torch.ones(len(samples), 1, dtype=torch.float64), samples)
            window = (window / window[0]).sqrt()
            # The grid can miss the top of a peak by a few percent.
            for peak in find_peaks(window.numpy(), height=0.9 * ALIAS)[0]:
                below, top, above = window[peak - 1 : peak + 2].log().tolist()
                if top - (above - below) ** 2 / (8 * (above + below - 2 * top)) > math.log(ALIAS):
                    return cls(step, int(peak) // 2 + 1)
        return cls(step, wide.size // 2)

    def power(self, signal: Tensor, samples: Samples) -> Tensor:
        """|Σ x e^{−iωt}|² over each recording's length, summed over recordings and channels."""
        middle = self.size // 2
        points = (samples.times * self.step).numpy()
        strengths = signal.numpy().T * np.exp(-1j * middle * points)
        plan = finufft.Plan(1, (self.size,), eps=1e-5, isign=-1, nthreads=1)
        power = np.zeros(self.size)
        ends = samples.lengths.cumsum(0).tolist()
        for end, length in zip(ends, samples.lengths.tolist(), strict=True):
            if length:
                plan.setpts(points[end - length : end])
                for channel in strengths[:, end - length : end]:
                    power += np.abs(plan.execute(np.ascontiguousarray(channel))) ** 2 / length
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
    """Residuals as they are searched: tamed, weighted, centred and in few channels."""
    residuals = winsorised(residuals)
    weights = samples.weights.expand_as(residuals)
    signal = weights * (residuals - (weights * residuals).sum(0) / weights.sum(0).clamp(min=1e-9))
    return signal @ torch.linalg.eigh(signal.T @ signal).eigenvectors[:, -COMPONENTS:]


def without(frequency: float, signal: Tensor, samples: Samples) -> Tensor:
    """The signal less the tone of this frequency that best fits each recording and channel."""
    angles = frequency * samples.times
    waves = torch.stack([angles.cos(), angles.sin()], -1)[..., None]
    gram, moments = (samples.per_recording(waves @ side) for side in (waves.mT, signal[:, None]))
    amplitudes = torch.linalg.pinv(gram, hermitian=True) @ moments
    return signal - (waves * amplitudes[samples.owners]).sum(1)


def phases_at(frequency: float, signal: Tensor, samples: Samples) -> Tensor:
    """Each recording's phase: the common factor of its channels' complex amplitudes."""
    waves = torch.exp(-1j * frequency * samples.times)[:, None]
    amplitudes = samples.per_recording(signal * waves)
    return torch.linalg.svd(amplitudes, full_matrices=False).U[:, 0].angle()
