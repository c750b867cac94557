"""Compares new weights with the trained ones, on the user's own objective."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..fields import Field, Weights
from .sandbox import sandboxed
from .weights import loaded

# Gives a loss for the weights that the model holds, or None if it cannot.
Objective = Callable[[], Any]

# New weights are clearly worse at this many times the loss. A trained network learns to damp the
# noise of its first states, and an exact field carries it along, which can nearly double a loss.
CLEARLY_WORSE = 2.0
# An adaptive solver never ends on a field that blows up. So new weights may call the field only so
# many times as often as the trained ones, and so many times more.
CALLS = 20
SPARE_CALLS = 1000


@dataclass(frozen=True)
class Losses:
    """Those of the trained weights and of the new ones."""

    before: float
    after: float

    @classmethod
    def mean(cls, each: Sequence["Losses"]) -> "Losses":
        return cls(sum(x.before for x in each) / len(each), sum(x.after for x in each) / len(each))

    @property
    def clearly_worse(self) -> bool:
        """Never so where the trained weights have no finite loss. A loss may be negative."""
        margin = (CLEARLY_WORSE - 1) * abs(self.before)
        return math.isfinite(self.before) and not self.after - self.before <= margin


def compare(
    objective: Objective, model: nn.Module, node: nn.Module, trained: Weights, new: Weights
) -> Losses | None:
    """The objective with each set of weights in the model's field, or None if it gives nothing."""
    calls, most_calls = 0, math.inf

    def count(*_: Any) -> None:
        nonlocal calls
        calls += 1
        if calls > most_calls:
            raise RuntimeError("The solver does not end.")

    def loss(weights: Weights) -> float | None:
        counting = Field(node).module.register_forward_pre_hook(count)
        with counting, loaded(weights, node), sandboxed(model):
            value = objective()
            return None if value is None else torch.as_tensor(value).item()

    if (before := loss(trained)) is None:
        return None
    after, calls, most_calls = None, 0, CALLS * calls + SPARE_CALLS
    # What worked with the trained weights fails only by fault of the new ones.
    with suppress(Exception):
        after = loss(new)
    return Losses(before, math.inf if after is None else after)
