"""First guesses at a field's torus, from one state: a bounded integration, then `fit_torus`."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from scipy.integrate import LSODA
from scipy.interpolate import CubicSpline
from torch import Tensor

from ...errors import NoTorusError
from ...fields import Precise
from ..fitting.fit import fit_torus
from ..series import Torus

# Solver steps before the first guess, at some tens to a cycle. Each later guess doubles them.
FIRST_STEPS = 1500
ACCURACY = 1e-6
# The later half of the orbit is fitted, at up to this many times.
SAMPLES = 2500
# Noise added to it, as a share of its spread. It hides what is left of the transient, and keeps
# the fit from modes that Newton's method finds faster.
DITHER = 0.01
# A fit must forecast the orbit this well. A rougher one leads to the unstable cycles within chaos.
SETTLED = 0.15
# The orbit has come to rest, or escaped, when its size has changed by this factor.
EXTREME = 1e5


def guesses(field: Precise, state: Tensor, sign: int, rounds: int) -> Iterator[Torus | str]:
    """Tori from ever longer orbits, with time running this way, or the reasons for finding none."""

    def velocity(_: float, x: np.ndarray) -> np.ndarray:
        values = field(torch.tensor(x)[None])[0].numpy()
        if not np.isfinite(values).all():
            raise FloatingPointError
        return sign * values

    start = state.detach().cpu().double().numpy()
    scale = float(np.abs(start).max()) or 1.0
    solver = LSODA(velocity, 0, start, 1e300, rtol=ACCURACY, atol=ACCURACY * scale / 100)
    times, path = [0.0], [start]
    for number in range(rounds):
        while len(path) < FIRST_STEPS * 2**number:
            try:
                solver.step()
            except FloatingPointError:
                yield "the field returns NaN or infinity on the orbit"
                return
            if solver.status == "finished" or solver.t > EXTREME**3 * times[:10][-1] > 0:
                yield "the orbit comes to rest"
                return
            if solver.status == "failed" or not np.abs(solver.y).max() < EXTREME * max(scale, 1):
                yield "the orbit escapes to infinity"
                return
            if solver.t <= times[-1]:
                yield "the orbit blows up or meets a singularity"
                return
            times.append(solver.t)
            path.append(solver.y)
        states, half = np.stack(path), len(path) // 2
        if EXTREME * states[half:].std(0).max() < states.std(0).max():
            yield "the orbit comes to rest"
            return
        yield _fitted(np.array(times[half:]), states[half:], sign)


def _fitted(times: np.ndarray, states: np.ndarray, sign: int) -> Torus | str:
    even = np.linspace(times[0], times[-1], min(SAMPLES, len(times)))
    states = CubicSpline(times, states)(even)
    # A channel that has all but died out is noise too.
    spread = np.maximum(states.std(0), states.std(0).max() / 100)
    states += DITHER * spread * np.random.default_rng(0).standard_normal(states.shape)
    with suppress(NoTorusError):
        fit = fit_torus(sign * even, states)
        if fit.forecast_error < SETTLED and fit.torus.dim < fit.torus.state_size:
            return fit.torus
    return "the orbit settles on no cycle or torus. It may be chaotic, or still decaying"
