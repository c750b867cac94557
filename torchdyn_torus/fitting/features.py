"""States a fixed time apart, and smooth functions of the state to compare them with."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .samples import Samples, winsorised

# Enough centres to resolve the first few modes of a 3-torus.
CENTERS = 150
# Directions of the features with less than this share of the largest variance are mostly noise.
CUTOFF = 1e-7
# A state is interpolated between samples at most this many median spacings apart.
WIDEST_GAP = 3.0
# A state is a stray when this many states of other recordings are not within this many times the
# usual distance, nor within this share of the spread. So many states are compared with.
STRAY_NEIGHBOURS = 4
STRAY_RATIO = 2.5
STRAY_FLOOR = 0.3
MAX_REFERENCES = 2000


def complete(samples: Samples) -> Samples:
    """Whole states: wild values pulled in, and missing ones interpolated or their sample left."""
    observed = (samples.weights > 0).expand_as(samples.values)
    values = winsorised(samples.values.where(observed, torch.nan))
    for channel, known in zip(values.T, observed.T, strict=True):
        if known.any() and not known.all():
            part = samples[known]
            filled = _interpolate(part, channel[known, None], samples[~known], 0.0)
            channel[~known] = filled[:, 0]
    weights = torch.ones_like(values[:, :1])
    whole = Samples(samples.times, values, weights, samples.recording_index, samples.count)
    return whole[~values.isnan().any(1)]


def without_strays(whole: Samples) -> Samples:
    """The complete samples that other recordings pass near. Strays would take over the features."""
    others = whole.thinned(MAX_REFERENCES)
    nearest = []
    for part in torch.arange(len(whole)).split(1024):
        distances = torch.cdist(whole.values[part].float(), others.values.float())
        distances[whole.recording_index[part, None] == others.recording_index] = torch.inf
        closest = distances.topk(min(STRAY_NEIGHBOURS, len(others)), largest=False).values
        nearest.append(closest[:, -1])
    distances = torch.cat(nearest) if nearest else whole.times
    if not len(distances):
        return whole
    spread = whole.values.square().sum(1).median().sqrt()
    limit = max(float(STRAY_RATIO * distances.median()), float(STRAY_FLOOR * spread))
    return whole[distances <= limit]


def lagged(samples: Samples, lag: float) -> tuple[Samples, Tensor]:
    """The complete samples whose state is known a lag later, and those later states."""
    later = _interpolate(samples, samples.values, samples, lag)
    known = ~later.isnan().any(1)
    return samples[known], later[known]


def _interpolate(samples: Samples, values: Tensor, queries: Samples, lag: float) -> Tensor:
    """Linear interpolation of values within recordings, and NaN across gaps or past their ends."""
    if not len(samples.gaps):
        return values.new_full((len(queries), values.shape[1]), torch.nan)
    spacing = float(samples.gaps.median())
    # One clock, on which each recording starts long after the last has ended.
    stride = 4 * float(samples.times.abs().max() + queries.times.abs().max() + lag + spacing)
    timeline = samples.times + stride * samples.recording_index.double()
    when = queries.times + lag + stride * queries.recording_index.double()
    slack = 1e-3 * spacing
    after = torch.searchsorted(timeline, when - slack).clamp(1, len(timeline) - 1)
    gap = timeline[after] - timeline[after - 1]
    share = ((when - timeline[after - 1]) / gap.clamp(min=slack)).clamp(0, 1)
    inside = (
        (when >= timeline[after - 1]) & (when <= timeline[after]) & (gap <= WIDEST_GAP * spacing)
    )
    usable = inside | ((when - timeline[after]).abs() <= slack)
    return values[after - 1].lerp(values[after], share[:, None]).where(usable[:, None], torch.nan)


@dataclass(frozen=True)
class GaussianFeatures:
    """1, the state and Gaussian bumps, mixed to be orthonormal over the states they came from."""

    centers: Tensor
    width: float
    mixing: Tensor

    @classmethod
    def over(cls, states: Tensor, width: float) -> "GaussianFeatures":
        """`width` is in units of the states' distance from their mean."""
        # Each centre is the state furthest from those before it.
        distances = (states - states.mean(0)).square().sum(1)
        width *= float(distances.mean().sqrt().clamp(min=1e-9))
        centers = states.new_empty(min(CENTERS, len(states) // 4), states.shape[1])
        for number in range(len(centers)):
            centers[number] = states[distances.argmax()]
            latest = (states - centers[number]).square().sum(1)
            distances = distances.minimum(latest) if number else latest
        raw = _raw_features(states, centers, width)
        variances, directions = torch.linalg.eigh(raw.T @ raw / len(raw))
        kept = variances > CUTOFF * variances[-1]
        return cls(centers, width, directions[:, kept] / variances[kept].sqrt())

    def __call__(self, states: Tensor) -> Tensor:
        return _raw_features(states, self.centers, self.width) @ self.mixing


def _raw_features(states: Tensor, centers: Tensor, width: float) -> Tensor:
    gaussians = torch.exp(-(torch.cdist(states, centers) / width).square() / 2)
    return torch.cat([torch.ones_like(states[:, :1]), states, gaussians], 1)
