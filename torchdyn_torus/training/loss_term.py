"""Adds a `TorusLoss` to each training step, without touching the user's loss or optimiser."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..fields import Field
from ..geometry.torus import Torus
from ..numerics import on_the_cpu
from .loss import TorusLoss

LEARNING_RATE = 1e-3


class LossTerm:
    """The loss, with an optimiser of its own for N and for whatever else it learns.

    Every process computes the same term from the same weights, so nothing needs reducing.
    """

    @on_the_cpu()
    def __init__(
        self, torus: Torus, options: Mapping[str, Any], state_shape: Sequence[int]
    ) -> None:
        settings = {"state_shape": state_shape, **options}
        self.weight = settings.pop("weight", 1.0)
        rate = settings.pop("learning_rate", LEARNING_RATE)
        self.loss = TorusLoss(torus, **settings)
        self.learned = [weight for weight in self.loss.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(self.learned, rate)
        self.learns_torus = self.loss.learn_torus or self.loss.log_speedup.requires_grad
        self._stepped_at = 0

    def add_gradient(self, node: nn.Module, task: Tensor, scale: float) -> None:
        """Put the term's gradient where the coming `backward` of the task's loss will add to it.

        That backward multiplies the task's loss by `scale`.
        """
        weights = list(Field(node).weights.values())
        if not _reaches(task, weights):
            return
        term = self.weight * self.loss(node)
        gradients = torch.autograd.grad(term, weights + self.learned, allow_unused=True)
        scales = [scale] * len(weights) + [1.0] * len(self.learned)
        for weight, gradient, factor in zip(weights + self.learned, gradients, scales, strict=True):
            if gradient is not None:
                weight.grad = factor * gradient + (0 if weight.grad is None else weight.grad)

    def step(self, step: int) -> bool:
        """Follow the user's optimiser if it has stepped, and say whether it has."""
        if step == self._stepped_at:
            return False
        self._stepped_at = step
        if all(weight.grad is None or weight.grad.isfinite().all() for weight in self.learned):
            with on_the_cpu():
                self.optimizer.step()
        self.optimizer.zero_grad()
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.loss.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:
        self.loss.load_state_dict(state["loss"])
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self._stepped_at = step


def _reaches(loss: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether `loss.backward()` would give any of these weights a gradient."""
    wanted, pending, seen = set(map(id, weights)), [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if id(getattr(node, "variable", None)) in wanted:
                return True
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return False
