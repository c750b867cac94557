"""The fixed-step solvers whose own steps a torus can be made invariant under."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

# Each solver by the name of its class in torchdyn.
SOLVERS = {"Euler": "euler", "Midpoint": "midpoint", "RungeKutta4": "rk4"}


@dataclass(frozen=True)
class Stepping:
    """Even steps of one of the `SOLVERS`."""

    solver: str
    size: float

    def __str__(self) -> str:
        return f"{self.solver} steps of {self.size:.4g}"


def solver_of(node: Any) -> str | None:
    """Which of the `SOLVERS` a NeuralODE has, if any."""
    return SOLVERS.get(type(getattr(node, "solver", None)).__name__)


def given_stepping(node: Any, step: float | None, solver: str | None) -> Stepping | None:
    """The steps that a user asks for. The solver is by default the NeuralODE's, or else "rk4"."""
    check_stepping(step, solver)
    return None if step is None else Stepping(solver or solver_of(node) or "rk4", step)


def check_stepping(step: float | None, solver: str | None) -> None:
    if step is not None and not 0 < step < math.inf:
        raise ValueError(f"step is {step}. Pass a positive number, or leave it out.")
    if solver is not None and (step is None or solver not in SOLVERS.values()):
        raise ValueError(
            f"solver is {solver!r} and step is {step}. Pass one of {list(SOLVERS.values())}, "
            "together with the size of its steps."
        )


def advance(
    field: Callable[[float, Tensor], Tensor], x: Tensor, size: float | Tensor, solver: str
) -> Tensor:
    """One step, as torchdyn takes it. `field` gets the share of the step gone by, and the state."""
    k1 = field(0, x)
    if solver == "euler":
        return x + size * k1
    if solver == "midpoint":
        return x + size * field(0.5, x + size / 2 * k1)
    # torchdyn reads the time of each later stage one place too early in the tableau.
    k2 = field(0, x + size / 2 * k1)
    k3 = field(0.5, x + size / 2 * k2)
    k4 = field(0.5, x + size * k3)
    return x + size / 6 * (k1 + k4).add(k2 + k3, alpha=2)
