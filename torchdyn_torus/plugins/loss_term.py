"""Adds a `TorusLoss` to each training step, without touching the user's loss or optimiser."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..fields.adapter import Field
from ..geometry.torus import Torus
from ..training.loss import TorusLoss
from . import host

LEARNING_RATE = 1e-3


class LossTerm:
    """The loss, with an optimiser of its own for N and for whatever else it learns.

    Every process computes the same term from the same weights, so nothing needs reducing.
    """

    def __init__(self, torus: Torus, options: Mapping[str, Any]) -> None:
        settings = dict(options)
        self.weight = settings.pop("weight", 1.0)
        rate = settings.pop("learning_rate", LEARNING_RATE)
        self.loss = TorusLoss(torus, **settings)
        self.learned = [weight for weight in self.loss.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(self.learned, rate)
        self.learns_torus = self.loss.learn_torus or self.loss.log_speedup.requires_grad
        self._stepped_at = 0

    def add_gradient(self, trainer: host.Trainer, node: nn.Module, task: Tensor) -> None:
        """Put the term's gradient where the coming `backward` of the task's loss will add to it."""
        weights = list(Field(node).weights.values())
        if not host.reaches(task, weights):
            return
        term = self.weight * self.loss(node)
        gradients = torch.autograd.grad(term, weights + self.learned, allow_unused=True)
        scales = [host.backward_scale(trainer)] * len(weights) + [1.0] * len(self.learned)
        for weight, gradient, scale in zip(weights + self.learned, gradients, scales, strict=True):
            if gradient is not None:
                weight.grad = scale * gradient + (0 if weight.grad is None else weight.grad)

    def step(self, trainer: host.Trainer) -> None:
        """Follow the user's optimiser, if it has stepped."""
        if trainer.global_step == self._stepped_at:
            return
        self._stepped_at = trainer.global_step
        if all(weight.grad is None or weight.grad.isfinite().all() for weight in self.learned):
            self.optimizer.step()
        self.optimizer.zero_grad()
        if trainer.global_step % max(1, getattr(trainer, "log_every_n_steps", 1)) == 0:
            host.log(trainer, {f"torus/loss_{k}": float(v) for k, v in self.loss.terms.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.loss.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:
        self.loss.load_state_dict(state["loss"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._stepped_at = step
