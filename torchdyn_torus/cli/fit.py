"""`torchdyn-torus fit`."""

import copy
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import typer
from torch import Tensor, nn

from ..errors import NoTorusError
from ..plugins.regularizer import TorusRegularizer
from ..torus.embedding import obstruction
from ..torus.fitting.fit import TorusFit, fit_torus
from ..torus.series import Torus
from ..torus.suitability import check_suitable, tube_radius
from . import report
from .learner import REGULARISED, forecast_error, train_both
from .table import Table
from .windows import Plan

MODEL, REPORT = "model.pt", "report.json"
# The version of the layout of those two files.
FORMAT = 1
# A forecast of more solver steps than this would take many minutes.
MAX_FORECAST_STEPS = 500_000
# Neither model trains on a value that misses the fit by a whole spread and this many median misses.
OUTLIER = 10.0


@dataclass(frozen=True)
class Scaling:
    """The network sees (x − center) / scale, and time in units of `time`."""

    center: Tensor
    scale: Tensor
    time: float

    def states(self, x: Tensor) -> Tensor:
        return (x - self.center) / self.scale

    def torus(self, torus: Torus) -> Torus:
        mean, waves = torus.coefficients[:1], torus.coefficients[1:]
        coefficients = torch.cat([self.states(mean), waves / self.scale])
        return Torus.from_series(torus.frequencies * self.time, torus.wavevectors, coefficients)

    @torch.no_grad()
    def folded_into(self, net: nn.Sequential) -> nn.Sequential:
        """A float64 copy of the network that works in the table's own units."""
        net = copy.deepcopy(net).double()
        first, *_, last = (layer for layer in net if isinstance(layer, nn.Linear))
        first.weight.div_(self.scale)
        first.bias.sub_(first.weight @ self.center)
        last.weight.mul_(self.scale[:, None] / self.time)
        last.bias.mul_(self.scale / self.time)
        return net


def run(table: Table, holdout: float, output: Path, steps: int, seed: int, force: bool) -> None:
    report.check_free(output, [report.PICTURE, REPORT, MODEL], force)
    t, x = torch.tensor(table.times), torch.tensor(table.states)
    sigma = torch.ones_like(x) if table.errors is None else torch.tensor(table.errors).expand_as(x)
    cut = min(round((1 - holdout) * len(t)), len(t) - 1)
    typer.echo(
        f"Time: {table.time_name}. State: {', '.join(table.names)}.\n"
        f"Fitting {cut:,} rows and holding out the last {len(t) - cut:,}.\n"
    )
    fit = fit_torus(t[:cut], x[:cut], sigma=sigma[:cut])
    cycles = ", ".join(f"{1 / period:.6g}" for period in fit.torus.periods.tolist())
    typer.echo(f"{fit}\n  cycles per unit of time: {cycles}\n")

    check_suitable(fit)
    if reason := obstruction(fit.torus):
        raise NoTorusError(reason)
    plan = Plan.suited_to(fit.torus, t[:cut])
    origin, duration = t[cut - 1], float(t[-1] - t[cut - 1])
    if duration / plan.step > MAX_FORECAST_STEPS:
        raise ValueError(
            f"The held-out rows span {duration / plan.step:,.0f} solver steps, and the limit is "
            f"{MAX_FORECAST_STEPS:,}. Pass a smaller --holdout."
        )
    smooth = torch.as_tensor(fit.predict(t))
    scaling = _scaling(fit, x[:cut])
    states, smooth = scaling.states(x), scaling.states(smooth)
    misses = (states - smooth)[:cut].abs()
    limits = (OUTLIER * misses.nanmedian(0).values).clamp(min=1)
    clean = states[:cut].where(misses <= limits, math.nan)
    weights = (sigma[:cut].nanmedian(0).values / sigma[:cut]).square()
    windows = plan.cut(t[:cut], clean, weights, scaling.time)
    step, radius = plan.step / scaling.time, tube_radius(fit)
    regularizer = TorusRegularizer(torus=scaling.torus(fit.torus), radius=radius, step=step)
    models = train_both(windows, regularizer, step, steps, seed)

    # Both start from the fit's estimate of the last training state. Beside the held-out times,
    # they are read at every solver step, for the picture.
    fine = origin + plan.step * torch.arange(int(duration / plan.step)).double()
    times, order = torch.cat([t[cut:], fine]).sort(stable=True)
    truth = torch.cat([states[cut:], states.new_full((len(fine), x.shape[1]), math.nan)])[order]
    start, ahead = smooth[None, cut - 1].float(), (times[None] - origin) / scaling.time
    with torch.no_grad():
        guesses = {name: model(start, ahead)[0].double() for name, model in models.items()}
    errors = {name: forecast_error(guess, truth) for name, guess in guesses.items()}
    errors["the fitted torus alone"] = forecast_error(smooth[cut:], states[cut:])
    report.print_errors(f"Error on the {len(t) - cut:,} held-out rows", errors)

    summary = {
        "format": FORMAT,
        "time": table.time_name,
        "columns": table.names,
        "training_rows": cut,
        "held_out_rows": len(t) - cut,
        "frequencies": fit.torus.frequencies.tolist(),
        "frequency_errors": fit.frequency_errors.tolist(),
        "periods": fit.torus.periods.tolist(),
        "period_errors": fit.period_errors.tolist(),
        "outlying_share": fit.outlying_share,
        "solver_step": plan.step,
        "window": plan.length,
        "training_steps": steps,
        "seed": seed,
        "projection": regularizer.projection and asdict(regularizer.projection),
        "errors": {name: error if math.isfinite(error) else None for name, error in errors.items()},
    }
    saved = {
        "format": FORMAT,
        "field": scaling.folded_into(models[REGULARISED].net),
        "columns": table.names,
        "step": plan.step,
        "time": float(origin),
        "state": fit.predict(origin[None]),
    }
    with report.staged(output) as folder:
        (folder / REPORT).write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
        torch.save(saved, folder / MODEL)
        truth, *lines = (s * scaling.scale + scaling.center for s in (truth, *guesses.values()))
        guesses = dict(zip(guesses, lines, strict=True))
        period, labels = float(fit.torus.periods.max()), [table.time_name, *table.names]
        report.draw(folder / report.PICTURE, times, truth, guesses, period, labels)


def _scaling(fit: TorusFit, x: Tensor) -> Scaling:
    """Each channel gets a spread of 1, and the fastest frequency becomes 2."""
    center, spread = fit.torus.coefficients[0].detach(), fit.torus.spread
    # A channel that the torus leaves flat is scaled by its noise, if it has any.
    scale = spread.where(spread > 0, (x - center).square().nanmean(0).sqrt())
    return Scaling(center, scale.where(scale > 0, 1), 2 / float(fit.torus.frequencies.max()))
