"""Four ways to train the same torchdyn model, each for a given CPU time."""

import copy
import math
import time
from itertools import product

import lightning
import torch
from torch import Tensor, nn

from .scores import Model
from training import Learner, loader, network, trainer

# Enough to time a plain step to within a few per cent.
YARDSTICK_STEPS = 40


class Plain(Learner):
    """Rolls out from each recording's first sample. The rate anneals as the time runs out."""

    def __init__(self, t: Tensor, x: Tensor, seed: int, rate: float = 1e-2) -> None:
        super().__init__(t, network(x.shape[-1], seed=seed))
        self.rate, self.progress = rate, 0.0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.rate)

    def rollout(self, start: Tensor, samples: int) -> Tensor:
        return self.node.trajectory(start, self.times[:samples]).transpose(0, 1)


class Shooting(Plain):
    """Cuts each recording into segments, learns their first states, and penalises the jumps.

    Those states are kept by position, so a batch must hold all the recordings, in order.
    """

    def __init__(
        self, t: Tensor, x: Tensor, seed: int, rate: float, segments: int = 1, weight: float = 0
    ) -> None:
        super().__init__(t, x, seed, rate)
        self.length, self.weight = (len(t) - 1) // segments, weight
        self.starts = nn.Parameter(x[:, : -1 : self.length].clone())

    def loss(self, x: Tensor) -> Tensor:
        paths = self.rollout(self.starts.flatten(0, 1), self.length + 1)
        paths = paths.unflatten(0, self.starts.shape[:2])
        joined = torch.cat([paths[:, :, :-1].flatten(1, 2), paths[:, -1, -1:]], 1)
        jumps = paths[:, :-1, -1] - self.starts[:, 1:]
        return (joined - x).square().mean() + self.weight * jumps.square().sum() / x.numel()


class Growing(Plain):
    """Trains on random windows, which reach the whole recording after a share of the time."""

    def __init__(self, t: Tensor, x: Tensor, seed: int, rate: float, share: float) -> None:
        super().__init__(t, x, seed, rate)
        self.share = share

    def loss(self, x: Tensor) -> Tensor:
        samples = 2 + round((x.shape[1] - 2) * min(1, self.progress / self.share))
        firsts = torch.randint(x.shape[1] - samples + 1, (len(x), 1, 1))
        windows = x.take_along_dim(firsts + torch.arange(samples)[:, None], 1)
        return (self.rollout(windows[:, 0], samples) - windows).square().mean()


def grid(**choices: tuple[float, ...]) -> list[dict[str, float]]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


RATES = (3e-3, 1e-2, 3e-2)
# Each method, and the settings from which it may choose. A weight of 100 and a share of a half
# did worse in validation at each rate.
NEURAL = {
    "plain": (Plain, grid(rate=RATES)),
    "learned initial states": (Shooting, grid(rate=RATES)),
    "multiple shooting": (Shooting, grid(rate=RATES[1:], segments=(4,), weight=(1, 10))),
    "growing horizon": (Growing, grid(rate=RATES, share=(1,))),
}


class Deadline(lightning.Callback):
    """Anneals a `Plain` model's rate along a cosine of CPU time, and stops it at the end."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.began = seconds, time.process_time()

    def on_train_batch_end(self, trainer: lightning.Trainer, model: Plain, *_: object) -> None:
        model.progress = (time.process_time() - self.began) / self.seconds
        trainer.should_stop = model.progress >= 1
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = model.rate * (1 + math.cos(math.pi * model.progress)) / 2


class Stopwatch(lightning.Callback):
    """The CPU time from the first training step's start to the last one's end."""

    def on_train_start(self, *_: object) -> None:
        self.began, self.seconds = time.process_time(), 0.0

    def on_train_batch_end(self, *_: object) -> None:
        self.seconds = time.process_time() - self.began


def step_seconds(t: Tensor, x: Tensor) -> float:
    """The CPU time of one plain step just now. All times are in this unit, so drift cancels."""
    watch, model = Stopwatch(), Learner(t, network(x.shape[-1]), YARDSTICK_STEPS)
    trainer(watch, max_steps=YARDSTICK_STEPS).fit(model, loader(x))
    return watch.seconds / YARDSTICK_STEPS


def as_model(net: nn.Module) -> Model:
    """A network under the steps that it was trained with, in float64 as the other methods are."""
    return Model.of_field(copy.deepcopy(net).double())


def train(
    method: str, settings: dict[str, float], t: Tensor, x: Tensor, seed: int, budget: int
) -> tuple[Model, int]:
    """The model after the time of `budget` plain steps, and the number of steps that it took."""
    seconds = budget * step_seconds(t, x)
    learner = NEURAL[method][0](t, x, seed, **settings)
    run = trainer(Deadline(seconds), max_epochs=-1)
    run.fit(learner, loader(x, shuffle=type(learner) is Plain))
    return as_model(learner.net), run.global_step
