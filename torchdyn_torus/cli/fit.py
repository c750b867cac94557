"""`torchdyn-torus fit`."""

import json
import math
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor
from torch.utils.data import TensorDataset

from ..errors import NoTorusError
from ..fitting.fit import fit_torus
from ..fitting.result import TorusFit
from ..models.suitability import check_suitable, tube_radius
from ..plugins.regularizer import TorusRegularizer
from ..projection.report import Projection
from . import report
from .learner import REGULARISED, forecast_error, train_both
from .scaling import Scaling
from .state import State
from .table import Table
from .windows import Plan

MODEL, REPORT = "model.pt", "report.json"
# The version of the layout of those two files. Keys may be added within a version.
FORMAT = 1
# A forecast of more solver steps than this would take many minutes.
MAX_FORECAST_STEPS = 500_000
# Neither model trains on a value that misses the fit by a whole spread and this many median misses.
OUTLIER = 10.0
TORUS_ALONE = "the fitted torus alone"


def run(
    table: Table, dim: int | None, holdout: float, output: Path, steps: int, seed: int, force: bool
) -> None:
    report.check_free(output, [report.PICTURE, REPORT, MODEL], force)
    t, x = torch.tensor(table.times), torch.tensor(table.states)
    sigma = torch.ones_like(x) if table.errors is None else torch.tensor(table.errors).expand_as(x)
    cut = min(round((1 - holdout) * len(t)), len(t) - 1)
    typer.echo(f"{table}\nFitting {cut:,} rows and holding out the last {len(t) - cut:,}.\n")
    fit = _fitted(t[:cut], x[:cut], sigma[:cut], dim)
    all_rows = _on_all_rows(t, x, sigma, dim)
    check_suitable(fit)
    state = State.of(fit)
    if state.hidden:
        typer.echo(
            "The columns do not tell the phases apart, so the state also has the hidden "
            f"coordinates {', '.join(state.hidden)}.\n"
        )
    plan = Plan.suited_to(state.torus, t[:cut])
    origin = t[cut - 1]
    times, truth = _forecast_times(origin, t[cut:], x[cut:], plan.step)

    scaling, windows = _windows(state, plan, t[:cut], x[:cut], sigma[:cut])
    step, radius = plan.step / scaling.time, tube_radius(fit)
    regularizer = TorusRegularizer(torus=scaling.torus(state.torus), radius=radius, step=step)
    models = train_both(windows, regularizer, step, steps, seed)

    # Both start from the fit's estimate of the last training state.
    first, seen = state.at(origin[None]), slice(len(table.names))
    start, ahead = scaling.states(first).float(), (times[None] - origin) / scaling.time
    with torch.no_grad():
        guesses = {
            name: (scaling.center + scaling.scale * model(start, ahead)[0])[:, seen]
            for name, model in models.items()
        }
    band = fit.predict(times, band=report.BAND, noise=True)
    alone, lower, upper = map(torch.as_tensor, band)
    compared, spread = {**guesses, TORUS_ALONE: alone}, scaling.scale[seen]
    errors = {name: forecast_error(g / spread, truth / spread) for name, g in compared.items()}
    by_column = {name: list(map(forecast_error, g.T, truth.T)) for name, g in compared.items()}
    report.print_errors(f"Error on the {len(t) - cut:,} held-out rows", errors)
    report.print_columns(
        f"In the columns' own units, {REGULARISED}", table.names, by_column[REGULARISED]
    )

    summary = {
        "format": FORMAT,
        "time": table.time_name,
        "columns": table.names,
        "hidden": state.hidden,
        "training_rows": cut,
        "held_out_rows": len(t) - cut,
        **_frequencies(fit),
        "all_rows": all_rows,
        "outlying_share": fit.outlying_share,
        "solver_step": plan.step,
        "window": plan.length,
        "training_steps": steps,
        "seed": seed,
        "projection": regularizer.projection and _as_json(regularizer.projection),
        "errors": {name: _finite(error) for name, error in errors.items()},
        "column_errors": {name: list(map(_finite, row)) for name, row in by_column.items()},
    }
    saved = {
        "format": FORMAT,
        "field": scaling.folded_into(models[REGULARISED].net),
        "columns": table.names + state.hidden,
        "observed": len(table.names),
        "step": plan.step,
        "time": float(origin),
        "state": first,
        "last_time": float(t[-1]),
        "last_state": state.last(t, x, _weights(sigma)),
    }
    with report.staged(output) as folder:
        (folder / REPORT).write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
        torch.save(saved, folder / MODEL)
        period, labels = float(fit.torus.periods.max()), [table.time_name, *table.names]
        report.draw(folder / report.PICTURE, times, truth, guesses, period, labels, (lower, upper))


def _fitted(t: Tensor, x: Tensor, sigma: Tensor, dim: int | None) -> TorusFit:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The sampling leaves")  # the printed fit says so too
        fit = fit_torus(t, x, dim=dim, sigma=sigma)
    cycles = ", ".join(f"{1 / period:.6g}" for period in fit.torus.periods.tolist())
    typer.echo(f"{fit}\n  cycles per unit of time: {cycles}\n")
    return fit


def _on_all_rows(t: Tensor, x: Tensor, sigma: Tensor, dim: int | None) -> dict[str, Any] | None:
    """The frequencies to quote. No model sees them."""
    typer.echo("On all the rows:")
    try:
        return _frequencies(_fitted(t, x, sigma, dim))
    except NoTorusError as error:
        typer.echo(f"{error}\n")
        return None


def _frequencies(fit: TorusFit) -> dict[str, Any]:
    return {
        "frequencies": fit.torus.frequencies.tolist(),
        "frequency_errors": fit.frequency_errors.tolist(),
        "periods": fit.torus.periods.tolist(),
        "period_errors": fit.period_errors.tolist(),
        "aliases": fit.aliases,
    }


def _forecast_times(origin: Tensor, t: Tensor, x: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """The held-out rows and, for the picture, a row of NaN at every solver step among them."""
    count = int((t[-1] - origin) / step)
    if count > MAX_FORECAST_STEPS:
        raise ValueError(
            f"The held-out rows span {count:,} solver steps, and the limit is "
            f"{MAX_FORECAST_STEPS:,}. Pass a smaller --holdout."
        )
    times, order = torch.cat([t, origin + step * torch.arange(count).double()]).sort(stable=True)
    return times, torch.cat([x, x.new_full((count, x.shape[1]), math.nan)])[order]


def _windows(
    state: State, plan: Plan, t: Tensor, x: Tensor, sigma: Tensor
) -> tuple[Scaling, TensorDataset]:
    """The training rows with their hidden coordinates, scaled and without gross outliers."""
    smooth = state.at(t)
    hidden = smooth[:, x.shape[1] :]
    x, weights = torch.cat([x, hidden], 1), torch.cat([_weights(sigma), torch.ones_like(hidden)], 1)
    scaling = Scaling.suited_to(state.torus, x)
    misses = ((x - smooth) / scaling.scale).abs()
    limits = (OUTLIER * misses.nanmedian(0).values).clamp(min=1)
    clean = scaling.states(x).where(misses <= limits, math.nan)
    return scaling, plan.cut(t, clean, weights, scaling.time)


def _weights(sigma: Tensor) -> Tensor:
    return (sigma.nanmedian(0).values / sigma).square()


def _as_json(projection: Projection) -> dict[str, Any]:
    figures = asdict(projection).items()
    return {name: _finite(value) if isinstance(value, float) else value for name, value in figures}


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None
