"""Proposes angles from the geometry of the states. This suits recordings shorter than a cycle.

On a torus each e^{ik·θ} is a function of the state that the flow only turns: an eigenfunction of
the Koopman operator. Extended dynamic mode decomposition finds them from pairs of states.
"""

import torch
from torch import Tensor

from . import features
from .samples import Samples

# The width of the Gaussian features, in units of the states' spread.
WIDTH = 0.7
# The distance between the states of a pair that the lag aims for, as a share of their spread: well
# clear of the noise, and well short of half a turn.
DISPLACEMENT = 0.6
# Minimum modulus of an eigenvalue: the share of its size that an eigenfunction keeps over the lag.
MIN_MODULUS = 0.6
# Minimum phase coherence of an eigenfunction, which is 1 if it turns perfectly evenly.
MIN_COHERENCE = 0.7
# Limits on the number of pairs of states that the operator is estimated from.
MAX_PAIRS = 6000
MIN_PAIRS = 32


def angles(whole: Samples) -> list[tuple[float, Tensor]]:
    """Frequencies with each recording's phase, for the eigenfunctions that turn evenly.

    The samples must be complete.
    """
    if not len(whole.gaps):
        return []
    lag = _lag(whole)
    starts, later = features.lagged(whole, lag)
    if len(starts) < MIN_PAIRS:
        return []
    stride = -(-len(starts) // MAX_PAIRS)
    earlier, later = starts.values[::stride], later[::stride]
    lift = features.GaussianFeatures.over(earlier, WIDTH)
    values, vectors = torch.linalg.eig(lift(earlier).T @ lift(later) / len(later))
    rotating = (values.imag > 0) & (values.abs() > MIN_MODULUS)
    frequencies = values[rotating].angle() / lag

    # An eigenvalue is too rough to carry a phase through many cycles, so the turn is measured
    # near the middle of each recording only.
    whole = whole.thinned(4 * MAX_PAIRS)
    functions = torch.sgn(lift(whole.values).to(vectors.dtype) @ vectors[:, rotating])
    demodulated = functions * torch.exp(-1j * whole.times[:, None] * frequencies)
    weights = torch.exp(-(whole.times / (8 * lag)).square() / 2)[:, None]
    sums = whole.per_recording(demodulated * weights)
    coherent = sums.abs().sum(0) > MIN_COHERENCE * weights.sum()
    return list(zip(frequencies[coherent].tolist(), sums.angle().T[coherent], strict=True))


def _lag(whole: Samples) -> float:
    spacing = float(whole.gaps.median())
    variance = float(whole.values.var(0).sum())
    steps, noise_bound = 1, None
    while 2 * steps * spacing <= whole.span / 3:
        starts, later = features.lagged(whole, steps * spacing)
        displacement = float((later - starts.values).square().sum(1).mean()) / variance
        noise_bound = displacement if noise_bound is None else noise_bound
        # Doubling the lag doubles the motion, but not the noise, which the first lag bounds.
        if not displacement - noise_bound / 2 < DISPLACEMENT**2 / 2:
            break
        steps *= 2
    return steps * spacing
