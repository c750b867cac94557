"""Finds the other frequencies that the sampling makes fit the data about as well."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .model import Model
from .refine import STEPS, LinearFit, refine
from .samples import NOISE_FLOOR, Samples
from .search import MAX_SAMPLES, Search

# An alias is ruled out when it is this much worse in χ²: a hundred times less likely.
RULED_OUT = 2 * math.log(100)
# Moves from an alias to a better one, at most.
MOVES = 8


def settled(search: Search, model: Model) -> tuple[LinearFit, Tensor, list[float]]:
    """The final fit at the best alias, the samples it rests on, and the aliases still possible."""
    fit, kept = search.finish(search.widened(model))
    # On a grid every frequency has exact aliases, and the lowest is taken.
    shifts = [echo for echo in search.band.echoes if echo < search.samples.nyquist]
    if search.frequencies is not None or not shifts:
        return fit, kept, []
    for _ in range(MOVES):
        rivals = _rivals(fit.model, search.samples[kept], shifts)
        if not rivals or rivals[0][0] > -RULED_OUT:
            break
        fit, kept = search.finish(rivals[0][2])
    return fit, kept, [frequency for _, frequency, _ in rivals]


def _rivals(
    model: Model, samples: Samples, shifts: list[float]
) -> list[tuple[float, float, Model]]:
    """The aliases that are not ruled out, best first: their rise in χ², frequency and model."""
    found: list[tuple[float, float, Model]] = []
    few, resolution = samples.thinned(MAX_SAMPLES), 1 / float(samples.times.abs().max())
    for axis in range(model.dim):
        for shift in (sign * shift for shift in shifts for sign in (-1, 1)):
            rival = _shifted(model, samples, axis, shift)
            # Most are ruled out by a part of the samples.
            for part in [few] if few is samples else [few, samples]:
                rival = refine(rival, part, fixed=False, steps=STEPS).model
                rise = _misfit(rival, part) - _misfit(model, part)
                if rise >= RULED_OUT:
                    break
            frequency = abs(float(rival.frequencies[axis]))
            known = [*model.frequencies.tolist(), *(other for _, other, _ in found)]
            distinct = min(abs(frequency - other) for other in known) > resolution
            if rise < RULED_OUT and distinct:
                found.append((rise, frequency, rival))
    return sorted(found, key=lambda rival: rival[0])


def _shifted(model: Model, samples: Samples, axis: int, shift: float) -> Model:
    """The model with one frequency moved, and phases that keep its angles at the samples."""
    frequencies, phases = model.frequencies.clone(), model.phases.clone()
    frequencies[axis] += shift
    phases[:, axis] -= samples.per_recording(torch.exp(1j * shift * samples.times)).angle()
    return replace(model, frequencies=frequencies, phases=phases)


def _misfit(model: Model, samples: Samples) -> float:
    """−2 log likelihood, with each channel's noise at its best."""
    squares = (samples.weights * model.residuals(samples).square()).sum(0)
    counts = (samples.weights > 0).sum(0)
    return float((counts * (squares / counts + NOISE_FLOOR**2).log()).nansum())
