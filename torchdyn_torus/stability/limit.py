"""Whether an invariant torus is the one that an orbit settles on.

Newton's method converges as readily to an unstable cycle within chaos, to a cycle that is run
through twice, or to one with a second angle that moves nothing.
"""

import math

import numpy as np
import torch

from ..geometry import spectral
from ..geometry.torus import Torus
from .collocation import Collocation
from .exponents import top_exponent
from .orbit import LONG_ORBIT, Orbit

# Modes under this share of the torus's spread may be what is left of a transient.
NEGLIGIBLE = 1e-3
# An orbit lies on a torus if about so many states, over at least so many turns, are all this near.
PROBES = 16
MIN_TURNS = 3
MAX_DISTANCE = 0.01
# Short of the tolerance, its residual must be this small. A very slow spiral's is not.
MAX_RESIDUAL = 1e-6
# An exponent counts as zero under this share of the rate at which the state turns.
NEUTRAL = 1e-3


def is_limit(grid: Collocation, orbit: Orbit, sign: int, tolerance: float) -> bool:
    """Whether the orbit lies on the torus, or the torus attracts with time running this way."""
    wavevectors, coefficients = spectral.series(grid.states, grid.dim, NEGLIGIBLE * grid.spread)
    if (np.gcd.reduce(wavevectors.numpy()) != 1).any():
        return False
    later = orbit.later_half
    turns = np.ptp(later.times) * grid.frequencies.abs().min() / math.tau
    long_enough = len(orbit) >= LONG_ORBIT and turns > MIN_TURNS
    # A short orbit may only be passing by, or be on a torus that is close to resonance.
    if long_enough and grid.residual <= max(tolerance, MAX_RESIDUAL):
        torus = Torus.from_series(grid.frequencies.abs(), wavevectors, coefficients @ grid.axes)
        probes = later.states[:: len(later) // PROBES]
        if torus.distance(torch.from_numpy(probes)).max() < MAX_DISTANCE:
            return True
    return top_exponent(grid, sign) < -(NEUTRAL + grid.residual) * grid.speed / grid.spread
