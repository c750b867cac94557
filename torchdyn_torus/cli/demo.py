"""`torchdyn-torus demo`."""

from pathlib import Path

import torch
import typer
from torch import Tensor
from torch.utils.data import TensorDataset

from ..fields import runge_kutta
from ..plugins.regularizer import TorusRegularizer
from . import report
from .learner import forecast_error, train_both

RECORDINGS, SAMPLES, NOISE = 96, 25, 0.02
FORECASTS, HORIZON = 16, 1201
STEP = 0.1


def oscillators(x: Tensor) -> Tensor:
    """A van der Pol and a Rayleigh oscillator joined by a spring. They settle on a 2-torus."""
    p, u, q, v = x.unbind(-1)
    du = 0.6 * (1 - p * p) * u - 1.2 * p + 0.3 * (q - p)
    dv = 0.5 * (1 - v * v / 3) * v - 3.9 * q + 0.3 * (p - q)
    return torch.stack([u, du, v, dv], -1)


def simulate(start: Tensor, samples: int) -> Tensor:
    path = [start]
    for _ in range(samples - 1):
        path.append(runge_kutta(oscillators, path[-1], STEP / 2, 2))
    return torch.stack(path, 1)


@torch.no_grad()
def _data(seed: int) -> tuple[Tensor, Tensor]:
    """Short noisy recordings, and long clean ones from other states, both standardised."""
    generator = torch.Generator().manual_seed(seed)
    scattered = torch.randn(RECORDINGS + FORECASTS, 4, generator=generator).double()
    starts = runge_kutta(oscillators, scattered, STEP, 600)
    x, truth = simulate(starts[:RECORDINGS], SAMPLES), simulate(starts[RECORDINGS:], HORIZON)
    x, truth = ((part / starts.std(0)).float() for part in (x, truth))
    return x + NOISE * torch.randn(x.shape, generator=generator), truth


def run(output: Path, steps: int, seed: int, force: bool) -> None:
    report.check_free(output, [report.PICTURE], force)
    x, truth = _data(seed)
    t, horizon = STEP * torch.arange(SAMPLES), STEP * torch.arange(HORIZON).double()
    typer.echo(
        f"Two coupled oscillators: {RECORDINGS} recordings, each {t[-1]:.1f} time units long, "
        f"with {NOISE:.0%} noise.\n"
    )
    regularizer = TorusRegularizer(t, x)
    typer.echo(f"{regularizer.fit}\n")
    windows = TensorDataset(t.expand(len(x), -1), x, torch.ones_like(x))
    models = train_both(windows, regularizer, STEP, steps, seed)

    with torch.no_grad():
        guesses = {name: model(truth[:, 0], horizon[None]) for name, model in models.items()}
    errors = {name: forecast_error(guess, truth) for name, guess in guesses.items()}
    report.print_errors(f"Error of {FORECASTS} forecasts over {horizon[-1]:.0f} time units", errors)
    first = {name: guess[0, :, ::2] for name, guess in guesses.items()}
    labels = ["time", "first oscillator", "second oscillator"]
    period = float(regularizer.torus.periods[0]) if regularizer.torus else float(t[-1])
    with report.staged(output) as folder:
        report.draw(folder / report.PICTURE, horizon, truth[0, :, ::2], first, period, labels)
