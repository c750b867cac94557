"""Cuts one long recording into training windows that suit its frequencies."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from ..constraints.orbits import fastest_rate
from ..geometry.torus import Torus

# The angle that the fastest motion covers in a solver step. Training absorbs the solver's error.
STEP_ANGLE = 0.35
# A window lasts one period of the slowest frequency, and at least this many median spacings.
MIN_SPACINGS = 2
# It is cut short at this many solver steps, and thinned to this many samples.
MAX_WINDOW_STEPS = 48
MAX_WINDOW_SAMPLES = 32
# Sparse rows need longer windows. Past this many steps, training would take many minutes.
MAX_SPARSE_STEPS = 400
MAX_WINDOWS = 20_000


@dataclass(frozen=True)
class Plan:
    """The solver's step and the windows' length, in the unit of the recording's times."""

    step: float
    length: float

    @classmethod
    def suited_to(cls, torus: Torus, times: Tensor) -> "Plan":
        gaps = times.diff()
        spacing = float(gaps[gaps > 0].median())
        step = STEP_ANGLE / fastest_rate(torus)
        # Evenly spaced samples then fall on solver steps, or the steps on samples.
        step = spacing / math.ceil(spacing / step) if step < spacing else step // spacing * spacing
        length = min(float(torus.periods.max()), MAX_WINDOW_STEPS * step)
        if MIN_SPACINGS * spacing > MAX_SPARSE_STEPS * step:
            raise ValueError(
                f"The rows are {spacing / step:,.0f} solver steps apart, and training takes at "
                f"most {MAX_SPARSE_STEPS // MIN_SPACINGS}. The frequencies above stand, but a "
                "neural ODE needs samples that are closer in time."
            )
        return cls(step, max(length, MIN_SPACINGS * spacing))

    def cut(self, times: Tensor, states: Tensor, weights: Tensor, unit: float) -> TensorDataset:
        """Windows from each complete state: times since it over `unit`, states and weights."""
        ends = torch.searchsorted(times, times + 1.001 * self.length)
        starts = torch.arange(len(times))
        starts = starts[~states.isnan().any(1) & (ends > starts + 1)]
        if not len(starts):
            raise ValueError("No row has a value in every state column. Choose fewer --columns.")
        starts = starts[:: 1 + len(starts) // MAX_WINDOWS, None]
        sizes = ends[starts] - starts
        stride = -(-sizes // MAX_WINDOW_SAMPLES)
        places = torch.arange(min(MAX_WINDOW_SAMPLES, int(sizes.max()))) * stride
        rows = starts + places * (places < sizes)
        present = (places < sizes)[..., None] & ~states[rows].isnan()
        parts = (
            (times[rows] - times[starts]) / unit,
            states[rows].nan_to_num(),
            weights[rows].where(present, 0),
        )
        return TensorDataset(*(part.float() for part in parts))
