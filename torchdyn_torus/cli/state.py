"""The network's state: the table's columns, and hidden coordinates where those are too few."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

from ..fitting.result import TorusFit
from ..geometry import fourier
from ..geometry.embedding import obstruction
from ..geometry.torus import Torus

# Rows that the phases at the end of the table are fitted to, at most.
MAX_ROWS = 20_000
# A value counts less in that fit once it is this many standard deviations out.
ROBUST = 3.0


@dataclass(frozen=True)
class State:
    """A fit to one recording, with a torus that a vector field can hold.

    Attributes:
        torus: The fitted torus, followed by the hidden channels.
        hidden: Their names.
    """

    fit: TorusFit
    torus: Torus
    hidden: list[str]

    @classmethod
    def of(cls, fit: TorusFit) -> "State":
        """The cosine and sine of each angle are added, unless the columns embed the torus."""
        seen = fit.torus
        if obstruction(seen) is None:
            return cls(fit, seen, [])
        # Fewer might embed it too, but only these keep all its parts well apart.
        units = torch.eye(seen.dim, dtype=torch.long)
        modes = (seen.wavevectors[:, None] == units).all(-1).int().argmax(0)
        added = seen.coefficients.new_zeros(len(seen.coefficients), 2 * seen.dim)
        added[fourier.columns(modes)[1:], torch.arange(2 * seen.dim)] = 1
        coefficients = torch.cat([seen.coefficients, added], 1)
        torus = Torus.from_series(seen.frequencies, seen.wavevectors, coefficients)
        names = [f"{wave} θ{axis + 1}" for axis in range(seen.dim) for wave in ("cos", "sin")]
        return cls(fit, torus, names)

    def at(self, t: Tensor) -> Tensor:
        """The fit's estimate of the state at these times, (time, state)."""
        return self.torus(self._phases(t))

    def last(self, t: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        """The state (1, state) at the last of these rows, with the phases refitted to them all.

        Carried over from the training rows, the phases would ignore all that came later.
        """
        rows = torch.randperm(len(t), generator=torch.Generator().manual_seed(0))[:MAX_ROWS]
        theta, lags = self._phases(t[rows]), ((t[rows] - t[-1]) / (t[-1] - t[0]))[:, None]
        precision = (weights[rows].sqrt() / self.fit.noise).nan_to_num(0, 0)

        def misses(change: np.ndarray) -> np.ndarray:
            lead, drift = torch.tensor(change).chunk(2)
            guess = self.fit.torus(theta + lead + lags * drift)
            return ((guess - x[rows]) * precision).nan_to_num().flatten().numpy()

        start = np.zeros(2 * self.torus.dim)
        change = least_squares(misses, start, loss="cauchy", f_scale=ROBUST).x
        return self.torus(self._phases(t[-1:]) + torch.tensor(change[: self.torus.dim]))

    def _phases(self, t: Tensor) -> Tensor:
        return self.fit.phases + (t - self.fit.start_times)[:, None] * self.torus.frequencies
