"""Trains one model by one recipe, and scores it."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchdyn_torus import apply_laplacian

from .tracks import Windows


@dataclass(frozen=True)
class Budget:
    """At most `checks` rounds of `steps` steps, each validated. No `steps` means an epoch."""

    batch: int
    steps: int | None
    checks: int
    patience: int = 15


QUICK = Budget(batch=256, steps=50, checks=16)
PAPER = Budget(batch=512, steps=None, checks=100)


@dataclass(frozen=True)
class Recipe:
    """A model and what it sees.

    `tuned` departs from the paper: the model corrects constant velocity, under an ADE loss and a
    learning rate that falls to zero.
    """

    build: Callable[[int], nn.Module]
    motion: bool = False
    intervals: str = "real"
    tuned: bool = False


def scores(guess: Tensor, truth: Tensor) -> dict[str, float]:
    distances, square = (guess - truth).norm(dim=-1), float((guess - truth).square().mean())
    ade, fde = float(distances.mean()), float(distances[:, -1].mean())
    return {"ADE": ade, "FDE": fde, "MSE": square, "RMSE": math.sqrt(square)}


class Run:
    """One trained model. Inputs and targets are standardised on the training windows."""

    def __init__(self, recipe: Recipe, train: Windows, seed: int) -> None:
        torch.manual_seed(seed)
        self.recipe, self.train = recipe, train
        self.spread, self.center = torch.std_mean(self._features(train), (0, 1))
        self.dt_spread, self.dt_mean = torch.std_mean(train.dt[:, 1:])
        self.unit = train.future.square().mean().sqrt()
        self.model = recipe.build(len(self.center))

    def inputs(self, windows: Windows, dt: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Features and intervals as the model sees them. `dt` stands in for the real intervals."""
        dt = (windows.dt if dt is None else dt).clone()
        if self.recipe.intervals == "constant":
            dt[:, 1:] = self.dt_mean
        if self.recipe.intervals == "shuffled":
            draws = torch.rand(dt[:, 1:].shape, generator=torch.Generator().manual_seed(0))
            dt[:, 1:] = dt[:, 1:].gather(1, draws.argsort(1))
        features = (self._features(windows) - self.center) / self.spread
        return features, (dt - self.dt_mean) / self.dt_spread

    @torch.no_grad()
    def score(self, windows: Windows, dt: Tensor | None = None) -> dict[str, float]:
        guess = self.unit * self.model(*self.inputs(windows, dt)) + self._base(windows)
        return scores(guess, windows.future)

    def fit(self, validation: Windows, budget: Budget) -> "Run":
        x, dt = self.inputs(self.train)
        targets = (self.train.future - self._base(self.train)) / self.unit
        steps = budget.steps or math.ceil(len(x) / budget.batch)
        total = steps * budget.checks
        optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3, weight_decay=1e-4, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
        epochs = math.ceil(total * budget.batch / len(x))
        batches = torch.cat([torch.randperm(len(x)) for _ in range(epochs)]).split(budget.batch)
        best, weights, stale = math.inf, None, 0
        for check in range(budget.checks):
            for rows in batches[check * steps : (check + 1) * steps]:
                misses = self.model(x[rows], dt[rows]) - targets[rows]
                optimizer.zero_grad()
                (misses.norm(dim=-1) if self.recipe.tuned else misses.square()).mean().backward()
                apply_laplacian(self.model)
                nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                optimizer.step()
                if self.recipe.tuned:
                    schedule.step()
            error, stale = self.score(validation)["ADE"], stale + 1
            if error < best:
                best, weights, stale = error, copy.deepcopy(self.model.state_dict()), 0
            if stale == budget.patience:
                break
        self.model.load_state_dict(weights)
        return self

    def _features(self, windows: Windows) -> Tensor:
        return windows.motion if self.recipe.motion else windows.past

    def _base(self, windows: Windows) -> Tensor | float:
        return windows.constant_velocity if self.recipe.tuned else 0.0
