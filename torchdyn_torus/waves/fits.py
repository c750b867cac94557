"""What the layers that fit each sequence have in common: their arguments and their prediction."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from . import inputs, ridge, times


class Observations(NamedTuple):
    """Checked sequences, with zeros wherever nothing was observed.

    Attributes:
        values: (..., features, time).
        mask: True where observed, (..., features or 1, time).
        elapsed: The time since the origin, (..., time), in the precision of `t`.
        origin: (...).
    """

    values: Tensor
    mask: Tensor
    elapsed: Tensor
    origin: Tensor


class Prediction(NamedTuple):
    """A fit's values at the queries, and how well it explains the samples.

    Attributes:
        values: (batch, queries, features).
        log_evidence: The log density of each sequence's standardised samples, (batch,), without
            the constant term.
    """

    values: Tensor
    log_evidence: Tensor


def observe(
    x: Tensor, t: Tensor, mask: Tensor | None, origin: Tensor | float | None, frequencies: Tensor
) -> Observations:
    t = torch.as_tensor(t, device=x.device)
    inputs.check_times(x, t)
    inputs.check_mask(x, mask, per_feature=True)
    if mask is None:
        mask = torch.ones_like(t, dtype=torch.bool)[..., None]
    elif mask.ndim < x.ndim:
        mask = mask[..., None]
    observed = mask.any(-1)
    t = times.sample_times(t, observed, frequencies)
    origin = times.origin_of(x, t, observed, origin)
    elapsed = (t - origin[..., None]).where(observed, 0)
    return Observations(x.where(mask, 0).mT, mask.mT, elapsed, origin.expand(x.shape[:-2]))


def queries(x: Tensor, query: Tensor) -> Tensor:
    query = torch.as_tensor(query, device=x.device)
    if not inputs.is_batch_of_times(x, query):
        raise ValueError(
            f"query has shape {tuple(query.shape)} but x has shape {tuple(x.shape)}. Expected "
            "(batch, queries), or (queries,) for times that all sequences share."
        )
    return query


def moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean and variance over time, (..., 1). With no weight both are 0."""
    total = weights.sum(-1, keepdim=True)
    total = total.where(total != 0, 1)
    mean = (values * weights).sum(-1, keepdim=True) / total
    return mean, ((values - mean).square() * weights).sum(-1, keepdim=True) / total


def spread(variance: Tensor) -> Tensor:
    """The standard deviation to divide by, which is 1 for a constant."""
    return variance.where(variance > 0, 1).sqrt()


def amplitudes(coefficients: Tensor) -> Tensor:
    return torch.linalg.vector_norm(coefficients, dim=-1)


def phases(coefficients: Tensor) -> Tensor:
    return torch.view_as_complex(coefficients.contiguous()).angle()


def basis(elapsed: Tensor, frequencies: Tensor) -> Tensor:
    """cos ωt and −sin ωt of each wave in turn, (..., time, 2 * waves)."""
    angles = elapsed.to(frequencies.dtype)[..., None] * -frequencies
    pairs = rearrange([angles.cos(), angles.sin()], "part ... wave -> ... (wave part)")
    return pairs.to(ridge.precision(pairs))


def waves_at(elapsed: Tensor, frequencies: Tensor, coefficients: Tensor, offsets: Tensor) -> Tensor:
    """offset + Re Σ c exp(iωt) at the times (..., queries), as (..., queries, features)."""
    with inputs.without_autocast(elapsed.device):
        design = basis(elapsed, frequencies)
        values = design @ coefficients.flatten(-2).mT.to(design.dtype)
        return values.to(offsets.dtype) + offsets[..., None, :]
