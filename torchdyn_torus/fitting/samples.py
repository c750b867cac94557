"""All samples in one flat, standardised table."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.recordings import Recording

# The least noise that is assumed, as a share of the spread. It bounds the work on clean data.
NOISE_FLOOR = 1e-4
# Roughly how many stretches a long recording is cut into. They count as independent evidence.
BLOCKS = 32
# How far beyond a channel's middle 80% its values are clipped, in units of that range.
CLIP = 2.0
# The share of a step by which intervals may differ from whole numbers of steps, for the times to
# count as lying on a grid.
ON_GRID = 0.01


class Blocks(NamedTuple):
    """The columns of `Samples` as (blocks, length, ...), padded with weights of 0.

    Each block lies within one recording.
    """

    times: Tensor
    values: Tensor
    weights: Tensor
    recording_index: Tensor


@dataclass(frozen=True)
class Samples:
    """Samples in order of recording, then of time.

    Attributes:
        times: (samples,), from the middle of each sample's recording.
        values: (samples, state), standardised, and 0 where missing.
        weights: Relative inverse variances, 0 where missing. (samples, 1) if the channels agree.
        recording_index: (samples,), the index of each sample's recording.
        count: The number of recordings, counting those with no sample left here.
    """

    times: Tensor
    values: Tensor
    weights: Tensor
    recording_index: Tensor
    count: int

    def __len__(self) -> int:
        return self.times.shape[0]

    def __getitem__(self, index: Tensor) -> "Samples":
        if index.dtype == torch.bool:
            if index.all():
                return self
            index = index.nonzero().flatten()
        columns = (self.times, self.values, self.weights, self.recording_index)
        times, values, weights, recordings = (column.index_select(0, index) for column in columns)
        return Samples(times, values, weights, recordings, self.count)

    @cached_property
    def lengths(self) -> Tensor:
        """The number of samples in each recording."""
        return self.recording_index.bincount(minlength=self.count)

    @cached_property
    def positions(self) -> Tensor:
        """Each sample's place in its recording, from 0."""
        first = self.lengths.cumsum(0) - self.lengths
        return torch.arange(len(self)) - first[self.recording_index]

    @cached_property
    def span(self) -> float:
        """The duration of the recording that holds the typical sample."""
        last = self.lengths.cumsum(0)[self.recording_index] - 1
        first = last + 1 - self.lengths[self.recording_index]
        return float((self.times[last] - self.times[first]).median())

    @cached_property
    def gaps(self) -> Tensor:
        """The positive intervals between consecutive samples of a recording."""
        gaps = self.times.diff()
        return gaps[(self.recording_index.diff() == 0) & (gaps > 0)]

    @cached_property
    def nyquist(self) -> float:
        """π over the step of the grid that the times lie on, or infinity if there is none."""
        steps = self.gaps / self.gaps.min()
        if (steps - steps.round()).abs().max() > ON_GRID:
            return math.inf
        return math.pi * float(steps.round().sum() / self.gaps.sum())

    @cached_property
    def blocks(self) -> Tensor:
        """Each sample's block: a short recording, or a stretch of a long one."""
        typical = int(self.lengths[self.lengths > 0].median())
        length = min(typical, -(-len(self) // BLOCKS))
        pieces = (self.lengths / length).round().clamp(min=1).long()[self.recording_index]
        piece = self.positions * pieces // self.lengths[self.recording_index]
        starts = (self.positions == 0) | (piece.diff(prepend=piece[:1]) > 0)
        return starts.cumsum(0) - 1

    @cached_property
    def stacked(self) -> Blocks:
        """The samples with a row for each block."""
        sizes = self.blocks.bincount()
        places = torch.arange(int(sizes.max()))
        present = places < sizes[:, None]
        rows = (sizes.cumsum(0) - sizes)[:, None] + places * present
        flat = self[rows.flatten()]
        times, values, weights = (
            column.unflatten(0, rows.shape) for column in (flat.times, flat.values, flat.weights)
        )
        return Blocks(times, values, weights * present[..., None], self.recording_index[rows[:, 0]])

    def per_recording(self, values: Tensor) -> Tensor:
        """Sums of per-sample values over each recording."""
        sums = values.new_zeros(self.count, *values.shape[1:])
        return sums.index_add_(0, self.recording_index, values)

    def thinned(self, most: int) -> "Samples":
        """At most `most` samples, picked irregularly so that no frequency is aliased."""
        if len(self) <= most:
            return self
        picks = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        return self[picks[:most].sort().values]


@dataclass(frozen=True)
class Units:
    """The data's own units: t = origins[r] + time · times, and x = center + scale · values."""

    origins: Tensor
    time: float
    center: Tensor
    scale: Tensor


def standardise(series: list[Recording]) -> tuple[Samples, Units]:
    """Remove the unit and origin of time and of each channel, so that no result depends on them."""
    lengths = torch.tensor([len(recording.times) for recording in series])
    recording_index = torch.arange(len(series)).repeat_interleave(lengths)
    origins = torch.stack([(recording.times[0] + recording.times[-1]) / 2 for recording in series])
    times = torch.cat([recording.times for recording in series]) - origins[recording_index]
    states = torch.cat([recording.states for recording in series])
    weights = torch.cat([recording.errors for recording in series]) ** -2

    clipped = winsorised(states)
    center = clipped.nanmean(0)
    scale = (clipped - center).square().nanmean(0).sqrt()
    scale = scale.where(scale > 8 * torch.finfo(scale.dtype).eps * center.abs(), torch.inf)
    values = ((states - center) / scale).nan_to_num(0)

    weights = weights.where(~states.isnan(), torch.nan)
    weights = (weights / weights.nanmedian(0).values).nan_to_num(0)
    if torch.allclose(weights, weights[:, :1], atol=0):
        weights = weights[:, :1]
    time = float(times.square().mean().sqrt()) or 1.0
    samples = Samples(times / time, values, weights, recording_index, len(series))
    return samples, Units(origins, time, center, scale.nan_to_num(posinf=0))


def winsorised(values: Tensor) -> Tensor:
    """Each column with its wild values pulled in. NaN stays."""
    ordered = values.sort(0).values
    last = (~values.isnan()).sum(0, keepdim=True) - 1
    low, high = ordered.gather(0, last // 10), ordered.gather(0, last - last // 10)
    margin = (CLIP * (high - low)).where(high > low, torch.inf)
    return values.clamp(low - margin, high + margin)
