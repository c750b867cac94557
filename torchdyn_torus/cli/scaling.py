"""The units in which the network trains, and the way back to the table's."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..geometry.torus import Torus


@dataclass(frozen=True)
class Scaling:
    """The network sees (x − center) / scale, and time in units of `time`."""

    center: Tensor
    scale: Tensor
    time: float

    @classmethod
    def suited_to(cls, torus: Torus, x: Tensor) -> "Scaling":
        """Each channel gets a spread of 1, and the fastest frequency becomes 2."""
        center, spread = torus.coefficients[0].detach(), torus.spread
        # A channel that the torus leaves flat is scaled by its noise, if it has any.
        scale = spread.where(spread > 0, (x - center).square().nanmean(0).sqrt())
        return cls(center, scale.where(scale > 0, 1), 2 / float(torus.frequencies.max()))

    def states(self, x: Tensor) -> Tensor:
        return (x - self.center) / self.scale

    def torus(self, torus: Torus) -> Torus:
        mean, waves = torus.coefficients[:1], torus.coefficients[1:]
        coefficients = torch.cat([self.states(mean), waves / self.scale])
        return Torus.from_series(torus.frequencies * self.time, torus.wavevectors, coefficients)

    @torch.no_grad()
    def folded_into(self, net: nn.Sequential) -> nn.Sequential:
        """A float64 copy of the network that works in the table's own units."""
        net = copy.deepcopy(net).double()
        first, *_, last = (layer for layer in net if isinstance(layer, nn.Linear))
        first.weight.div_(self.scale)
        first.bias.sub_(first.weight @ self.center)
        last.weight.mul_(self.scale[:, None] / self.time)
        last.bias.mul_(self.scale / self.time)
        return net
