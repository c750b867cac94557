"""States a fixed time apart, and smooth functions of the state to compare them with."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .samples import Samples, winsorised

# Maximum number of Gaussian centres: enough to resolve the first few modes of a 3-torus.
CENTERS = 150
# Share of the largest variance under which a direction of the features is dropped as mostly noise.
CUTOFF = 1e-7
# The widest gap between samples that a state is interpolated across, in median spacings.
WIDEST_GAP = 3.0
# A state is a stray when its STRAY_NEIGHBOURS-th nearest state in other recordings is further off
# than both STRAY_RATIO times the median of such distances and STRAY_FLOOR times the spread.
STRAY_NEIGHBOURS = 4
STRAY_RATIO = 2.5
STRAY_FLOOR = 0.3
# Maximum number of states among which a state's neighbours are sought.
MAX_REFERENCES = 2000


def complete(samples: Samples) -> Samples:
    """Whole states: wild values clipped, and missing ones interpolated or their sample dropped."""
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
    # One timeline, on which each recording starts long after the previous one has ended.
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
    """1, the state and Gaussians, mixed to be orthonormal over the states they came from."""

    centers: Tensor
    width: float
    mixing: Tensor

    @classmethod
    def over(cls, states: Tensor, width: float) -> "GaussianFeatures":
        """Features for these states. `width` is in units of their distance from their mean."""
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
