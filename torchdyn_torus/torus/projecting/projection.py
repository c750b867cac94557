"""`project`: make a torus an attracting invariant set of a network, on frequency."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import ProjectionWarning
from ...fields import Field
from ...forcing import fundamental
from ...stepping import Stepping, given_stepping
from ..series import Torus
from .attractor import Attractor
from .basin import Basin
from .descent import ROWS, Descent
from .orbits import Orbits, follow
from .tube import Tube

TOLERANCE = 5e-3
MAX_STEPS = 600
# The residual is measured after each round of steps. The descent has stalled when a round leaves
# this share of it.
ROUND = 50
STALLED = 0.9
# If orbits then stay in the tube but further than this from the torus, the network cannot fit the
# whole tube well. It goes on with this inner share of it, where forecasts run, and keeps the
# result if that leaves under this share of the distance.
CLOSE = 4e-3
CORE = 0.4
CORE_GAIN = 0.7
# The most states that `keep` contributes.
MAX_HELD = 20_000
# Rounds of the frequency lock, and the relative drift at which it is done.
LOCK_ROUNDS = 8
LOCKED = 3e-6
# Orbits of a few turns misjudge the drift by up to this much. Where the torus's frequencies are
# known better, the lock ends with a few rounds on orbits that are this many times as long.
SHORT_SIGHT = 5e-5
LONGER = 8
LONG_ROUNDS = 2
# A projection has failed if orbits end further from the torus than this share of the tube's
# radius, or drift by more than this.
MAX_DISTANCE = 0.5
MAX_DRIFT = 1e-3

# torchdyn's fields that conserve an energy, or only descend one.
CONSERVATIVE = {"HNN", "LNN", "GNF", "ConservativeLinearSNF"}

Measure = Callable[[], Orbits]


@dataclass(frozen=True)
class Projection:
    """What `project` reached. Distances are in units of the torus's spread.

    Attributes:
        failure: Why the weights were restored, or None if the field now holds the torus.
        residual_before: The field's distance from its target in the tube, over the typical speed.
        residual: The same afterwards. After a failure, the figures are those of the attempt.
        frequency_drift: The largest relative error of the field's frequencies, measured on orbits.
        distance: How far from the torus those orbits settle.
        imposed_rate: The rate of attraction that was asked for. It is no measurement of the
            system: data on a torus says nothing of how fast, or whether, the torus attracts. It
            is None where transients gave a `measured_rate`.
        measured_rate: The slowest rate at which recorded transients decay, or None.
        stepping: The solver's steps that the torus is invariant under, or None for the exact flow.
        steps: The number of Gauss–Newton steps.
    """

    failure: str | None
    residual_before: float
    residual: float
    frequency_drift: float
    distance: float
    imposed_rate: float | None
    measured_rate: float | None
    stepping: Stepping | None
    steps: int

    @property
    def succeeded(self) -> bool:
        return self.failure is None

    def __repr__(self) -> str:
        outcome = f"failed, since {self.failure}" if self.failure else "the field holds the torus"
        source = "imposed" if self.measured_rate is None else "measured"
        return (
            f"Projection: {outcome}\n"
            f"  under {self.stepping or 'the exact flow'}\n"
            f"  residual {self.residual_before:.2g} → {self.residual:.2g} in {self.steps} steps\n"
            f"  frequency drift {self.frequency_drift:.1g}, distance {self.distance:.1g}, "
            f"attraction {source} at a rate of {self.measured_rate or self.imposed_rate:.3g}"
        )


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `project` that do not depend on the data."""

    rate: float | None = None
    radius: float | None = None
    tolerance: float = TOLERANCE
    max_steps: int = MAX_STEPS
    lock: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "lock" and value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} is {value}. Pass a positive number, or leave it out.")


def check_projectable(field: Field, examples: Tensor) -> None:
    """Raise if this field could never be projected, on states like these."""
    if not field.weights:
        raise ValueError("The field has no trainable weights to move. Pass an nn.Module.")
    if field.dtype not in (torch.float32, torch.float64):
        raise ValueError(
            f"The field's weights are {field.dtype}, too coarse to hold a frequency. Keep them "
            'in float32; mixed precision such as "bf16-mixed" does.'
        )
    if kinds := CONSERVATIVE & {type(part).__name__ for part in field.module.modules()}:
        raise ValueError(
            f"The field is torchdyn's {min(kinds)}, which by its form has no attracting cycle. "
            "Use a plain network for a system that settles, or leave the projection out."
        )
    with field.borrowed():
        field.check(examples)


