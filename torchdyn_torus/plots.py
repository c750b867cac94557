"""Plots. Each function takes an optional Matplotlib `ax`, draws on it and returns it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from .geometry import fourier

if TYPE_CHECKING:
    from .geometry.torus import Torus
    from .stability.report import Report
    from .waves.wfb import WFB

# An error curve is averaged down to about this many points, which smooths out single cycles.
ERROR_POINTS = 60
# Mesh lines along each other angle, by dimension; and the modes that a spectrum labels.
MESH = {1: 1, 2: 20, 3: 6}
LABELLED = 6


def forecasts(
    t: ArrayLike, truth: ArrayLike, guesses: Mapping[str, ArrayLike], ax: Axes | None = None
) -> Axes:
    """One channel of the truth as dots, and named forecasts of it as lines. All are (time,).

    The truth may be NaN at some times, so that the lines can be finer than the data.
    """
    ax = ax or plt.gca()
    truth = np.asarray(truth)
    ax.plot(t, truth, "k.", markersize=6, label="truth")
    for name, guess in guesses.items():
        ax.plot(t, guess, label=name, linewidth=1.3)
    # A forecast that blows up must not flatten the truth.
    low, high = np.nanmin(truth), np.nanmax(truth)
    if high > low:
        ax.set_ylim(low - 0.3 * (high - low), high + 0.3 * (high - low))
    return ax


def band(
    t: ArrayLike, lower: ArrayLike, upper: ArrayLike, label: str = "band", ax: Axes | None = None
) -> Axes:
    """One channel of the band that `TorusFit.predict` gives, shaded. All are (time,)."""
    ax = ax or plt.gca()
    lower, upper = np.asarray(lower), np.asarray(upper)
    ax.fill_between(t, lower, upper, color="grey", alpha=0.3, linewidth=0, label=label)
    # A few samples of the truth may have set limits that cut the band off.
    bottom, top = ax.get_ylim()
    ax.set_ylim(np.nanmin(np.append(lower, bottom)), np.nanmax(np.append(upper, top)))
    return ax


def torus(
    torus: Torus,
    orbit: ArrayLike | None = None,
    channels: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The torus as a mesh, and an orbit (time, state) over it, in two or three of the channels.

    By default those are the first three. Three need an `ax` with `projection="3d"`.
    """
    room = 3 if ax is None or ax.name == "3d" else 2
    shown = list(range(min(room, torus.state_size)) if channels is None else channels)
    ax = ax or plt.figure().add_subplot(projection="3d" if len(shown) == 3 else None)
    turn = torch.linspace(0, math.tau, 200, dtype=torch.float64)[:, None]
    for axis in torch.eye(torus.dim):
        for start in fourier.grid([1 if on else MESH[torus.dim] for on in axis]):
            curve = torus(start + turn * axis).detach().numpy()
            ax.plot(*curve[:, shown].T, color="grey", linewidth=0.5, alpha=0.6)
    if orbit is not None:
        ax.plot(*np.asarray(orbit)[:, shown].T, linewidth=1)
    ax.set(**{f"{name}label": f"channel {n}" for name, n in zip("xyz", shown, strict=False)})
    return ax


def spectrum(torus: Torus, ax: Axes | None = None) -> Axes:
    """Each mode's amplitude at its frequency k·ω, with the strongest labelled by k."""
    ax = ax or plt.gca()
    rates = (torus.wavevectors.to(torus.frequencies) @ torus.frequencies).abs().cpu().numpy()
    sizes = fourier.pairs(torus.coefficients / torus.scale).norm(dim=(1, 2)).detach().cpu().numpy()
    ax.semilogy(rates, sizes, "o", markersize=4)
    for mode in np.argsort(-sizes)[:LABELLED]:
        label = str(torus.wavevectors[mode].tolist())
        ax.annotate(label, (rates[mode], sizes[mode]), (4, 2), textcoords="offset points")
    ax.set(xlabel="frequency |k·ω|", ylabel="amplitude / spread")
    return ax


def phase_drift(torus: Torus, t: ArrayLike, orbit: ArrayLike, ax: Axes | None = None) -> Axes:
    """How far an orbit (time, state) runs ahead of the torus's own rotation, in each angle."""
    ax, times = ax or plt.gca(), np.asarray(t, dtype=float)
    phases = torus.phase(torch.as_tensor(np.asarray(orbit, dtype=float))).numpy()
    leads = phases - phases[0] - np.outer(times - times[0], torus.frequencies.cpu())
    for axis, lead in enumerate(np.unwrap(leads, axis=0).T):
        ax.plot(times, lead, label=f"θ{axis + 1}")
    ax.set(xlabel="time", ylabel="phase drift / radians")
    return ax


def exponents(history: Sequence[Report], ax: Axes | None = None) -> Axes:
    """The monitor's exponents over training, with a cross on the axis where it found no torus."""
    ax = ax or plt.gca()
    ax.axhline(0, color="grey", linewidth=0.8)
    found = [[] if report.exponents is None else report.exponents.tolist() for report in history]
    steps = [report.step for report in history]
    for rank, values in enumerate(zip_longest(*found, fillvalue=math.nan)):
        ax.plot(steps, values, "o-", markersize=4, label=f"exponent {rank + 1}")
    if missed := [step for step, values in zip(steps, found, strict=True) if not values]:
        ax.plot(missed, [0] * len(missed), "kx", label="no torus")
    ax.set(xlabel="step", ylabel="transverse exponent")
    return ax


def wave_parameters(layer: WFB, ax: Axes | None = None) -> Axes:
    """Each channel at its k and ω, with an area that follows A and a colour that shows θ."""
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
