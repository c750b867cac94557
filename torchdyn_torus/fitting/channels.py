"""Lets a state of many channels be searched through a few combinations of them."""

from dataclasses import replace

import torch
from torch import Tensor

from .outliers import inliers
from .refine import LinearFit, fit_coefficients, with_noise
from .samples import Samples, winsorised

# Principal components kept. Seven embed any 3-torus, and the rest allow for strong channels that
# carry only noise.
COMPONENTS = 12
# Rounds in which missing values are filled in from the components.
FILL_ROUNDS = 8


def compress(samples: Samples) -> tuple[Samples, float]:
    """The samples in their principal components, and the share of the variance that is lost."""
    if samples.values.shape[1] <= COMPONENTS:
        return samples, 0.0
    observed = (samples.weights > 0).expand_as(samples.values)
    values = winsorised(samples.values)
    for _ in range(1 if observed.all() else FILL_ROUNDS):
        variances, directions = torch.linalg.eigh(values.T @ values / len(values))
        variances, directions = variances.flip(0), directions.flip(1)[:, :COMPONENTS]
        values = values.where(observed, values @ directions @ directions.T)
    kept = variances[:COMPONENTS]
    # Directions at rounding level would pass for channels of their own.
    directions = directions * (kept > 1e-12 * kept[0])
    unit = (kept.sum() / directions.any(0).sum()).sqrt()
    weights = samples.weights.mean(1, keepdim=True)
    compressed = replace(samples, values=values @ directions / unit, weights=weights)
    return compressed, max(0.0, 1 - float(kept.sum() / variances.sum()))


def expand(fit: LinearFit, kept: Tensor, samples: Samples) -> tuple[LinearFit, Tensor]:
    """The fit carried over to all the channels, and the samples that it then rests on."""
    size = samples.values.shape[1]
    if size <= COMPONENTS:
        return fit, kept
    blank = samples.values.new_zeros(len(fit.model.coefficients), size)
    model = replace(fit.model, coefficients=blank, prior=None)
    clipped = replace(samples, values=winsorised(samples.values))
    kept = kept & inliers(fit_coefficients(model, clipped[kept]).model, samples)
    return with_noise(fit_coefficients(model, samples[kept])), kept
