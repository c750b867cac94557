"""`fit_torus`: checks the input, runs each stage of the fit, and restores the data's units."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..data import overlaps
from ..data.recordings import Recording, read
from ..errors import NoTorusError
from ..geometry.torus import MAX_DIM, Torus, as_frequencies
from ..numerics import full_precision
from . import aliases, channels, modes, selection
from .model import Model
from .observability import best_torus
from .refit import refit, unwarped
from .result import Errors, TorusFit
from .samples import Samples, Units, standardise
from .uncertainty import Uncertainty

# Minimum number of samples. With fewer, a held-out quarter cannot tell an oscillation from chance.
MIN_SAMPLES = 24


@torch.no_grad()
@full_precision()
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
        t: Times, in any unit: (time,), (batch, time), or a list that matches `x`. Dates and
            durations are counted in days.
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
    series, series_index, shifts = overlaps.join(recordings, shared_clock)
    samples, units = standardise(series)
    _check_enough(samples)

    components, lost = channels.compress(samples)
    dim = dim if given is None else len(given)
    fixed = given is not None
    with torch.inference_mode():
        held = None if given is None else given * units.time
        search, model, evidence = best_torus(components, held, dim)
        fit, kept, alias_frequencies = aliases.resolve(search, model)
        if search.holdout.short:
            fit, kept = refit(fit, kept, components, fixed)
    errors = Uncertainty(fit, fixed).frequency_errors
    transient = selection.transient(fit.model, components)
    fit, kept = channels.expand(fit, kept, samples)
    inlying = fit.samples
    model = unwarped(modes.shrunk(fit), inlying)
    torus = _in_units(model, units, given)
    start_times = torch.stack([_first_time(recording) for recording in recordings])
    elapsed = start_times + shifts - units.origins[series_index]
    phases = (model.phases[series_index] + elapsed[:, None] * torus.frequencies) % math.tau
    outlying = (inlying.lengths < samples.lengths / 2)[series_index] & (series_index >= 0)
    result = TorusFit(
        torus=torus,
        frequency_errors=errors / units.time,
        aliases=tuple(alias / units.time for alias in alias_frequencies),
        nyquist=samples.nyquist / units.time,
        phases=phases.where(series_index[:, None] >= 0, math.nan),
        start_times=start_times,
        kind=search.holdout.kind,
        noise=model.noise * units.scale,
        residual=model.size(model.residuals(inlying).square().mean(0)),
        forecast_error=math.sqrt((1 - lost) * evidence.error**2 + lost),
        departure=evidence.departure,
        transient=transient,
        outlying_share=1 - float(kept.double().mean()),
        outlying_recordings=tuple(outlying.nonzero().flatten().tolist()),
        states=torch.cat([recording.states for recording in series]),
        layout=layout,
        errors=Errors(Uncertainty(fit, fixed), units, series_index, shifts),
    )
    if result.aliases:
        warnings.warn(
            f"The sampling leaves a frequency ambiguous, beyond its stated error.\n{result}"
            "\nAdd samples in the gaps, or pass the frequencies if you know them.",
            stacklevel=4,  # past torch's two decorators
        )
    return result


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
