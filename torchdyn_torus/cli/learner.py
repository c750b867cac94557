"""A ready-made torchdyn model, trained once without the callback and once with it."""

import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import lightning
import torch
import typer
from rich.progress import Progress
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchdyn.core import NeuralODE

from ..errors import ProjectionWarning
from ..plugins.entry import VARIABLE
from ..plugins.regularizer import TorusRegularizer

PLAIN, REGULARISED = "without the callback", "with the callback"
WIDTH = 64
BATCH = 64
LEARNING_RATE = 1e-2
# torchdyn checks its time grid at a cost that grows with the square of its length, so a long
# forecast restarts its clock this often.
LEG = 128


class _Autonomous(nn.Module):
    """The call signature that torchdyn wants, so that it has nothing to print."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, t: Tensor, x: Tensor, args: Any = None) -> Tensor:
        return self.net(x)


class Learner(lightning.LightningModule):
    """A tanh network under Runge–Kutta steps, fitted to windows from their first states."""

    def __init__(self, size: int, step: float, steps: int) -> None:
        super().__init__()
        self.step, self.steps = step, steps
        width = max(WIDTH, 4 * size)
        self.net = nn.Sequential(
            nn.Linear(size, width),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, size),
        )
        self.node = NeuralODE(_Autonomous(self.net), solver="rk4")

    def forward(self, start: Tensor, times: Tensor) -> Tensor:
        """States (batch, time, state) at times (batch, time) after the starts (batch, state)."""
        places = times.double() / self.step
        count = max(1, math.ceil(float(places.max()) - 1e-3))
        legs = [start[None]]
        for done in range(0, count, LEG):
            clock = self.step * torch.arange(min(LEG, count - done) + 1)
            legs.append(self.node.trajectory(legs[-1][-1], clock)[1:])
        path = torch.cat(legs).transpose(0, 1)

        # Between steps the path is the cubic that matches its states and velocities.
        before = places.long().clamp(max=count - 1)[..., None]
        share = (places[..., None] - before).to(path)
        left, right = path.take_along_dim(before, 1), path.take_along_dim(before + 1, 1)
        bends = [self.step * self.net(end) - (right - left) for end in (left, right)]
        return left.lerp(right, share) + share * (1 - share) * bends[0].lerp(-bends[1], share)

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        times, states, weights = batch
        squares = weights * (self(states[:, 0], times) - states).square()
        return squares.sum() / weights.sum()

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class _Bar(lightning.Callback):
    def __init__(self, progress: Progress, name: str, steps: int) -> None:
        self.progress, self.task = progress, progress.add_task(f"Training {name}", total=steps)

    def on_train_batch_end(self, *_: Any) -> None:
        self.progress.advance(self.task)


def train_both(
    windows: TensorDataset, regularizer: TorusRegularizer, step: float, steps: int, seed: int
) -> dict[str, Learner]:
    """The same model from the same seed, on windows of times, states and weights."""
    models = {}
    with _quietly(), Progress() as progress:
        for name, callbacks in ((PLAIN, []), (REGULARISED, [regularizer])):
            torch.manual_seed(seed)
            models[name] = Learner(windows[0][1].shape[-1], step, steps)
            trainer = lightning.Trainer(
                max_steps=steps,
                callbacks=[_Bar(progress, name, steps), *callbacks],
                gradient_clip_val=1.0,
                accelerator="cpu",
                barebones=True,
            )
            trainer.fit(models[name], DataLoader(windows, BATCH, shuffle=True))
    if (projection := regularizer.projection) and projection.failure:
        raise ValueError(f"The network could not hold the torus: {projection.failure}.")
    if projection and (message := projection.complaint):
        typer.echo(message)
    return models


def forecast_error(guess: Tensor, truth: Tensor) -> float:
    """The root mean square error of standardised states, where the truth is known."""
    return float(
        (guess - truth)[~truth.isnan()].square().mean().sqrt().nan_to_num(math.inf, math.inf)
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """Without Lightning's advice, or the entry point's callbacks, on a Trainer that is ours."""
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(), patch.dict(os.environ, {VARIABLE: "off"}):
            warnings.filterwarnings("ignore", module="lightning")
            warnings.simplefilter("ignore", ProjectionWarning)
            yield
    finally:
        logging.disable(logging.NOTSET)
