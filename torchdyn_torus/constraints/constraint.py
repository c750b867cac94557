"""The protocol between a description of the data and the solver that moves the weights."""

from typing import Protocol

import torch
from torch import Tensor

from ..fields import Field, Stepping
from .orbits import Orbits


class Constraint(Protocol):
    """Draws states with their target velocities, and measures what a field has reached.

    States are float64 on the CPU, in the data's own units. With a `step`, velocities are the mean
    ones over a solver step of that size.

    Attributes:
        unit: What to divide each channel by to give the attractor a radius of 1.
        speed: The rate at which the state typically turns.
        radius: How far from the attractor the field is set, in that unit.
        rate: The rate of attraction that is asked for.
        imposed: Whether that rate is assumed, and the field is set only within the radius.
        directions: The number of directions that lead off the attractor.
        frequency_error: The relative error of the frequencies, or 0 where it is not known.
    """

    unit: Tensor
    speed: float
    radius: float
    rate: float
    imposed: bool
    directions: int
    frequency_error: float

    def draw(
        self, count: int, generator: torch.Generator, depth: float, step: float | None
    ) -> tuple[Tensor, Tensor]:
        """States and their velocities. At a `depth` of 0 all are on or beside the attractor."""

    def draw_pairs(
        self, count: int, generator: torch.Generator, step: float | None
    ) -> tuple[Tensor, Tensor]:
        """The same for states on the attractor, each followed by one a radius beside it."""

    def draw_tangents(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """States, and what to add to their velocities to raise each free frequency by 1."""

    def distance(self, states: Tensor) -> Tensor:
        """How far these states are from the attractor."""

    def follow(self, field: Field, stepping: Stepping | None, lengthen: int) -> Orbits:
        """What the field's own orbits do, over `lengthen` times the usual time."""

    def attraction(self, field: Field, stepping: Stepping | None) -> float:
        """The rate at which the field's slowest direction attracts."""
