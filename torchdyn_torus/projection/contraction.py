"""Makes a field attract in every one of many directions.

An offset of one radius reaches only 1/√n of that along each of n directions, so the residual in the
tube says little of any one of them, and a Gauss–Newton row reads one channel in n. Here the slope
across the tube is a term of its own, and each of many cheap steps reads every channel.
"""

import torch
from torch import Tensor

from .soap import Soap
from .targets import Targets

# Pairs of points in a step, held points, and the pairs that so many steps share.
PAIRS = 128
HELD = 32
DRAWN = 2048
SHARING = 100
# The weight of each direction's slope, over that of the residual on the torus. It starts high, so
# that the network sets units aside for attracting before it spends the rest on the torus's shape.
FIRST_WEIGHT = 0.075
LAST_WEIGHT = 0.02
# A step's length, the steps over which it grows, and the last share of a run over which it shrinks.
LENGTH = 0.2
WARMING = 10
COOLING = 0.7
# Weight decay, for as long as the length is full. It frees units that have saturated, and without
# it a narrow network is often left with one direction that does not attract at all.
DECAY = 0.02


def contract(targets: Targets, steps: int) -> None:
    """Descend ‖e(K)‖² + w² n ‖e(K + v) − e(K)‖² / ‖v‖², where e is the field's residual."""
    field, optimiser = targets.field, Soap(targets.field)
    breadth = max(one.directions**0.5 / one.radius for one in targets.constraints)
    for number in range(steps):
        if number % SHARING == 0:
            pairs = _pairs(targets)
        states, velocities = targets.pick(pairs, PAIRS)
        held = targets.held(HELD)
        weight = breadth * FIRST_WEIGHT * (LAST_WEIGHT / FIRST_WEIGHT) ** (number / steps)
        with torch.enable_grad():
            residuals = field(states.flatten(0, 1)).view_as(velocities) - velocities
            on, beside = (residuals * targets.importance(velocities[:, :1])).unbind(1)
            parts = [on, weight * (beside - on)]
            if len(held[0]):
                parts.append((field(held[0]) - held[1]) * targets.importance(held[1]))
            # The norm, unlike its square, has gradients of one size as the residuals shrink.
            loss = torch.cat(parts).norm()
        warmth = min(1, (number + 1) / WARMING, (steps - number) / (COOLING * steps))
        optimiser.step(loss, LENGTH * warmth, DECAY * warmth)


def _pairs(targets: Targets) -> tuple[Tensor, ...]:
    """States and their target velocities, shaped (pairs, 2, state): on a torus, and beside it."""
    drawn = [one.draw_pairs(DRAWN, targets.generator, targets.step) for one in targets.constraints]
    points = targets.allow_for_steps(*map(torch.cat, zip(*drawn, strict=True)))
    return tuple(part.unflatten(0, (-1, 2)) for part in points)
