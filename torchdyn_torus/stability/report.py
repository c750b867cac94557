"""One look at a field's stability, where finding no torus is an answer and not an error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ..fields import Field, precise
from ..fields.stepping import Stepping
from ..geometry.torus import Torus
from .newton import Effort, example_of, search
from .normal import NormalFrame, measure

# Enough for exponents to about 1e-3, at a small part of the cost of `find_torus`'s defaults.
QUICK = Effort(tolerance=1e-4, points=10_000, rounds=2, directions=(1,))


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """What the monitor saw at one step.

    Attributes:
        step: The Trainer's global step.
        status: "attracting", "repelling", "neutral" or "not_found".
        reason: Why no torus was found, or None.
        torus: The field's own torus, or None.
        exponents: Its transverse exponents, descending, or None.
        error: An estimate of their error.
        residual: The size of f(K) − DK ω on that torus, as a share of the speed.
        frequency_drift: The largest relative difference of its frequencies from the data's. It is
            NaN without a torus of the data that has as many.
        stepping: The solver's steps that all this is of, or None for the exact flow.
    """

    step: int
    status: str
    reason: str | None = None
    torus: Torus | None = None
    exponents: Tensor | None = None
    error: float = math.nan
    residual: float = math.nan
    frequency_drift: float = math.nan
    stepping: Stepping | None = None

    @property
    def frequencies(self) -> Tensor | None:
        """The field's own frequencies, or None."""
        return None if self.torus is None else self.torus.frequencies

    def __repr__(self) -> str:
        if self.torus is None or self.exponents is None:
            return f"step {self.step}: not_found. {self.reason}"
        frequencies = ", ".join(f"{value:.6g}" for value in self.torus.frequencies.tolist())
        return (
            f"step {self.step}: {self.status}, top exponent {self.exponents[0]:.4g} ± "
            f"{self.error:.1g}, frequencies [{frequencies}]"
        )


def survey(
    field: Field,
    stepping: Stepping | None,
    starts: Sequence[Torus | Tensor],
    data: Torus | None,
    step: int,
) -> Report:
    """The report from the first start that leads to a torus."""
    reason = "The field has not been called yet, so there is no state to search from."
    for start in starts:
        try:
            with precise(field, example_of(start), stepping) as copy:
                torus = search(copy, start, QUICK)
                frame = measure(copy, torus, QUICK)
        except ValueError as error:  # No torus, or a field that cannot have one.
            reason = str(error)
            continue
        drift = math.nan
        if data is not None and data.dim == torus.dim:
            ratios = torus.frequencies.sort().values / data.frequencies.cpu().sort().values
            drift = float((ratios - 1).abs().max())
        if field.forcing is not None:
            frame = _without_clock(frame, field.forcing)
        facts = (frame.exponents, frame.error, frame.residual, drift, stepping)
        return Report(step, frame.status, None, torus, *facts)
    return Report(step, "not_found", reason, stepping=stepping)


def _without_clock(frame: NormalFrame, forcing: float) -> NormalFrame:
    """The frame without the exponent −w, which belongs to the clock's own circle."""
    values = frame.exponents
    others = values[(values + forcing).abs().argsort()[1:]]
    return replace(frame, exponents=others.sort(descending=True).values)
