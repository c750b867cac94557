"""Finds the phases of recordings on a torus that is already known."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ..geometry import fourier
from ..geometry.torus import left_inverse
from .model import Model
from .samples import Samples

# Phases tried on each axis, by dimension.
GRID = {1: 256, 2: 32, 3: 14, 4: 8}
# Maximum number of a recording's samples that the grid search uses.
PROBES = 12
# Steps that refine the phases after the grid search, on all the samples.
GAUSS_NEWTON_STEPS = 5
# Cap on a probe's squared distance from the torus, in squared spreads: the probe may be an outlier.
DISTANCE_CAP = 1.0
# The ratio of a recording's mean square residual to the median recording's, above which its phases
# may be wrong.
MISPLACED_RATIO = 4.0


def locate(model: Model, samples: Samples) -> Model:
    """The model with the best phases for each recording that has samples here."""
    if not model.dim:
        return model
    present = samples.lengths > 0
    phases = model.phases.clone()
    phases[present] = _search(model, samples, present)
    for _ in range(GAUSS_NEWTON_STEPS):
        model = replace(model, phases=phases)
        residuals = model.residuals(samples)
        tangents = model.tangents(model.angles(samples))
        # Cauchy weights, so that a wild sample cannot drag its recording away.
        sizes = (residuals.square() * samples.weights / model.noise**2).mean(1, keepdim=True)
        weights = samples.weights / model.noise**2 / (1 + sizes / (9 * sizes.median() + 9))
        weighted = (tangents * weights[..., None]).mT
        curvature = samples.per_recording(weighted @ tangents)
        step = left_inverse(curvature) @ samples.per_recording(weighted @ residuals[..., None])
        phases = phases + step[..., 0].clamp(-0.5, 0.5)
    return replace(model, phases=phases)


def relocate(model: Model, samples: Samples, fitted: Samples) -> Model:
    """Search anew for the phases of recordings that fit badly, or were not among those fitted."""
    squares = fitted.per_recording(model.residuals(fitted).square().sum(1)) / fitted.lengths
    misplaced = ~(squares <= MISPLACED_RATIO * squares.nanmedian())
    suspects = samples[misplaced[samples.recording_index]]
    if not len(suspects):
        return model
    moved = locate(model, suspects)
    before, after = (
        suspects.per_recording(option.residuals(suspects).norm(dim=1)) for option in (model, moved)
    )
    return replace(model, phases=moved.phases.where((after < before)[:, None], model.phases))


def _search(model: Model, samples: Samples, present: Tensor) -> Tensor:
    """The best phases on a grid, where moving along a recording is a shift of the grid."""
    size = GRID[model.dim]
    nodes = fourier.grid([size] * model.dim)
    table = model.at(nodes).float()
    # Moving along axis a by s takes node i to node shifted[a][s, i].
    places = (nodes * (size / math.tau)).round().long()
    strides = size ** torch.arange(model.dim - 1, -1, -1)
    shifted = (places.T[:, None] + torch.arange(size)[:, None]) % size * strides[:, None, None]

    lengths = samples.lengths[present, None]
    probes = min(PROBES, int(lengths.max()))
    picks = lengths.cumsum(0) - lengths + (2 * torch.arange(probes) + 1) * lengths // (2 * probes)
    best = []
    for rows in picks.split(max(1, 2**21 // (probes * len(nodes)))):
        values = samples.values[rows].float()
        seen = (samples.weights[rows] > 0).expand_as(values).float()
        distances = (seen * values**2).sum(-1, keepdim=True) - 2 * (seen * values) @ table.T
        distances = (distances + seen @ table.square().T) / seen.sum(-1, keepdim=True)
        if probes > 1:
            shifts = samples.times[rows, None] * model.frequencies * (size / math.tau)
            moves = zip(shifted, (shifts.round().long() % size).unbind(-1), strict=True)
            visited = sum(embedding(shift, along) for along, shift in moves)
            distances = distances.gather(-1, torch.as_tensor(visited)).clamp(max=DISTANCE_CAP)
        best.append(distances.sum(1).argmin(1))
    # A lone probe was looked up where it is, not at the middle of its recording.
    lead = samples.times[picks] * model.frequencies if probes == 1 else 0
    return nodes[torch.cat(best)] - lead
