"""Finds the other frequencies that the sampling makes fit the data about as well."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .model import Model
from .refine import STEPS, LinearFit, refine
from .samples import NOISE_FLOOR, Samples
from .search import MAX_SAMPLES, Search

# The rise in χ² that rules an alias out: it is then a hundred times less likely.
RULED_OUT = 2 * math.log(100)
# Maximum number of moves from one alias to a better one.
MAX_MOVES = 8


def resolve(search: Search, model: Model) -> tuple[LinearFit, Tensor, list[float]]:
    """The final fit at the best alias, the samples it rests on, and the aliases still possible."""
    fit, kept = search.finish(search.for_all_recordings(model))
    # On a grid every frequency has exact aliases, and the lowest is taken.
    shifts = [peak for peak in search.band.alias_peaks if peak < search.samples.nyquist]
    if search.frequencies is not None or not shifts:
        return fit, kept, []
    for move in range(MAX_MOVES + 1):
        aliases = _plausible_aliases(fit.model, search.samples[kept], shifts)
        if move == MAX_MOVES or not aliases or aliases[0][0] > -RULED_OUT:
            break
        fit, kept = search.finish(aliases[0][2])
    return fit, kept, [frequency for _, frequency, _ in aliases]


def _plausible_aliases(
    model: Model, samples: Samples, shifts: list[float]
) -> list[tuple[float, float, Model]]:
    """The aliases that are not ruled out, best first: their rise in χ², frequency and model."""
    found: list[tuple[float, float, Model]] = []
    subset, resolution = samples.thinned(MAX_SAMPLES), 1 / float(samples.times.abs().max())
    for axis in range(model.dim):
        for shift in (sign * shift for shift in shifts for sign in (-1, 1)):
            alias = _shifted(model, samples, axis, shift)
            # A subset of the samples is enough to rule out most aliases.
            for part in [subset] if subset is samples else [subset, samples]:
                alias = refine(alias, part, fixed=False, steps=STEPS).model
                rise = _deviance(alias, part) - _deviance(model, part)
                if rise >= RULED_OUT:
                    break
            frequency = abs(float(alias.frequencies[axis]))
            known = [*model.frequencies.tolist(), *(other for _, other, _ in found)]
            distinct = min(abs(frequency - other) for other in known) > resolution
            if rise < RULED_OUT and distinct:
                found.append((rise, frequency, alias))
    return sorted(found, key=lambda alias: alias[0])


def _shifted(model: Model, samples: Samples, axis: int, shift: float) -> Model:
    """The model with one frequency moved, and phases that keep its angles at the samples."""
    frequencies, phases = model.frequencies.clone(), model.phases.clone()
    frequencies[axis] += shift
    phases[:, axis] -= samples.per_recording(torch.exp(1j * shift * samples.times)).angle()
    return replace(model, frequencies=frequencies, phases=phases)


def _deviance(model: Model, samples: Samples) -> float:
    """−2 log likelihood, with each channel's noise at its maximum-likelihood value."""
    squares = (samples.weights * model.residuals(samples).square()).sum(0)
    counts = (samples.weights > 0).sum(0)
    return float((counts * (squares / counts + NOISE_FLOOR**2).log()).nansum())
