"""The stages of one projection: make the tube attract, sharpen the torus, lock its frequencies."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..constraints.orbits import Orbits
from .contraction import contract
from .descent import ROWS, Descent, Round
from .targets import Targets

# The descent has stalled when a round of steps leaves this share of the residual. The larger share
# applies where no later stage would make up for it.
STALLED = 0.7
QUITE_STALLED = 0.92
# A field holds a torus if its orbits end within this share of the tube's radius. It attracts well
# enough if its slowest direction has this share of the rate.
MAX_DISTANCE = 0.5
ENOUGH = 0.5
# From this many normal directions on, `contract` does better than Gauss–Newton steps.
MANY = 8
# The length of each try of `contract` in Gauss–Newton steps, and its own steps in one of those.
TRIES = (80, 240)
CHEAPER = 7
# A further try about halves the residual on the torus, and is made only above this many goals.
SLACK = 10
# Sharpening draws from the core of the tube, at whose edge the pull towards the torus equals the
# residual on it. Any narrower, and the network gives up that pull for a closer fit. The core is at
# most this share of the tube.
WIDEST_CORE = 0.4
# Sharpening has stalled when a round leaves `SHARP_STALLED` of the residual. It must leave
# `KEPT` of the attraction.
SHARP_STALLED = 0.8
KEPT = 0.75
# In a core this narrow the problem is nearly linear, and what is left is fine detail. A few long
# steps on many points then gain most.
FINE_CORE = 0.1
FINE = Round(steps=14, rows=2 * ROWS, length=0.8, damping=1e-5)


@dataclass(frozen=True)
class State:
    """A point of an attempt to go back to."""

    weights: dict[str, Tensor]
    orbits: Orbits
    rates: list[float]


class Attempt:
    """Moves a field's weights stage by stage, within one budget of steps.

    Attributes:
        orbits: What the field's orbits did after the latest stage.
        rates: For each constraint, the rate at which its slowest direction then attracted.
    """

    orbits: Orbits
    rates: list[float]

    def __init__(self, targets: Targets, max_steps: int) -> None:
        self.targets, self.field, self.constraints = targets, targets.field, targets.constraints
        self.descent, self.steps, self.max_steps = Descent(targets), 0, max_steps
        self.radius = min(one.radius for one in self.constraints)
        self.imposed = all(one.imposed for one in self.constraints)

    @property
    def share(self) -> float:
        """The least of the `rates`, as a share of what its constraint asks for."""
        return min(rate / one.rate for rate, one in zip(self.rates, self.constraints, strict=True))

    def shape(self, residual: float, tolerance: float, goal: float) -> None:
        """Lower the residual towards `tolerance`, and that on the torus towards `goal`."""
        many = self.imposed and self.constraints[0].directions >= MANY
        if not (many and tolerance < residual < math.inf and self._contract(SLACK * goal)):
            self._attract(residual, tolerance)
            self._sharpen(goal)

    def lock(self, goal: float, rounds: int, lengthen: int = 1) -> None:
        """Cancel the measured drift by Broyden's method, along one direction for each frequency."""
        if lengthen > 1:
            self.orbits = self._follow(lengthen)
        if not self.orbits.relative > goal:
            return
        directions = self.descent.frequency_directions()
        response = torch.eye(len(directions), dtype=torch.float64)
        for _ in range(rounds):
            start = self._state()
            pulls = -torch.linalg.solve_ex(response, start.orbits.drift)[0]
            for pull, direction in zip(pulls.tolist(), directions, strict=True):
                for weight, change in zip(self.field.weights.values(), direction, strict=True):
                    weight.add_(change, alpha=pull)
            self.orbits = self._follow(lengthen)
            # A try that overshoots is undone, but still shows how the drift responds.
            surprise = self.orbits.drift - start.orbits.drift - response @ pulls
            response += surprise.outer(pulls) / pulls.square().sum()
            if not self.orbits.relative < start.orbits.relative:
                self._restore(start)
            if self.orbits.relative <= goal or not response.isfinite().all():
                break

    def _contract(self, goal: float) -> bool:
        """Contract until the field settles at the goal. If it never holds the tori, undo that."""
        start, settled = self.field.copy_weights(), None
        if self.targets.residual(0) < goal and self._settles():
            return True
        for steps in TRIES:
            contract(self.targets, CHEAPER * self._spend(steps))
            if self._settles():
                settled = self._state()
                if self.targets.residual(0) < goal:
                    break
        if settled is not None:
            self._restore(settled)
        elif not self._holds():
            self.field.load_weights(start)
        return self._holds()

    def _attract(self, residual: float, tolerance: float) -> None:
        """Set the field in the whole of its constraints."""
        stalled, improving = STALLED if self.imposed else QUITE_STALLED, math.isfinite(residual)
        while improving and residual > tolerance:
            before, residual = residual, self._descend(Round())
            improving = residual < stalled * before
        improving = math.isfinite(residual)
        while not self._settles() and improving:
            before, residual = residual, self._descend(Round(rows=2 * ROWS))
            improving = residual < (QUITE_STALLED if self._holds() else 1) * before

    def _sharpen(self, goal: float) -> None:
        """Lower the residual on the torus, where forecasts run, as far as attraction allows."""
        if not self.orbits.distance <= MAX_DISTANCE * self.radius:
            return
        first, least = self._state(), max(KEPT * min(self.share, 1), min(self.share, ENOUGH))
        pull = min(one.rate * one.radius for one in self.constraints) / self.targets.speed
        residual, improving, rounds = self.targets.residual(0), True, []
        while improving and residual > goal:
            core = min(residual / pull, WIDEST_CORE)
            before, residual = (
                residual,
                self._descend(FINE if core < FINE_CORE else Round(), core, 0),
            )
            improving = residual < SHARP_STALLED * before
            if residual < before:
                rounds.append(self.field.copy_weights())
        # The last round that orbits bear out is kept.
        for weights in reversed(rounds):
            self.field.load_weights(weights)
            self._measure()
            stays = self._holds() or self.orbits.furthest < first.orbits.furthest
            if stays and self.orbits.distance < first.orbits.distance and self.share >= least:
                return
        self._restore(first)

    def _descend(self, plan: Round, depth: float = 1.0, measured_depth: float = 1.0) -> float:
        """Take as much of a round as the budget allows, and return the residual."""
        self.descent.run(replace(plan, steps=self._spend(plan.steps)), depth)
        return self.targets.residual(measured_depth)

    def _spend(self, steps: int) -> int:
        steps = min(steps, self.max_steps - self.steps)
        self.steps += steps
        return steps

    def _settles(self) -> bool:
        """Measure the field, and say whether it holds the tori and attracts well."""
        self._measure()
        return self._holds() and self.share >= ENOUGH

    def _measure(self) -> None:
        self.orbits = self._follow()
        self.rates = [one.attraction(self.field, self.targets.stepping) for one in self.constraints]

    def _holds(self) -> bool:
        return self.orbits.furthest <= MAX_DISTANCE * self.radius

    def _state(self) -> State:
        return State(self.field.copy_weights(), self.orbits, self.rates)

    def _restore(self, state: State) -> None:
        self.field.load_weights(state.weights)
        self.orbits, self.rates = state.orbits, state.rates

    def _follow(self, lengthen: int = 1) -> Orbits:
        return Orbits.together(
            [one.follow(self.field, self.targets.stepping, lengthen) for one in self.constraints]
        )
