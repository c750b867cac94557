"""The learned frequencies of a sequence layer, and where they start."""

import math
from typing import Any

import torch
from torch import Tensor, nn


class Bank(nn.Module):
    """Frequencies ω = start + spacing · shift, where only `shift` is learned.

    So an optimiser's step is a share of the distance between channels in any unit of time, and
    weight decay draws a frequency to its start instead of to zero.

    Attributes:
        start: The given frequencies, then an even spread up to the highest frequency.
        spacing: The highest frequency over the number of channels.
    """

    start: Tensor
    spacing: Tensor

    def __init__(
        self, channels: int, max_frequency: float | None, frequencies: Any, **factory: Any
    ) -> None:
        super().__init__()
        if channels < 1:
            raise ValueError(f"channels is {channels}. Pass at least 1.")
        if max_frequency is None and frequencies is None:
            raise ValueError(
                "Pass max_frequency, the fastest oscillation that matters in radians per unit of "
                "t, or starting frequencies such as the result of fit_torus."
            )
        if max_frequency is not None and not 0 < max_frequency < math.inf:
            raise ValueError(f"max_frequency is {max_frequency}. Pass a positive number.")
        given = [] if frequencies is None else _given(frequencies, channels, max_frequency)
        highest, rest = float(max_frequency or max(given)), channels - len(given)
        spread = [highest * (index + 0.5) / rest for index in range(rest)]
        self.register_buffer("start", torch.tensor(given + spread, **factory))
        self.register_buffer("spacing", torch.tensor(highest / channels, **factory))
        self.shift = nn.Parameter(torch.zeros(channels, **factory))

    def forward(self) -> Tensor:
        """ω, in at least float32, since half precision would lose the phase."""
        work = torch.promote_types(self.shift.dtype, torch.float32)
        return self.start.to(work) + self.spacing * self.shift.to(work)


def _given(source: Any, channels: int, max_frequency: float | None) -> list[float]:
    """The frequencies that numbers, a `Torus` or a fit supply.

    The last two are known by their attributes, since importing them would import SciPy.
    """
    torus = getattr(source, "torus", source)
    values = torch.as_tensor(getattr(torus, "frequencies", torus), dtype=torch.float64)
    if values.ndim != 1 or not len(values) or not (values.isfinite() & (values > 0)).all():
        raise ValueError(
            f"frequencies is {values.tolist()}. Pass a list of positive numbers, a Torus or the "
            "result of fit_torus."
        )
    if len(values) > channels:
        raise ValueError(f"{len(values)} frequencies need as many channels, not {channels}.")
    overtones = _overtones(torus) if hasattr(torus, "wavevectors") else []
    overtones = [value for value in overtones if 0 < value <= (max_frequency or math.inf)]
    return (values.tolist() + overtones)[:channels]


def _overtones(torus: Any) -> list[float]:
    """|k·ω| of the modes other than the basic ones, by their share of the channels' variance."""
    power = torus.coefficients[1:].unflatten(0, (-1, 2)).square().sum(1)
    share = (power / power.sum(0)).nansum(1)
    lines = (torus.wavevectors * torus.frequencies).sum(1).abs()
    wanted = (torus.wavevectors.abs().sum(1) > 1) & (share > 0)
    return lines[wanted][share[wanted].argsort(descending=True)].tolist()
