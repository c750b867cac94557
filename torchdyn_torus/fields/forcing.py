"""Periodic forcing as a clock: two more channels, cos wt and sin wt, make f(t, x) autonomous."""

import math
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

CLOCK = 2
# Several frequencies make a periodic forcing if their ratios are fractions this simple.
DENOMINATOR = 16


def fundamental(forcing: float | Sequence[float] | Tensor | None) -> float | None:
    """The frequency w of which all these are multiples."""
    if forcing is None:
        return None
    given = torch.as_tensor(forcing, dtype=torch.float64).reshape(-1).tolist()
    if not given or not all(0 < value < math.inf for value in given):
        raise ValueError(
            f"forcing is {given}. Pass positive frequencies, in radians per unit time."
        )
    ratios = [value / min(given) for value in given]
    fractions = [Fraction(ratio).limit_denominator(DENOMINATOR) for ratio in ratios]
    if any(abs(a / b - 1) > 1e-6 for a, b in zip(ratios, fractions, strict=True)):
        raise ValueError(
            f"The forcing frequencies {given} have no common period. Make such a forcing part of "
            "the state, as a cosine and a sine for each frequency."
        )
    return min(given) / math.lcm(*(fraction.denominator for fraction in fractions))


def with_clock(x: Tensor, t: Tensor, forcing: float) -> Tensor:
    """States (..., state) at times (...), with the clock as their last channels."""
    return torch.cat([x, (forcing * t).cos()[..., None], (forcing * t).sin()[..., None]], -1)


def split_clock(x: Tensor, forcing: float) -> tuple[Tensor, Tensor]:
    """The states without their clock, and times in the first period at which it reads so."""
    return x[..., :-CLOCK], (x[..., -1].atan2(x[..., -2]) % math.tau) / forcing


def clock_field(clock: Tensor, forcing: float) -> Tensor:
    """The clock's velocity. Its circle attracts at the rate w, so that Newton's method finds it."""
    growth = (1 - clock.square().sum(-1, keepdim=True)) / 2
    return forcing * (growth * clock + _quarter_turn(clock))


def clock_flow(clock: Tensor, forcing: float, time: float) -> Tensor:
    """Where `clock_field` takes the clock in this time."""
    angle = forcing * time
    turned = math.cos(angle) * clock + math.sin(angle) * _quarter_turn(clock)
    squares = clock.square().sum(-1, keepdim=True)
    return turned / (squares + (1 - squares) * math.exp(-angle)).sqrt()


def _quarter_turn(clock: Tensor) -> Tensor:
    return torch.stack([-clock[..., 1], clock[..., 0]], -1)
