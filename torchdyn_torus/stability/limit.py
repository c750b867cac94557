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

# The share of the torus's spread under which a mode may be what is left of a transient.
NEGLIGIBLE = 1e-3
# An orbit lies on a torus if about PROBES of its states, over more than MIN_TURNS turns, are all
# within MAX_DISTANCE of it.
PROBES = 16
MIN_TURNS = 3
MAX_DISTANCE = 0.01
# Maximum residual of a torus that an orbit lies on, unless the tolerance is looser. A very slow
# spiral's is larger.
MAX_RESIDUAL = 1e-6
# The size under which an exponent counts as zero, as a share of the rate at which the state turns.
NEUTRAL = 1e-3


def is_limit(grid: Collocation, orbit: Orbit, sign: int, tolerance: float) -> bool:
    """Whether the orbit lies on the torus, or the torus attracts in the time direction `sign`."""
    wavevectors, coefficients = spectral.series(grid.states, grid.dim, NEGLIGIBLE * grid.spread)
    if (np.gcd.reduce(wavevectors.numpy()) != 1).any():
        return False
    later = orbit.later_half
    turns = np.ptp(later.times) * grid.frequencies.abs().min() / math.tau
    # A short orbit may only be passing by, or be on a torus that is close to resonance.
    long_enough = len(orbit) >= LONG_ORBIT and turns > MIN_TURNS
    if long_enough and grid.residual <= max(tolerance, MAX_RESIDUAL):
        torus = Torus.from_series(grid.frequencies.abs(), wavevectors, coefficients @ grid.axes)
        probes = later.states[:: len(later) // PROBES]
        if torus.distance(torch.from_numpy(probes)).max() < MAX_DISTANCE:
            return True
    return top_exponent(grid, sign) < -(NEUTRAL + grid.residual) * grid.speed / grid.spread
