"""`fit_torus` and its result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import NoTorusError
from ..series import MAX_DIM, Torus, as_frequencies
from . import channels, modes, overlaps, verdict
from .finding import find
from .recordings import Layout, Recording, read
from .refine import frequency_errors
from .samples import Model, Samples, Units, standardise

# With fewer samples the held-out quarter cannot tell an oscillation from chance.
MIN_SAMPLES = 24


@dataclass(frozen=True, repr=False, eq=False)
class TorusFit:
    """A torus fitted to recordings. Sizes are root mean squares, in units of the data's spread.

    Attributes:
        torus: The torus, in the data's own units.
        frequency_errors: One standard error of each frequency. Zero where they were given.
        phases: Each recording's phases at its first time, (recordings, dim).
        start_times: Those first times, (recordings,).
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
    """

    torus: Torus
    frequency_errors: Tensor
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

    @property
    def period_errors(self) -> Tensor:
        """One standard error of each period."""
        return self.torus.periods * self.frequency_errors / self.torus.frequencies

    def predict(self, t: Any) -> Tensor | list[Tensor]:
        """The recordings at the times `t`, on their own clocks, in float64 and laid out like `x`.

        `t` is (time,) for all recordings, (batch, time), or a list with times for each.
        """
        rows = zip(self.layout.split_times(t), self.start_times, self.phases, strict=True)
        omega = self.torus.frequencies
        theta = [phases + (times - start)[:, None] * omega for times, start, phases in rows]
        states = self.torus(torch.cat(theta)).split([len(part) for part in theta])
        return self.layout.join(list(states))

    def __repr__(self) -> str:
        torus = self.torus
        lines = [
            f"TorusFit: {'a cycle' if torus.dim == 1 else f'a {torus.dim}-torus'} in "
            f"{torus.state_size} channel{'s' * (torus.state_size > 1)}, "
            f"{len(torus.wavevectors)} modes up to {torus.modes}"
        ]
        rows = (torus.frequencies, self.frequency_errors, torus.periods, self.period_errors)
        for frequency, error, period, period_error in torch.stack(rows, 1).tolist():
            lines.append(
                f"  frequency {with_error(frequency, error)}, "
                f"period {with_error(period, period_error)}"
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


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def fit_torus(
    t: Any,
    x: Any,
    *,
    dim: int | None = None,
    frequencies: Sequence[float] | Tensor | None = None,
    sigma: Any = None,
    shared_clock: bool = False,
) -> TorusFit:
    """Fit x(t) = K(θ + ωt) to recordings, each with its own phases θ.

    The dimension, the frequencies and the modes are found from the data and judged on held-out
    forecasts. Outlying samples and recordings are set aside. Tensors, arrays and pandas objects
    are all taken.

    Args:
        t: Times, in any unit: (time,), (batch, time), or a list that matches `x`.
        x: States: (time,), (time, state), (batch, time, state), or a list of recordings of
            different lengths. NaN means missing.
        dim: The number of frequencies, 1 to 3, if it is known.
        frequencies: Frequencies to hold fixed, in radians per unit of `t`.
        sigma: The error of each value, broadcast to `x`. Only ratios within a channel matter,
            since each channel's level is measured from its residuals.
        shared_clock: Whether the recordings are windows of one series, with absolute times.
            That pins the frequencies far better. Windows that overlap are joined in any case.

    Raises:
        NoTorusError: Where no torus forecasts the data. The message gives the reason.
    """
    given = None if frequencies is None else as_frequencies(frequencies).sort().values
    if dim is not None and dim not in range(1, MAX_DIM + 1):
        raise ValueError(f"dim is {dim}. Pass 1 to {MAX_DIM}, or None to find it from the data.")
    if given is not None and dim not in (None, len(given)):
        raise ValueError(f"dim is {dim} but {len(given)} frequencies are given. Leave dim out.")
    recordings, layout = read(t, x, sigma)
    series, owners, shifts = overlaps.join(recordings, shared_clock)
    samples, units = standardise(series)
    _check_enough(samples)

    components, lost = channels.compress(samples)
    dim = dim if given is None else len(given)
    search, model, evidence = find(components, None if given is None else given * units.time, dim)

    fit, kept = search.finish(model)
    errors = frequency_errors(fit, components[kept]) if given is None else torch.zeros_like(given)
    transient = verdict.transient(fit.model, components)
    fit, kept = channels.expand(fit, kept, samples)
    model = modes.shrunk(fit)
    torus = _in_units(model, units, given)
    start_times = torch.stack([_first_time(recording) for recording in recordings])
    elapsed = start_times + shifts - units.origins[owners]
    phases = (model.phases[owners] + elapsed[:, None] * torus.frequencies) % math.tau
    outlying = (samples[kept].lengths < samples.lengths / 2)[owners] & (owners >= 0)
    return TorusFit(
        torus=torus,
        frequency_errors=errors / units.time,
        phases=phases.where(owners[:, None] >= 0, math.nan),
        start_times=start_times,
        kind=search.holdout.kind,
        noise=model.noise * units.scale,
        residual=model.size(model.residuals(samples[kept]).square().mean(0)),
        forecast_error=math.sqrt((1 - lost) * evidence.error**2 + lost),
        departure=evidence.departure,
        transient=transient,
        outlying_share=1 - float(kept.double().mean()),
        outlying_recordings=tuple(outlying.nonzero().flatten().tolist()),
        states=torch.cat([recording.states for recording in series]),
        layout=layout,
    )


def _check_enough(samples: Samples) -> None:
    if len(samples) < MIN_SAMPLES or len(samples.gaps) < MIN_SAMPLES // 2:
        raise NoTorusError(
            f"There are {len(samples)} distinct samples, with {len(samples.gaps)} intervals "
            f"between those of one recording. A fit needs at least {MIN_SAMPLES} samples, at "
            "different times."
        )
    if not samples.values.any():
        raise NoTorusError("Every channel of x is constant, so there is no oscillation to fit.")


def _in_units(model: Model, units: Units, given: Tensor | None) -> Torus:
    coefficients = model.coefficients * units.scale
    coefficients[0] += units.center
    frequencies = model.frequencies / units.time if given is None else given
    return Torus.from_series(frequencies, model.wavevectors, coefficients)


def _first_time(recording: Recording) -> Tensor:
    return recording.times.where(~recording.times.isnan(), math.inf).min()