class Projector:
    """Projects onto some tori any number of times, from geometry that is computed once."""

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def __init__(
        self, attractors: Sequence[Attractor], options: Options, keep: Tensor | None = None
    ) -> None:
        self.attractors, self.options = attractors, options
        self.tubes = [
            Tube(one.torus, options.radius or one.radius, one.rate or options.rate, one.forced)
            for one in attractors
        ]
        self.regions = [
            tube if one.transients is None else Basin(tube, *one.transients)
            for one, tube in zip(attractors, self.tubes, strict=True)
        ]
        self.radius = min(tube.radius for tube in self.tubes)
        self.examples = self.tubes[0].here.states[:16] * self.tubes[0].unit
        self.held = self.examples[:0] if keep is None else self._outside(keep)

    def __call__(self, field: Field, stepping: Stepping | None) -> Projection:
        """Project the field, for these steps or else for its exact flow."""
        check_projectable(field, self.examples)
        start, result = field.copy_weights(), None
        try:
            with field.borrowed():
                result = self._project(field, stepping)
        finally:
            if result is None or result.failure:
                field.load_weights(start)
        return result

    def _outside(self, keep: Tensor) -> Tensor:
        states = torch.as_tensor(keep).detach().cpu().double().flatten(0, -2)
        states = states[:: 1 + len(states) // MAX_HELD]
        for tube in self.tubes:
            states = (
                states[tube.torus.distance(states) > 2 * tube.radius] if len(states) else states
            )
        return states

    def _project(self, field: Field, stepping: Stepping | None) -> Projection:
        descent = Descent(field, self.regions, self.held, stepping)
        before = descent.residual()
        measure = partial(follow, field, self.tubes, stepping)
        orbits = self._descend(descent, measure, before)
        if self.options.lock:
            orbits = self._lock(descent, measure, orbits, LOCK_ROUNDS)
            precise = min(one.doubt for one in self.attractors) < SHORT_SIGHT
            if precise and orbits.relative < MAX_DRIFT:
                measure = partial(measure, lengthen=LONGER)
                orbits = self._lock(descent, measure, measure(), LONG_ROUNDS)
        measured = self.attractors[0].rate
        result = Projection(
            failure=None,
            residual_before=before,
            residual=descent.residual(),
            frequency_drift=orbits.relative,
            distance=orbits.distance,
            imposed_rate=None if measured else self.tubes[0].rate,
            measured_rate=measured,
            stepping=stepping,
            steps=descent.steps,
        )
        return replace(result, failure=self._failure(result))

    def _descend(self, descent: Descent, measure: Measure, residual: float) -> Orbits:
        """Descend in the tube, on with more points while orbits leave it, and then in its core."""
        residual = self._run(descent, ROWS, residual)
        orbits, improving = measure(), True
        while improving and not orbits.furthest <= MAX_DISTANCE * self.radius:
            before, residual = residual, self._run(descent, 2 * ROWS, residual, insist=True)
            orbits, improving = measure(), residual < before
        if not CLOSE < orbits.distance <= MAX_DISTANCE * self.radius:
            return orbits
        start, descent.depth = descent.field.copy_weights(), CORE
        self._run(descent, ROWS, descent.residual(), insist=True)
        closer, descent.depth = measure(), 1.0
        # Following a noisy torus more closely can weaken its attraction, and is then undone.
        if closer.distance < CORE_GAIN * orbits.distance and closer.furthest < orbits.furthest:
            return closer
        descent.field.load_weights(start)
        return orbits

    def _run(self, descent: Descent, rows: int, residual: float, insist: bool = False) -> float:
        """Take rounds of steps until the residual is small or stalls; if `insist`, at least one."""
        while math.isfinite(residual) and (insist or residual > self.options.tolerance):
            descent.run(min(ROUND, self.options.max_steps - descent.steps), rows)
            previous, residual, insist = residual, descent.residual(), False
            if residual > STALLED * previous:
                break
        return residual

    def _lock(self, descent: Descent, measure: Measure, orbits: Orbits, rounds: int) -> Orbits:
        """Cancel the measured drift by Broyden's method, along one lever for each frequency."""
        field = descent.field
        if not orbits.relative > LOCKED:
            return orbits
        levers = descent.levers(self.tubes)
        response = torch.eye(len(levers), dtype=torch.float64)
        for _ in range(rounds):
            start = field.copy_weights()
            pulls = -torch.linalg.solve_ex(response, orbits.drift)[0]
            for pull, lever in zip(pulls.tolist(), levers, strict=True):
                for weight, change in zip(field.weights.values(), lever, strict=True):
                    weight.add_(change, alpha=pull)
            moved = measure()
            # A try that overshoots is undone, but still shows how strong the levers are.
            surprise = moved.drift - orbits.drift - response @ pulls
            response += surprise.outer(pulls) / pulls.square().sum()
            if moved.relative < orbits.relative:
                orbits = moved
            else:
                field.load_weights(start)
            if not response.isfinite().all():
                break
            if orbits.relative <= LOCKED:
                break
        return orbits

    def _failure(self, result: Projection) -> str | None:
        if not math.isfinite(result.residual):
            return "it returns NaN or infinity near the torus. Check that training did not diverge"
        remedy = "Use a wider or deeper network, on data whose channels and times are of size 1"
        if not result.distance <= MAX_DISTANCE * self.radius:
            return f"its orbits settle {result.distance:.2g} of the spread off the torus. {remedy}"
        if self.options.lock and not result.frequency_drift <= MAX_DRIFT:
            return f"its frequencies stay off by {result.frequency_drift:.2%}. {remedy}"
        return None


def project(
    field: Any,
    torus: Torus,
    *,
    rate: float | None = None,
    radius: float | None = None,
    step: float | None = None,
    solver: str | None = None,
    forcing: float | Sequence[float] | None = None,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
    keep: Tensor | None = None,
    lock: bool = True,
) -> Projection:
    """Move a field's weights in place until the torus is invariant, attracting and on frequency.

    Each step is the smallest change of the trainable weights that does its part. The result is
    checked on the field's own orbits. If they do not hold the torus, the weights are restored,
    with a `ProjectionWarning`. No gradient, buffer or global random state is touched.

    Args:
        field: A `NeuralODE` or a module, of `x` or of `(t, x)`, on (batch, state).
        torus: The torus, in the field's coordinates and time.
        rate: The rate of attraction to impose, per unit of time. By default it is half the rate
            at which the state typically turns.
        radius: The radius of the tube in which the field is set, in units of the torus's spread.
            By default 0.1; it is narrower where the torus bends sharply.
        step: The size of the fixed steps that the model will run with. The torus is then made
            invariant under those steps, and otherwise under the exact flow.
        solver: Whose steps they are: "euler", "midpoint" or "rk4". By default the NeuralODE's
            own, or else "rk4".
        forcing: The frequency w with which the field depends on time. The torus, and `keep`,
            then have cos wt and sin wt as their last two channels.
        tolerance: The residual at which to stop, as a share of the typical speed. The descent
            also stops when the residual no longer falls.
        max_steps: The most Gauss–Newton steps to take.
        keep: States (..., state) at which the field should stay as it is, such as the training
            data. Those in or near the tube are ignored.
        lock: Whether to end with the frequency lock.

    Raises:
        NoTorusError: If the torus meets itself, so that no field on this state can hold it.
    """
    frequency, stepping = fundamental(forcing), given_stepping(field, step, solver)
    options = Options(rate, radius, tolerance, max_steps, lock)
    projector = Projector([Attractor.of(torus, frequency)], options, keep)
    result = projector(Field(field, frequency), stepping)
    if result.failure:
        warnings.warn(restored(result), ProjectionWarning, stacklevel=2)
    return result


def restored(result: Projection) -> str:
    """The warning for a failed projection."""
    return f"The field could not be made to hold the torus, and is unchanged: {result.failure}."
