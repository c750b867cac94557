"""The fixed-step solvers whose own steps a torus can be made invariant under."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

# Each solver by the name of its class in torchdyn.
SOLVERS = {"Euler": "euler", "Midpoint": "midpoint", "RungeKutta4": "rk4"}


@dataclass(frozen=True)
class Stepping:
    """Even steps of one of the `SOLVERS`.

    Attributes:
        lagged: Whether the steps are torchdyn's, whose "rk4" reads the time of each later stage
            one place too early in the tableau. Only a forced field can tell.
    """

    solver: str
    size: float
    lagged: bool = field(default=False, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.solver} steps of {self.size:.4g}"


def is_neural_ode(candidate: object) -> bool:
    """Whether this is a torchdyn `NeuralODE`, or another of its `ODEProblem`s."""
    return isinstance(getattr(candidate, "vf", None), nn.Module) and hasattr(candidate, "solver")


def solver_of(node: Any) -> str | None:
    """Which of the `SOLVERS` a NeuralODE has, if any."""
    return SOLVERS.get(type(getattr(node, "solver", None)).__name__)


def given_stepping(node: Any, step: float | None, solver: str | None) -> Stepping | None:
    """The steps that a user asks for. The solver is by default the NeuralODE's, or else "rk4"."""
    check_stepping(step, solver)
    if step is None:
        return None
    return Stepping(solver or solver_of(node) or "rk4", step, lagged=is_neural_ode(node))


def check_stepping(step: float | None, solver: str | None) -> None:
    if step is not None and not 0 < step < math.inf:
        raise ValueError(f"step is {step}. Pass a positive number, or leave it out.")
    if solver is not None and (step is None or solver not in SOLVERS.values()):
        raise ValueError(
            f"solver is {solver!r} and step is {step}. Pass one of {list(SOLVERS.values())}, "
            "together with the size of its steps."
        )


def advance(
    velocity: Callable[[float, Tensor], Tensor],
    x: Tensor,
    size: float | Tensor,
    solver: str,
    lagged: bool = False,
) -> Tensor:
    """One step. `velocity` gets the share of the step that has gone by, and the state."""
    k1 = velocity(0, x)
    if solver == "euler":
        return x + size * k1
    if solver == "midpoint":
        return x + size * velocity(0.5, x + size / 2 * k1)
    k2 = velocity(0 if lagged else 0.5, x + size / 2 * k1)
    k3 = velocity(0.5, x + size / 2 * k2)
    k4 = velocity(0.5 if lagged else 1, x + size * k3)
    return x + size / 6 * (k1 + k4).add(k2 + k3, alpha=2)


def runge_kutta(velocity: Callable[[Tensor], Tensor], x: Tensor, step: float, count: int) -> Tensor:
    """The state after `count` classical fourth-order steps."""
    for _ in range(count):
        x = advance(lambda _, y: velocity(y), x, step, "rk4")
    return x
