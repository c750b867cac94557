"""One orbit of a field, followed for a bounded number of solver steps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.integrate import LSODA
from scipy.interpolate import CubicSpline
from torch import Tensor

from ..errors import NoTorusError
from ..fields import Precise

# The solver's relative tolerance.
TOLERANCE = 1e-6
# Solver steps before the first look at the orbit. A cycle takes up to a hundred.
FIRST_STEPS = 188
# Solver steps in the first round. Each further round doubles them.
LONG_ORBIT = 1500
# The factor of change in an orbit's size at which it has come to rest, or escaped.
EXTREME = 1e5
# The share of the largest channel's motion under which a channel has all but died out.
FAINT = 0.01


@dataclass(frozen=True)
class Orbit:
    """States (steps, state) at the solver's own times, which ascend whichever way time runs."""

    times: np.ndarray
    states: np.ndarray

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, steps: slice) -> "Orbit":
        return Orbit(self.times[steps], self.states[steps])

    @property
    def later_half(self) -> "Orbit":
        return self[len(self) // 2 :]

    @property
    def unit(self) -> np.ndarray:
        """Each channel's spread, but no less than `FAINT` times the largest."""
        spread = self.states.std(0)
        return np.maximum(spread, FAINT * spread.max())

    def at(self, times: np.ndarray) -> np.ndarray:
        return CubicSpline(self.times, self.states)(times)


def orbits(field: Precise, state: Tensor, sign: int, rounds: int) -> Iterator[Orbit]:
    """The orbit in the time direction `sign`, at each doubling of its length.

    Raises:
        NoTorusError: If it comes to rest or cannot be followed.
    """

    def velocity(_: float, x: np.ndarray) -> np.ndarray:
        values = field(torch.from_numpy(x[None].copy())).numpy()[0]
        if not np.isfinite(values).all():
            raise dead_end("the field returns NaN or infinity on the orbit")
        return sign * values

    start = state.detach().cpu().double().numpy()
    scale = float(np.abs(start).max()) or 1.0
    times, path = [0.0], [start]
    while len(path) < LONG_ORBIT * 2 ** (rounds - 1):
        # An error counts against its channel's size so far, lest each zero crossing slow the steps.
        sizes = np.abs(path[len(path) // 2 :]).max(0).clip(min=FAINT * scale)
        began = times[-1]
        # At rest the solver's steps grow without bound.
        horizon = EXTREME * began or 1e300
        solver = LSODA(velocity, 0, path[-1], horizon, rtol=TOLERANCE, atol=TOLERANCE * sizes)
        for _ in range(max(FIRST_STEPS - 1, len(path))):
            solver.step()
            now = began + solver.t
            if solver.status == "finished" or now > EXTREME**3 * times[:10][-1] > 0:
                raise dead_end("the orbit comes to rest")
            if solver.status == "failed" or not np.abs(solver.y).max() < EXTREME * max(scale, 1):
                raise dead_end("the orbit escapes to infinity")
            if now <= times[-1]:
                raise dead_end("the orbit blows up or meets a singularity")
            times.append(now)
            path.append(solver.y)
        orbit = Orbit(np.array(times), np.stack(path))
        if EXTREME * orbit.later_half.unit.max() <= orbit.unit.max():
            raise dead_end("the orbit comes to rest")
        yield orbit


def dead_end(reason: str) -> NoTorusError:
    return NoTorusError(f"No invariant torus was found from this state: {reason}.")
