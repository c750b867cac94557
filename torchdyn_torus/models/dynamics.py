"""`Dynamics`: the data, and what it was found to be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..constraints.orbits import exact_stepping
from ..data import overlaps
from ..data.recordings import Recording, read
from ..errors import NoTorusError
from ..fields.forcing import split_clock, with_clock
from ..fitting.fit import TorusFit
from ..geometry import fourier
from ..geometry.torus import Torus
from ..numerics import full_precision
from .attractor import Attractor

# The states that a field is tried on.
EXAMPLES = 16
# The orbits that stand in for the data of a given torus, and the samples of each.
ORBITS = 8
SAMPLES = 256


@dataclass(frozen=True)
class Dynamics:
    """What a field can be given. `Dynamics()` says that there is no data yet.

    Attributes:
        attractors: The steady tori, the main one first.
        fit: The main one's fit, unless it was given or comes from a kernel field.
        keep: States at which a field should stay as it is, unless they are near an attractor.
        reason: Why the data shows no attractor, or None.
        recordings: The data, without any forcing's clock.
        state_shape: The shape of one state in the data as it was passed.
    """

    attractors: Sequence[Attractor] = ()
    fit: TorusFit | None = None
    keep: Tensor | None = None
    reason: str | None = None
    recordings: Sequence[Recording] = ()
    state_shape: tuple[int, ...] = ()

    @classmethod
    @full_precision()
    def of_recordings(cls, t: Any, x: Any, sigma: Any) -> "Dynamics":
        """The data alone, with nothing found in it yet."""
        recordings, layout = read(t, x, sigma)
        return cls(recordings=recordings, state_shape=layout.state_shape)

    @classmethod
    @full_precision()
    def of_torus(cls, torus: Torus, forcing: float | None) -> "Dynamics":
        try:
            return cls([Attractor.of(torus, forcing)])
        except NoTorusError as error:
            return cls(reason=str(error))

    @property
    def tori(self) -> list[Torus]:
        return [attractor.torus for attractor in self.attractors]

    def examples(self, forcing: float | None) -> Tensor:
        """A few states from all over the main torus, or else the data."""
        if self.attractors:
            return self.tori[0](fourier.scatter(EXAMPLES, self.tori[0].dim))
        times = torch.cat([recording.times for recording in self.recordings])
        states = torch.cat([recording.states for recording in self.recordings])
        picks = torch.linspace(0, len(times) - 1, EXAMPLES).long()
        x = states[picks].where(~states[picks].isnan(), states.nanmean(0))
        return x if forcing is None else with_clock(x, times[picks].nan_to_num(), forcing)

    def series(
        self, forcing: float | None, shared_clock: bool, step: float | None
    ) -> list[Recording]:
        """The distinct series of the data, or else orbits on the tori at multiples of this step."""
        if self.recordings:
            return overlaps.join(list(self.recordings), shared_clock)[0]
        return [orbit for torus in self.tori for orbit in _orbits(torus, forcing, step)]


def _orbits(torus: Torus, forcing: float | None, step: float | None) -> list[Recording]:
    gap = exact_stepping(torus).size
    t = (step * math.ceil(gap / step) if step else gap) * torch.arange(SAMPLES).double()
    x = torus(fourier.scatter(ORBITS, torus.dim)[:, None] + t[:, None] * torus.frequencies)
    x, clock = (x, torch.zeros(ORBITS, 1)) if forcing is None else split_clock(x, forcing)
    pairs = zip(clock[:, 0], x, strict=True)
    return [Recording(start + t, states, torch.ones_like(states)) for start, states in pairs]
