"""First guesses at the torus that an orbit settles on."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from ..errors import NoTorusError
from ..fitting.fit import fit_torus
from ..geometry import fourier, spectral
from ..geometry.torus import MAX_DIM, Torus
from .orbit import LONG_ORBIT, Orbit

# Distances and amplitudes here are in units of the orbit's spread.

# Maximum distance between the ends of a lap that counts as closed.
MAX_GAP = 0.02
# Maximum number of times that a lap may cross its section.
MAX_CROSSINGS = 16
# The factor by which a longer lap must close better than a shorter one. Just after a period has
# doubled one lap nearly closes, and two close far better.
GAP_RATIO = 5
# The least amplitude of a lap's modes. Cut sooner, they ripple a relaxation's slow tangents.
LAP_FLOOR = 1e-6
# Maximum number of evenly spaced times at which an orbit is read.
SAMPLES = 2500
# Minimum height of a spectral line, as a share of the highest peak. The window leaks less.
LINE_FLOOR = 0.005
# Frequencies per bin at which the spectrum is computed.
PADDING = 4
# The distance, in bins, within which a spectral line counts as k·ω.
MATCH = 0.25
# The highest order of k that is tried, by dimension. With more, some k would match by chance.
ORDER = {1: 32, 2: 9, 3: 5}
# Maximum share of the orbit that the spectral lines may leave unexplained.
MAX_UNEXPLAINED = 0.05
# Noise added before `fit_torus`. It hides what is left of the transient, and keeps the fit from
# modes that Newton's method finds faster.
DITHER = 0.01
# Maximum forecast error of a torus from `fit_torus` that is taken as a guess.
MAX_FORECAST_ERROR = 0.15


def guesses(orbit: Orbit) -> Iterator[Torus]:
    """Tori that the orbit may settle on, cheapest first, each in the orbit's own sense of time."""
    yield from _from_laps(orbit)
    if len(orbit) >= LONG_ORBIT // 2:
        yield from _from_lines(orbit.later_half)
    if len(orbit) >= LONG_ORBIT:
        yield from _from_fit(orbit.later_half)


def _from_laps(orbit: Orbit) -> Iterator[Torus]:
    """The shortest lap that has closed twice running, then longer ones that close far better."""
    steps, return_times, gaps = _returns(orbit)
    widest = MAX_GAP
    for once in range(min(MAX_CROSSINGS, len(steps) // 2)):
        twice, lap = 2 * once + 1, orbit[steps[once] :]
        width = np.sqrt(np.square(gaps[[once, twice]] / lap.unit).mean(1).max())
        if max(width, abs(return_times[twice] / return_times[once] - 2)) < widest:
            yield _closed(lap, return_times[once], gaps[once])
            widest = width / GAP_RATIO


def _returns(orbit: Orbit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The crossings of a section through the orbit's end, the latest first.

    Each has the step before it, the time from it to the end, and its offset from the end.
    """
    offsets = np.column_stack([orbit.times[-1] - orbit.times, orbit.states - orbit.states[-1]])
    heights = offsets[:-1, 1:] @ (-offsets[-2, 1:] / orbit.later_half.unit**2)
    steps = np.flatnonzero((heights[:-1] < 0) & (heights[1:] >= 0))[::-1]
    shares = (heights[steps] / (heights[steps] - heights[steps + 1]))[:, None]
    crossings = (1 - shares) * offsets[steps] + shares * offsets[steps + 1]
    return steps, crossings[:, 0], crossings[:, 1:]


def _closed(lap: Orbit, period: float, gap: np.ndarray) -> Torus:
    """The end of the lap as a cycle, with the gap between its ends spread along it."""
    size = min(SAMPLES, period / np.quantile(np.diff(lap.times), 0.1))
    shares = np.linspace(-1, 0, spectral.grid_size(size), endpoint=False)
    states = lap.at(lap.times[-1] + period * shares) + shares[:, None] * gap
    series = spectral.series(torch.from_numpy(states), 1, torch.from_numpy(LAP_FLOOR * lap.unit))
    return Torus.from_series(torch.tensor([math.tau / period]), *series)


def _from_lines(orbit: Orbit) -> Iterator[Torus]:
    """The torus of the fewest strong lines whose combinations make up the orbit's spectrum."""
    times, states = map(torch.from_numpy, _resampled(orbit))
    center, unit = states.mean(0), torch.from_numpy(orbit.unit)
    values = (states - center) / unit
    bin_width = math.tau / float(len(times) * times[1])
    lines = unexplained = bin_width * _peaks(values)
    frequencies = lines[:0]
    while len(unexplained) and len(frequencies) < min(MAX_DIM, len(unit) - 1):
        frequencies = torch.cat([frequencies, unexplained[:1]]).sort().values
        order = ORDER[len(frequencies)]
        candidates = fourier.box([order] * len(frequencies))
        candidates = candidates[candidates.abs().sum(1) <= order]
        rates = (candidates.double() @ frequencies).abs()
        if rates.min() < MATCH * bin_width:
            return  # The phases may be locked.
        matched, lowest = ((lines[:, None] - rates).abs() < MATCH * bin_width).max(1)
        wavevectors, unexplained = candidates[lowest[matched].unique()], lines[~matched]
        basis = fourier.basis(times[:, None] * frequencies, wavevectors)
        coefficients = torch.linalg.lstsq(basis, values, driver="gels").solution
        if (basis @ coefficients - values).norm() < MAX_UNEXPLAINED * values.norm():
            coefficients = coefficients * unit
            coefficients[0] += center
            yield Torus.from_series(frequencies, wavevectors, coefficients)
            return


def _from_fit(orbit: Orbit) -> Iterator[Torus]:
    """What `fit_torus` makes of the orbit. It tells apart lines that merge in the spectrum."""
    times, states = _resampled(orbit)
    states += DITHER * orbit.unit * np.random.default_rng(0).standard_normal(states.shape)
    with suppress(NoTorusError):
        fit = fit_torus(times, states)
        if fit.forecast_error < MAX_FORECAST_ERROR and fit.torus.dim < fit.torus.state_size:
            yield fit.torus


def _resampled(orbit: Orbit) -> tuple[np.ndarray, np.ndarray]:
    """Even times from 0, and the states at them."""
    times = np.linspace(orbit.times[0], orbit.times[-1], min(SAMPLES, len(orbit)))
    return times - times[0], orbit.at(times)


def _peaks(values: Tensor) -> Tensor:
    """Where the spectrum of all channels peaks, in bins, the highest peak first."""
    window = torch.blackman_window(len(values), dtype=values.dtype)[:, None]
    waves = torch.fft.rfft(window * values, PADDING * len(values), dim=0)
    heights = torch.view_as_real(waves).norm(dim=(1, 2)).log()
    left, middle, right = heights[:-2], heights[1:-1], heights[2:]
    peaks = (middle > left.maximum(right)) & (middle > heights.max() + math.log(LINE_FLOOR))
    # Such a peak is nearly a Gaussian, whose logarithm is a parabola.
    places = torch.arange(1, len(heights) - 1) + (right - left) / (4 * middle - 2 * (left + right))
    return places[peaks][middle[peaks].argsort(descending=True)] / PADDING
