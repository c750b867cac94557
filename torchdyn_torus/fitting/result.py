"""What `fit_torus` returns."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from ..data.recordings import Layout
from ..geometry.torus import Torus
from ..numerics import on_the_cpu
from .samples import Units
from .uncertainty import Uncertainty

States = Tensor | list[Tensor]


class Band(NamedTuple):
    """A prediction and the limits of its uncertainty, each laid out like `x`."""

    mean: States
    lower: States
    upper: States


@dataclass(frozen=True)
class Errors:
    """A fit's uncertainty, for the user's recordings and in their units.

    Attributes:
        series_index: The series that each recording is part of, or −1 if it is empty.
        shifts: What is added to each recording's times to give those of its series.
    """

    uncertainty: Uncertainty
    units: Units
    series_index: Tensor
    shifts: Tensor

    def at(self, times: list[Tensor]) -> Tensor:
        """Standard errors at each recording's times, one after another: (samples, state)."""
        lengths = torch.tensor([len(row) for row in times])
        series_index = self.series_index.repeat_interleave(lengths)
        shifts = self.shifts.repeat_interleave(lengths)
        elapsed = (torch.cat(times) + shifts - self.units.origins[series_index]) / self.units.time
        return self.uncertainty.variances(series_index, elapsed).sqrt() * self.units.scale


@dataclass(frozen=True, repr=False, eq=False)
class TorusFit:
    """A torus fitted to recordings. Sizes are root mean squares, in units of the data's spread.

    Attributes:
        torus: The torus, in the data's own units.
        frequency_errors: One standard error of each frequency. Zero where they were given.
        aliases: Other frequencies that the sampling makes fit about as well. Usually none.
        nyquist: Where the times lie on a grid, any motion faster than this would show as a slower
            one. Otherwise infinity.
        phases: Each recording's phases at its first time, (recordings, dim).
        start_times: Those first times, (recordings,). Dates are in days since `time_origin`.
        kind: "short" if whole recordings were held out and forecast from single states (or from
            their halves, if the channels show only part of the state), and "long" if their ends
            were held out.
        noise: Each channel's standard deviation about the fit, in its own units, (state,). With
            `sigma`, it is that of a value whose error is the median.
        residual: The distance of the samples from their fit.
        forecast_error: The error on data that was held out while the torus was chosen.
        departure: Motion off the torus that a model of the state can predict. 0 if none shows.
        transient: How much further off the recordings start than they end. 0 if none shows.
        outlying_share: The share of the samples that was set aside.
        outlying_recordings: The numbers of the recordings that were set aside.
        states: The distinct samples, (samples, state).
        layout: How `x` was laid out.
        errors: What `predict` draws its band from.
    """

    torus: Torus
    frequency_errors: Tensor
    aliases: tuple[float, ...]
    nyquist: float
    phases: Tensor
    start_times: Tensor
    kind: str
    noise: Tensor
    residual: float
    forecast_error: float
    departure: float
    transient: float
    outlying_share: float
    outlying_recordings: tuple[int, ...]
    states: Tensor
    layout: Layout
    errors: Errors

    @property
    def period_errors(self) -> Tensor:
        """One standard error of each period."""
        return self.torus.periods * self.frequency_errors / self.torus.frequencies

    @property
    def time_unit(self) -> str | None:
        """ "day" if the times were dates or durations, and None if they were numbers."""
        return self.layout.dates.unit

    @property
    def time_origin(self) -> Any:
        """The `pandas.Timestamp` that days are counted from, if the times were dates."""
        return self.layout.dates.origin

    @overload
    def predict(self, t: Any) -> States: ...
    @overload
    def predict(self, t: Any, *, band: float, noise: bool = False) -> Band: ...

    @on_the_cpu()
    def predict(self, t: Any, *, band: float | None = None, noise: bool = False) -> States | Band:
        """The recordings at the times `t`, on their own clocks, in float64 and laid out like `x`.

        Args:
            t: (time,) for all recordings, (batch, time), or a list with times for each. They
                are of the kind that was fitted, or numbers in its unit.
            band: A probability such as 0.95. The result is then `(mean, lower, upper)`, with
                limits that hold the noiseless signal that often. They come from the errors of
                the frequencies, the phases and the modes.
            noise: Whether the band is to hold new measurements, noise and all.
        """
        if band is not None and not 0 < band < 1:
            raise ValueError(f"band is {band}. Pass a probability, such as band=0.95.")
        times = self.layout.split_times(t)
        rows = zip(times, self.start_times, self.phases, strict=True)
        omega = self.torus.frequencies
        theta = [phases + (row - start)[:, None] * omega for row, start, phases in rows]
        mean, lengths = self.torus(torch.cat(theta)), [len(row) for row in times]
        if band is None:
            return self.layout.join(mean, lengths)
        errors = self.errors.at(times).hypot(self.noise * noise)
        half_width = NormalDist().inv_cdf((1 + band) / 2) * errors
        return Band(*(self.layout.join(mean + side * half_width, lengths) for side in (0, -1, 1)))

    def __repr__(self) -> str:
        torus = self.torus
        lines = [
            f"TorusFit: {'a cycle' if torus.dim == 1 else f'a {torus.dim}-torus'} in "
            f"{torus.state_size} channel{'s' * (torus.state_size > 1)}, "
            f"{len(torus.wavevectors)} modes up to {torus.modes}"
        ]
        rows = (torus.frequencies, self.frequency_errors, torus.periods, self.period_errors)
        unit = self.time_unit
        per, units = (f" radians per {unit}", f" {unit}s") if unit else ("", "")
        for frequency, error, period, period_error in torch.stack(rows, 1).tolist():
            lines.append(
                f"  frequency {with_error(frequency, error)}{per}, "
                f"period {with_error(period, period_error)}{units}"
            )
        if self.aliases:
            others = ", ".join(f"{alias:.7g}" for alias in self.aliases)
            lines.append(f"  ambiguous: aliases at {others} fit about as well")
        if self.nyquist < math.inf:
            lines.append(
                f"  evenly spaced times: frequencies are taken to be under {self.nyquist:.4g}"
            )
        lines.append(
            f"  residual {self.residual:.2g} and held-out forecast error "
            f"{self.forecast_error:.2g} of the spread"
        )
        if self.outlying_share:
            count = len(self.outlying_recordings)
            whole = f", including {count} whole recording{'s' * (count > 1)}" if count else ""
            lines.append(f"  set aside: {self.outlying_share:.2%} of the samples{whole}")
        return "\n".join(lines)


def with_error(value: float, error: float) -> str:
    """A value to the second digit of its error, such as 1.41421 ± 0.00035."""
    if not 0 < error < math.inf:
        return f"{value:.7g}"
    decimals = max(0, 1 - math.floor(math.log10(error)))
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"
