"""The options that `regularize`, `Regularizer` and the callback share, checked once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..fields.forcing import fundamental
from ..fields.stepping import check_stepping
from ..geometry.torus import Torus
from ..models.dynamics import Dynamics
from ..models.identification import identify
from ..projection.projector import MAX_STEPS, TOLERANCE, Options


@dataclass(frozen=True)
class Settings:
    """Each is described under `regularize` or `Regularizer`."""

    forcing: float | Sequence[float] | None = None
    every: int | None = None
    dim: int | None = None
    frequencies: Sequence[float] | Tensor | None = None
    sigma: Any = None
    shared_clock: bool = False
    rate: float | None = None
    radius: float | None = None
    step: float | None = None
    solver: str | None = None
    tolerance: float = TOLERANCE
    max_steps: int = MAX_STEPS
    state_shape: Sequence[int] = ()

    def __post_init__(self) -> None:
        check_every(self.every)
        check_stepping(self.step, self.solver)
        if self.rate is not None and not self.rate >= 0:
            raise ValueError(f"rate is {self.rate}. Pass a positive number, or 0 to impose none.")
        _ = self.fundamental, self.projecting  # Each checks its own options.

    @property
    def fundamental(self) -> float | None:
        """The frequency of the forcing."""
        return fundamental(self.forcing)

    @property
    def fitting(self) -> dict[str, Any]:
        """The options of `fit_torus`."""
        names = ("dim", "frequencies", "sigma", "shared_clock")
        return {name: getattr(self, name) for name in names}

    @property
    def projecting(self) -> Options:
        return Options(self.rate or None, self.radius, self.tolerance, self.max_steps)

    def dynamics(self, t: Any, x: Any, torus: Torus | None) -> Dynamics:
        """What this data shows, or else this torus."""
        if torus is not None:
            return Dynamics.of_torus(torus, self.fundamental)
        return identify(t, x, self.fundamental, self.fitting)


def check_every(every: int | None) -> None:
    if every is not None and every < 1:
        raise ValueError(f"every is {every}. Pass a positive number of steps, or leave it out.")
