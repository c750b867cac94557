"""Finds the samples and recordings that do not belong to a torus."""

import math

import torch
from scipy.spatial import KDTree
from torch import Tensor

from .model import Model
from .samples import Samples

# Standard deviations beyond which a sample is an outlier: one in two million of Gaussian noise.
SAMPLE_LIMIT = 5.0
# A recording is an outlier when most of its residuals exceed RECORDING_LIMIT times the median
# residual of all recordings.
RECORDING_LIMIT = 3.0
# Minimum number of recordings for any of them to count as an outlier.
MIN_RECORDINGS = 4
# The number of samples at nearby phases that a suspected outlier is compared with.
NEIGHBOURS = 16
# The least noise that data is judged to have, in units of its spread. Without it, the parts of a
# clean torus that still lack modes are set aside, and so never get them.
LEAST_DEVIATION = 4e-3
# The median of |N(0, 1)|.
MEDIAN_DEVIATION = 0.6745


def inliers(model: Model, samples: Samples) -> Tensor:
    """True for each sample that the model should be fitted to.

    A large residual is not enough to set a sample aside: the top of a spike has one too, until
    the model has its modes. So it must also be large beside the samples at nearby phases.
    """
    sizes = (model.residuals(samples) * samples.weights.sqrt()).abs()
    sizes = sizes.where(samples.weights > 0, torch.nan)
    sizes = sizes / _deviation(sizes, 0)
    kept = _inlying_recordings(sizes, samples)[samples.recording_index]
    suspects = (kept & (sizes > SAMPLE_LIMIT).any(1)).nonzero().flatten()
    if len(suspects) and model.dim:
        # The second remainder takes a value that the first rounded up to 2π back to 0.
        theta = model.angles(samples) % math.tau % math.tau
        tree = KDTree(theta[kept].numpy(), boxsize=math.tau)
        _, nearest = tree.query(theta[suspects].numpy(), min(NEIGHBOURS, int(kept.sum())))
        nearby = sizes[kept][torch.as_tensor(nearest).reshape(len(suspects), -1)]
        limits = SAMPLE_LIMIT * _deviation(nearby, 1).clamp(min=1)
        suspects = suspects[(sizes[suspects] > limits).any(1)]
    kept[suspects] = False
    return kept


def runs(kept: Tensor, samples: Samples) -> Tensor:
    """True for each sample that was set aside together with one next to it."""
    pairs = ~kept[1:] & ~kept[:-1] & (samples.recording_index.diff() == 0)
    return torch.nn.functional.pad(pairs, (1, 0)) | torch.nn.functional.pad(pairs, (0, 1))


def _deviation(sizes: Tensor, axis: int) -> Tensor:
    return (sizes.nanmedian(axis).values / MEDIAN_DEVIATION).clamp(min=LEAST_DEVIATION)


def _inlying_recordings(sizes: Tensor, samples: Samples) -> Tensor:
    if (samples.lengths > 0).sum() < MIN_RECORDINGS:
        return torch.ones(samples.count, dtype=torch.bool)
    distances = sizes.square().nanmean(1).sqrt()
    far = distances > RECORDING_LIMIT * distances.median().clamp(min=MEDIAN_DEVIATION)
    return samples.per_recording(far.double()) <= samples.lengths / 2
