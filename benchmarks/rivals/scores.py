"""What is measured of a forecast. None of it relies on the package's own fit or exponents."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchdyn_torus.fields import runge_kutta

from .cases import Case
from systems import STEP, Field, future, orbits, spread

HORIZON = 1001
# In samples. A Hann window this long tells apart frequencies that differ by 0.5.
WINDOW = 250
# Neighbouring orbits start this far apart, and are set right before rounding swamps the gap.
NUDGE, STEPS_PER_QR = 1e-6, 5


@dataclass(frozen=True)
class Model:
    """A forecast from float64 states over a number of samples, and its field if it has one."""

    forecast: Callable[[Tensor, int], Tensor]
    field: Field | None = None

    @classmethod
    def of_field(cls, field: Field, substeps: int = 1) -> "Model":
        return cls(lambda start, samples: orbits(field, start, samples, substeps), field)


def distance(guess: Tensor, truth: Tensor) -> float:
    """The root mean square difference. It is infinite for a forecast that blew up."""
    return float((guess - truth).square().mean().sqrt().nan_to_num(math.inf, math.inf))


def miss(model: Model, recordings: Tensor) -> float:
    """The error in forecasting recordings from their first samples."""
    return distance(model.forecast(recordings[:, 0], recordings.shape[1]), recordings)


def phase_drift(guess: Tensor, truth: Tensor, frequencies: tuple[float, ...]) -> float:
    """The mean size of the phase error in the last window, in radians and counting whole turns."""
    times = STEP * torch.arange(WINDOW, dtype=torch.float64)
    waves = torch.hann_window(WINDOW) * (-1j * torch.outer(torch.tensor(frequencies), times)).exp()
    ours, true = (
        (x - truth.mean((0, 1))).unfold(1, WINDOW, 10).to(waves) @ waves.T for x in (guess, truth)
    )
    lags = np.unwrap((ours * true.conj()).sum(2).angle().numpy(), axis=1)
    return float(np.nan_to_num(np.abs(lags[:, -1]).mean(), nan=math.inf))


@torch.no_grad()
def leading_exponents(
    field: Field, start: Tensor, count: int, samples: int = HORIZON, substeps: int = 1
) -> Tensor:
    """The largest Lyapunov exponents, by Benettin's method under a weighted Birkhoff average."""
    generator = torch.Generator().manual_seed(0)
    frame = torch.linalg.qr(torch.randn(*start.shape, count, generator=generator).to(start)).Q
    x, growths = start[:, None], []
    for _ in range(samples // STEPS_PER_QR):
        bundle = torch.cat([x, x + NUDGE * frame.mT], 1)
        bundle = runge_kutta(field, bundle, STEP / substeps, STEPS_PER_QR * substeps)
        x = bundle[:, :1]
        frame, stretch = torch.linalg.qr((bundle[:, 1:] - x).mT / NUDGE)
        growths.append(stretch.diagonal(dim1=1, dim2=2).abs().log().mean(0))
    share = torch.linspace(0, 1, len(growths) + 2, dtype=torch.float64)[1:-1]
    weights = (-1 / (share * (1 - share))).softmax(0)
    return weights @ torch.stack(growths) / (STEPS_PER_QR * STEP)


def top_exponent(case: Case, field: Field, substeps: int = 1) -> float:
    """Of the d + 1 largest exponents, the one left when the d nearest to zero are set aside."""
    start = future(case.system, HORIZON)[:4, 0]
    exponents = leading_exponents(field, start, case.dim + 1, substeps=substeps)
    return float(exponents[exponents.abs().argmax()])


def score(case: Case, model: Model) -> dict[str, float]:
    """The figures of a model on the clean test orbits. Errors are in spreads."""
    truth, unit = future(case.system, HORIZON), spread(case.system)
    guess = model.forecast(truth[:, 0], HORIZON)
    pairs = truth.unfold(1, 2, 20).flatten(0, 1)
    return {
        "error": distance(guess, truth) / unit,
        "drift": phase_drift(guess, truth, case.system.frequencies),
        "one step": distance(model.forecast(pairs[..., 0], 2)[:, 1], pairs[..., 1]) / unit,
        "exponent": math.nan if model.field is None else top_exponent(case, model.field),
    }
