"""Recordings on a grid of times that a fixed-step solver can follow, cut into pieces."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import median_filter
from torch import Tensor

from ..errors import NoTorusError
from .recordings import Recording

# Samples are averaged where they are closer than this share of the widest gap between nodes.
CLOSEST = 0.2
# A recording is broken into stretches at gaps of more than so many radians of the typical motion.
BREAK = 3.0
# The typical speed is measured over the lag in which the state travels this share of its spread.
TRAVEL = 0.5
# A value this many spreads from the median of its neighbours is left out.
WILD = 1.5
# A channel is constant if its spread is under this share of its mean: no more than rounding.
CONSTANT = 1e-12


@dataclass(frozen=True)
class Standardised:
    """Recordings whose channels have mean 0 and spread 1, and whose typical error is 1.

    Attributes:
        center, scale: What was subtracted from each channel, and what it was then divided by.
        rate: The typical speed of these states, in radians per unit of time.
    """

    recordings: list[Recording]
    center: Tensor
    scale: Tensor
    rate: float

    @classmethod
    def of(cls, recordings: list[Recording], unscaled: int = 0) -> "Standardised":
        """The last `unscaled` channels stay as they are, and a constant one is only centred."""
        states = torch.cat([recording.states for recording in recordings])
        center = states.nanmean(0)
        scale = (states - center).square().nanmean(0).sqrt()
        scale = scale.where(scale > CONSTANT * center.abs(), 1)
        center[len(center) - unscaled :], scale[len(scale) - unscaled :] = 0, 1
        error = torch.cat([recording.errors for recording in recordings]).nanmedian(0).values
        recordings = [
            Recording(part.times, (part.states - center) / scale, part.errors / error)
            for part in recordings
        ]
        if not 0 < (rate := _typical_rate(recordings)) < math.inf:
            raise NoTorusError("The states do not move.")
        return cls(recordings, center, scale, rate)


@dataclass(frozen=True)
class Nodes:
    """Nodes in order of stretch, then of time.

    Attributes:
        times: (nodes,), in radians since their recording began.
        values: (nodes, state), interpolated where nothing was observed.
        weights: Inverse variances relative to a typical sample's, 0 where there is none.
        stretch_index: The unbroken stretch that each node is in.
        origins: The first time of each node's recording, in the data's own unit.
    """

    times: Tensor
    values: Tensor
    weights: Tensor
    stretch_index: Tensor
    origins: Tensor

    @classmethod
    def of(cls, data: Standardised, widest: float, most: int) -> "Nodes":
        """The first `most` nodes of the recordings, with gaps of at most `widest` radians."""
        stretches = [part for one in data.recordings for part in _stretches(one, data.rate, widest)]
        if not stretches:
            raise NoTorusError("The samples are too far apart to follow the motion between them.")
        columns = [torch.from_numpy(np.concatenate(part)) for part in zip(*stretches, strict=True)]
        lengths = torch.tensor([len(times) for times, *_ in stretches], dtype=torch.long)
        stretch_index = torch.arange(len(lengths)).repeat_interleave(lengths)
        times, values, weights, origins = (column[:most] for column in columns)
        return cls(times, values, weights, stretch_index[:most], origins)

    def pieces(self, duration: float) -> tuple[Tensor, Tensor]:
        """The nodes of even pieces of at most this duration as rows, and which are not padding."""
        lengths = self.stretch_index.bincount()
        lasts = lengths.cumsum(0) - 1
        firsts = lasts + 1 - lengths
        counts = ((self.times[lasts] - self.times[firsts]) / duration).ceil().clamp(min=1).long()
        positions = torch.arange(len(self.times)) - firsts[self.stretch_index]
        piece = positions * counts[self.stretch_index] // lengths[self.stretch_index]
        sizes = (piece + (counts.cumsum(0) - counts)[self.stretch_index]).bincount()
        places = torch.arange(int(sizes.max()))
        rows = (sizes.cumsum(0) - sizes)[:, None] + places.minimum(sizes[:, None] - 1)
        return rows, places < sizes[:, None]


def _typical_rate(recordings: list[Recording]) -> float:
    """The speed of standardised states, over a lag long enough that noise adds little to it."""
    rate, lag = math.nan, 1
    while usable := [recording for recording in recordings if len(recording.times) > lag]:
        moves = torch.cat([part.states[lag:] - part.states[:-lag] for part in usable])
        gaps = torch.cat([part.times[lag:] - part.times[:-lag] for part in usable])
        travel = moves.square().nanmean(1).sqrt()
        rate, lag = float((travel / gaps).nanmedian()), 2 * lag
        if travel.nanmedian() > TRAVEL:
            break
    return rate


def _usable(values: np.ndarray) -> np.ndarray:
    known = ~np.isnan(values)
    known[known] = np.abs(values[known] - median_filter(values[known], 5, mode="mirror")) < WILD
    return known


def _stretches(recording: Recording, rate: float, widest: float) -> list[tuple[np.ndarray, ...]]:
    times = rate * (recording.times - recording.times[0]).numpy()
    states, weights = recording.states.numpy(), recording.errors.numpy() ** -2
    weights = np.where(np.stack([_usable(channel) for channel in states.T], 1), weights, 0)
    firsts = np.unique(times // (CLOSEST * widest), return_index=True)[1]
    sums = np.add.reduceat(weights * np.nan_to_num(states), firsts)
    weights = np.add.reduceat(weights, firsts)
    times = np.add.reduceat(times, firsts) / np.diff(firsts, append=len(times))
    stretches: list[tuple[np.ndarray, ...]] = []
    for part in np.split(np.arange(len(times)), np.flatnonzero(np.diff(times) > BREAK) + 1):
        seen = weights[part] > 0
        if len(part) < 2 or not seen.any(0).all():
            continue
        places = np.append(0, np.ceil(np.diff(times[part]) / widest).astype(int).cumsum())
        grid = np.interp(np.arange(places[-1] + 1), places, times[part])
        values = [
            np.interp(grid, times[rows], sums[rows, channel] / weights[rows, channel])
            for channel, rows in enumerate(part[known] for known in seen.T)
        ]
        spaced = np.zeros((len(grid), len(values)))
        spaced[places] = weights[part]
        origins = np.full_like(grid, float(recording.times[0]))
        stretches.append((grid, np.stack(values, 1), spaced, origins))
    return stretches
