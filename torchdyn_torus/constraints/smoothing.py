"""Takes the ripple out of a fitted cycle's slow stretches.

A relaxation cycle needs high modes for its jumps, and their noise lies evenly over the whole cycle.
Where the state creeps, that ripple is small in size but large in direction and speed, and no
smooth field can follow it.
"""

import torch

from ..geometry import fourier
from ..geometry.torus import Torus

# The result has up to this many times the highest mode, and is solved for on so many points each.
HEADROOM = 2
POINTS = 8
MAX_MODES = 256
# A cycle that would move by less than this share of its size is left as it is.
UNCHANGED = 1e-4


@torch.no_grad()
def smoothed(torus: Torus, blur: float) -> Torus:
    """The cycle L with the least ⟨‖L − K‖² + (b/v)⁶ ‖d³L/dt³‖²⟩, where v is the local speed.

    `blur` is b, as a share of the cycle's size. Tori of more angles are returned as they are.
    """
    highest = HEADROOM * torus.modes[0]
    if torus.dim > 1 or highest > MAX_MODES:
        return torus
    wavevectors, theta = fourier.box([highest]), fourier.grid([POINTS * highest])
    basis, states = fourier.basis(theta, wavevectors), torus(theta)
    jerks = torch.eye(basis.shape[1], dtype=torch.float64)
    for _ in range(3):
        jerks = fourier.derivative(jerks, wavevectors.double() @ torus.frequencies)
    # The speed is averaged over one ripple, which would otherwise hide in it.
    speeds = (torus.velocity(theta) / torus.unit).norm(dim=1)
    ripple = range(-HEADROOM * POINTS // 2, HEADROOM * POINTS // 2)
    speeds = torch.stack([speeds.roll(shift) for shift in ripple]).mean(0)
    penalty = (blur / speeds[:, None]) ** 3 * (basis @ jerks)
    rows, sides = torch.cat([basis, penalty]), torch.cat([states, 0 * states])
    coefficients = torch.linalg.lstsq(rows, sides).solution
    if ((basis @ coefficients - states) / torus.unit).abs().max() < UNCHANGED:
        return torus
    return Torus.from_series(torus.frequencies, wavevectors, coefficients)
