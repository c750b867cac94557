"""`Projection`: what a projection or a refinement reached."""

import math
from dataclasses import dataclass

from ..fields import Stepping


@dataclass(frozen=True)
class Projection:
    """What was done to a field, and what it reached. Distances are in units of the spread.

    Attributes:
        failure: Why the field keeps its trained weights, or None if it has new ones.
        residual_before: For a projection, the field's distance from its target in the tube, over
            the typical speed. For a refinement, the error of its forecasts over half a cycle.
        residual: The same afterwards. After a failure, the figures are those of the attempt.
        frequency_drift: The largest relative error of the field's frequencies, measured on orbits.
        distance: How far from the torus those orbits settle.
        imposed_rate: The rate of attraction that was asked for. It is no measurement of the
            system: data on a torus says nothing of how fast, or whether, the torus attracts. It
            is None for a refinement, and where transients gave a `measured_rate`.
        measured_rate: The slowest rate at which recorded transients decay, or None.
        stepping: The solver's steps that all this is of, or None for the exact flow.
        steps: The number of Gauss–Newton steps, or of cheaper ones that take as long.
        reached_rate: The rate at which the projected field's own slowest direction attracts.
        weakness: What to do if that is under a third of what was asked, and otherwise None.
        method: "projection" onto a torus, "refinement" on the data, or None if neither was tried.
            A refinement leaves the drift, the distance and the reached rate NaN.
        loss_before, loss: The guard's objective for the trained weights and for the new ones. They
            are NaN where no guard ran, as in `project`.
    """

    failure: str | None = None
    residual_before: float = math.nan
    residual: float = math.nan
    frequency_drift: float = math.nan
    distance: float = math.nan
    imposed_rate: float | None = None
    measured_rate: float | None = None
    stepping: Stepping | None = None
    steps: int = 0
    reached_rate: float = math.nan
    weakness: str | None = None
    method: str | None = None
    loss_before: float = math.nan
    loss: float = math.nan

    @property
    def succeeded(self) -> bool:
        return self.failure is None

    @property
    def complaint(self) -> str | None:
        """The warning for an attempt that failed or fell short, if it did."""
        if self.failure:
            return f"The field keeps its trained weights, since {self.failure}."
        return self.weakness and f"The field holds the torus, but {self.weakness}."

    def __repr__(self) -> str:
        if self.method is None:
            return f"Projection: none. {self.failure}"
        projected = self.method == "projection"
        success = "the field holds the torus" if projected else "the field is refined on the data"
        lines = [
            f"Projection: {f'failed, since {self.failure}' if self.failure else success}",
            f"under {self.stepping or 'the exact flow'}",
            f"residual {self.residual_before:.2g} → {self.residual:.2g} in {self.steps} steps",
        ]
        if projected:
            source = "imposed" if self.measured_rate is None else "measured"
            lines += [
                f"frequency drift {self.frequency_drift:.1g}, distance {self.distance:.1g}, "
                f"attraction {source} at a rate of {self.measured_rate or self.imposed_rate:.3g}",
                f"the field's slowest direction attracts at {self.reached_rate:.2g}",
            ]
        if not math.isnan(self.loss):
            lines.append(f"loss on the training data {self.loss_before:.3g} → {self.loss:.3g}")
        return "\n  ".join(lines)
