"""Plots. Each function takes an optional Matplotlib `ax`, draws on it and returns it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from .waves.wfb import WFB

# An error curve is averaged down to about this many points, which smooths out single cycles.
ERROR_POINTS = 60


def forecasts(
    t: ArrayLike, truth: ArrayLike, guesses: Mapping[str, ArrayLike], ax: Axes | None = None
) -> Axes:
    """One channel of the truth as dots, and named forecasts of it as lines. All are (time,).

    The truth may be NaN at some times, so that the lines can be finer than the data.
    """
    ax = ax or plt.gca()
    truth = np.asarray(truth)
    ax.plot(t, truth, "k.", markersize=5, label="truth", zorder=3)
    for name, guess in guesses.items():
        ax.plot(t, guess, label=name, linewidth=1.3)
    # A forecast that blows up must not flatten the truth.
    low, high = np.nanmin(truth), np.nanmax(truth)
    if high > low:
        ax.set_ylim(low - 0.3 * (high - low), high + 0.3 * (high - low))
    return ax


def wave_parameters(layer: WFB, ax: Axes | None = None) -> Axes:
    """Each channel at its k and ω, with an area that follows |A| and a colour that shows θ."""
    from .waves.inspection import parameters

    ax, table = ax or plt.gca(), parameters(layer)
    areas = 60 * table.amplitude.abs() / table.amplitude.abs().max()
    style: dict[str, Any] = {
        "cmap": "twilight",
        "vmin": -np.pi,
        "vmax": np.pi,
        "edgecolors": "grey",
    }
    dots = ax.scatter(table.wavenumber, table.frequency, areas, table.phase, **style)
    ax.figure.colorbar(dots, ax=ax, label="phase θ")
    ax.set(xlabel="wavenumber k", ylabel="frequency ω")
    return ax


def forecast_errors(
    t: ArrayLike, truth: ArrayLike, guesses: Mapping[str, ArrayLike], ax: Axes | None = None
) -> Axes:
    """Each named forecast's error over time, in units of the truth's spread.

    The truth and the forecasts are (time, state) or (batch, time, state).
    """
    ax = ax or plt.gca()
    t, truth = np.asarray(t), np.asarray(truth)
    spread = np.nanstd(truth.reshape(-1, truth.shape[-1]), axis=0)
    parts = np.array_split(np.arange(len(t)), min(len(t), ERROR_POINTS))
    for name, guess in guesses.items():
        squares = ((np.asarray(guess) - truth) / np.where(spread > 0, spread, np.inf)) ** 2
        errors = [np.sqrt(np.nanmean(squares[..., part, :])) for part in parts]
        ax.semilogy([t[part].mean() for part in parts], errors, label=name)
    ax.set_ylim(top=min(ax.get_ylim()[1], 10))
    ax.set_ylabel("error / spread")
    return ax
