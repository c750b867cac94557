"""A steady torus that a field can hold, and what is known of the way there."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..constraints.basin import Basin
from ..constraints.constraint import Constraint
from ..constraints.tube import Tube, clock_mode
from ..errors import NoTorusError
from ..fields.forcing import CLOCK
from ..geometry import fourier
from ..geometry.embedding import obstruction
from ..geometry.frames import orthonormal
from ..geometry.torus import Torus
from .kernel_field import KernelField

# The default radius of a tube, in units of the torus's spread.
RADIUS = 0.1
# How far a torus's clock may be from the forcing's, in size and in frequency.
CLOCK_TOLERANCE = 0.01


@dataclass(frozen=True)
class Attractor:
    """A torus and the radius of its tube.

    Attributes:
        forced: Whether its last channels are a clock.
        frequency_error: The relative error of its frequencies, or 0 where that is not known.
        rate: The slowest rate at which transients were seen to decay, or None.
        transients: Their kernel field and the states that they start from, or None.
    """

    torus: Torus
    radius: float
    forced: bool
    frequency_error: float = 0.0
    rate: float | None = None
    transients: tuple[KernelField, Tensor] | None = None

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        torus: Torus,
        forcing: float | None,
        radius: float = RADIUS,
        frequency_error: float = 0.0,
    ) -> "Attractor":
        """With a copy of the torus, or a `NoTorusError` if no field can hold it."""
        torus = Torus.from_series(torus.frequencies, torus.wavevectors, torus.coefficients)
        if forcing is not None:
            _set_clock(torus, forcing)
        if reason := obstruction(torus):
            raise NoTorusError(reason)
        return cls(torus, radius, forcing is not None, frequency_error)

    def constraint(self, rate: float | None, radius: float | None) -> Constraint:
        """What a field is asked to do. The given rate serves only where none was measured."""
        tube = (
            self.torus,
            radius or self.radius,
            self.rate or rate,
            self.forced,
            self.frequency_error,
        )
        return Tube(*tube) if self.transients is None else Basin(*self.transients, *tube)

    def state_dict(self) -> dict[str, Any]:
        return {
            "torus": self.torus.state_dict(),
            "radius": self.radius,
            "forced": self.forced,
            "doubt": self.frequency_error,
            "rate": self.rate,
            "transients": self.transients and (vars(self.transients[0]), self.transients[1]),
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Attractor":
        transients = state["transients"] and (
            KernelField(**state["transients"][0]),
            state["transients"][1],
        )
        torus = Torus.from_series(**state["torus"])
        return cls(
            torus, state["radius"], state["forced"], state["doubt"], state["rate"], transients
        )


def _set_clock(torus: Torus, forcing: float) -> None:
    """Make the last channels an exact clock: a unit circle that turns at the forcing's rate."""
    mode = clock_mode(torus)
    wavevector = torus.wavevectors[mode].double()
    rate, block = (
        wavevector @ torus.frequencies,
        fourier.pairs(torus.coefficients)[mode, :, -CLOCK:],
    )
    errors = (
        (rate.abs() / forcing - 1, rate.sign() * block.det() - 1) if block.numel() > 2 else (1,)
    )
    if max(map(abs, errors)) > CLOCK_TOLERANCE:
        raise NoTorusError(
            f"The torus does not turn with the forcing. Its last two channels must be cos wt and "
            f"sin wt, with w = {forcing:.6g}."
        )
    circle = orthonormal(block)
    torus.coefficients[:, -CLOCK:] = 0
    block.copy_(circle)
    torus.frequencies += (rate.sign() * forcing - rate) * wavevector / wavevector.square().sum()
