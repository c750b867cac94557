"""The search for each sequence's fundamental: many starts, thinned as they are refined.

Its grid depends on the times' values, so it is one operator, whose results have a fixed shape. That
lets compilers and `vmap` pass over it. They are rounded, which makes them constant between jumps:
the comb takes the last steps itself, and its gradient is exact.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import periodogram
from .candidates import Candidates, Priors, Samples, step

# How many starts the periodogram gives, and how many are left after each step under the mean of
# the hypotheses. Those are then tried under each hypothesis, and thinned again.
STARTS = 32
SURVIVORS = (12, 6, 4)
FINALISTS = (8, 4)
# The first guess of the noise's share of the variance.
FIRST_NOISE = 0.1
# Candidates of one hypothesis whose phases differ by less than this many radians are the same.
SAME = 0.3
# The results are multiples of this, in radians and in the logarithm of the noise.
ROUNDING = 2**-6

Results = tuple[Tensor, Tensor, Tensor, Tensor]


def search(samples: Samples, priors: Priors) -> tuple[Candidates, Tensor]:
    """Each sequence's best candidates, and which of them are no copy of a better one."""
    batch, axes = samples.times.shape[:-1], samples.times.ndim - 1
    rows = [part.detach()[None].flatten(0, axes) for part in samples]
    results = _SEARCH(rows, [part.detach() for part in priors])
    *found, distinct = (part.reshape(*batch, *part.shape[1:]) for part in results)
    return Candidates(*found), distinct


def _search(sample_parts: Sequence[Tensor], prior_parts: Sequence[Tensor]) -> Results:
    # A NaN would derail the grid. It reaches the output through the comb's own steps.
    samples, priors = Samples(*(part.nan_to_num(0) for part in sample_parts)), Priors(*prior_parts)
    hypotheses, harmonics = priors.harmonics.shape
    weighted = samples.values / (FIRST_NOISE + samples.errors)
    rates = periodogram.peaks(samples.times, weighted, samples.band, harmonics, STARTS)
    phase = torch.stack([rates, torch.zeros_like(rates)], -1)
    noise = rates.new_full((*rates.shape, weighted.shape[1]), FIRST_NOISE)
    found = Candidates(phase, noise, torch.zeros_like(rates, dtype=torch.long))

    weights = priors.log_weights.exp()[None]
    mean = priors._replace(harmonics=weights @ priors.harmonics, drift=weights @ priors.drift)
    for count in SURVIVORS:
        found, distinct = _thin(samples, mean, found, count)
    phase, noise, _ = (part.repeat_interleave(hypotheses, 1) for part in found)
    hypothesis = torch.arange(phase.shape[1], device=phase.device) % hypotheses
    found = Candidates(phase, noise, hypothesis.expand(phase.shape[:2]))
    for count in FINALISTS:
        found, distinct = _thin(samples, priors, found, count)
    return _round(found.phase), _round(found.noise.log()).exp(), found.hypothesis, distinct


def _thin(
    samples: Samples, priors: Priors, found: Candidates, count: int
) -> tuple[Candidates, Tensor]:
    """Take a step, and keep the best `count` candidates, with copies last."""
    evidence, found = _step_in_blocks(samples, priors, found)
    found = _select(found, evidence.nan_to_num(-math.inf).argsort(descending=True, stable=True))
    same = (found.phase[:, :, None] - found.phase[:, None]).abs().amax(-1) < SAME
    same &= found.hypothesis[:, :, None] == found.hypothesis[:, None]
    copies, order = same.tril(-1).any(-1).sort(dim=1, stable=True)
    return _select(found, order[:, :count]), ~copies[:, :count]


def _step_in_blocks(
    samples: Samples, priors: Priors, found: Candidates
) -> tuple[Tensor, Candidates]:
    size = 2 * priors.harmonics.shape[1] * samples.values.numel()
    width, results = max(1, periodogram.BLOCK // max(1, size)), []
    for block in zip(*(part.split(width, 1) for part in found), strict=True):
        _, evidence, improved = step(samples, priors, Candidates(*block))
        results.append((evidence, *improved))
    evidence, *parts = (torch.cat(pieces, 1) for pieces in zip(*results, strict=True))
    return evidence, Candidates(*parts)


def _select(found: Candidates, order: Tensor) -> Candidates:
    rows = torch.arange(len(order), device=order.device)[:, None]
    return Candidates(*(part[rows, order] for part in found))


def _round(values: Tensor) -> Tensor:
    return (values / ROUNDING).round() * ROUNDING


def _shapes(samples: Sequence[Tensor], priors: Sequence[Tensor]) -> Results:
    values = Samples(*samples).values
    shape = values.shape[0], FINALISTS[-1]
    return (
        values.new_empty(*shape, 2),
        values.new_empty(*shape, values.shape[1]),
        values.new_empty(shape, dtype=torch.long),
        values.new_empty(shape, dtype=torch.bool),
    )


def _batched(
    info: Any, axes: Any, samples: Sequence[Tensor], priors: Sequence[Tensor]
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """Under `vmap` more sequences are one search, and an ensemble of priors is one search each."""

    def leading(parts: Sequence[Tensor], axes: Sequence[int | None]) -> list[Tensor]:
        return [
            part.expand(info.batch_size, *part.shape) if axis is None else part.movedim(axis, 0)
            for part, axis in zip(parts, axes, strict=True)
        ]

    samples = leading(samples, axes[0])
    if all(axis is None for axis in axes[1]):
        found, distinct = search(Samples(*samples), Priors(*priors))
        return (*found, distinct), (0,) * 4
    priors = leading(priors, axes[1])
    results = [
        _SEARCH([part[index] for part in samples], [part[index] for part in priors])
        for index in range(info.batch_size)
    ]
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * 4


_SEARCH = torch.library.custom_op("torchdyn_torus::search", _search, mutates_args=())
_SEARCH.register_fake(_shapes)
_SEARCH.register_vmap(_batched)
