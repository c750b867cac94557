"""`project`: make a torus an attracting invariant set of a network, on frequency."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..constraints.basin import Basin
from ..constraints.tube import Tube
from ..errors import ProjectionWarning
from ..fields.adapter import Field
from ..fields.forcing import CLOCK, fundamental
from ..fields.stepping import Stepping, given_stepping
from ..geometry.torus import Torus
from ..models.attractor import Attractor
from .attempt import MANY, MAX_DISTANCE, Attempt
from .targets import Targets

TOLERANCE = 5e-3
MAX_STEPS = 600
# The miss on the torus is lowered to this many tolerances. For a fitted torus it goes on to this
# many times the relative error of its frequencies, where it adds little to that of a forecast.
SHARP = 2
SHARP_DOUBTS = 5
# The most states that `keep` contributes.
MAX_HELD = 20_000
# Rounds of the frequency lock. It is done at this relative drift, or at this share of the error of
# a fitted torus's frequencies.
LOCK_ROUNDS = 8
LOCKED = 3e-7
LOCKED_DOUBTS = 0.01
# Orbits of a few turns misjudge the drift by up to this much, unless they stay this close to the
# torus. Where its frequencies are known better, the lock ends with a few rounds on orbits that are
# this many times as long. Those rounds are dear, and stop sooner.
SHORT_SIGHT = 5e-5
CLOSE = 5e-4
LONGER = 8
LONG_ROUNDS = 2
LONG_LOCKED = 3e-6
# A projection has failed if its orbits drift by more than this.
MAX_DRIFT = 1e-3
# Attraction under this share of the rate is reported. A second-order field reaches a half at best.
WEAK = 1 / 3

# torchdyn's fields that conserve an energy, or only descend one.
CONSERVATIVE = {"HNN", "LNN", "GNF", "ConservativeLinearSNF"}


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
        steps: The number of Gauss–Newton steps, or of cheaper ones that take as long.
        reached_rate: The rate at which the projected field's own slowest direction attracts.
        weakness: What to do if that is under a third of what was asked, and otherwise None.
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
    reached_rate: float = math.nan
    weakness: str | None = None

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
            f"attraction {source} at a rate of {self.measured_rate or self.imposed_rate:.3g}\n"
            f"  the field's slowest direction attracts at {self.reached_rate:.2g}"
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
        options, targets = self.options, Targets(field, self.regions, self.held, stepping)
        attempt, before = Attempt(targets, self.tubes, options.max_steps), targets.residual()
        probes = targets.native(self.examples)
        velocities = field(probes)
        doubt = min(one.doubt for one in self.attractors)
        goal = min(SHARP * options.tolerance, SHARP_DOUBTS * doubt or math.inf)
        attempt.shape(before, options.tolerance, goal)
        if options.lock:
            attempt.lock(max(LOCKED, LOCKED_DOUBTS * doubt), LOCK_ROUNDS)
            orbits = attempt.orbits
            if doubt < SHORT_SIGHT and orbits.distance > CLOSE and orbits.relative < MAX_DRIFT:
                attempt.lock(LONG_LOCKED, LONG_ROUNDS, LONGER)
        measured = self.attractors[0].rate
        result = Projection(
            failure=None,
            residual_before=before,
            residual=targets.residual(),
            frequency_drift=attempt.orbits.relative,
            distance=attempt.orbits.distance,
            imposed_rate=None if measured else self.tubes[0].rate,
            measured_rate=measured,
            stepping=stepping,
            steps=attempt.steps,
            reached_rate=attempt.rates[0],
        )
        remedy = self._remedy(attempt.steps, fixed=(field(probes) == velocities).all(0))
        if failure := self._failure(result, remedy):
            return replace(result, failure=failure)
        return replace(result, weakness=self._weakness(attempt.rates, remedy))

    def _failure(self, result: Projection, remedy: str) -> str | None:
        if not math.isfinite(result.residual):
            return "it returns NaN or infinity near the torus. Check that training did not diverge"
        if not result.distance <= MAX_DISTANCE * self.radius:
            return f"its orbits settle {result.distance:.2g} of the spread off the torus. {remedy}"
        if self.options.lock and not result.frequency_drift <= MAX_DRIFT:
            return f"its frequencies stay off by {result.frequency_drift:.2%}. {remedy}"
        return None

    def _weakness(self, rates: list[float], remedy: str) -> str | None:
        for tube, rate in zip(self.tubes, rates, strict=True):
            if rate < WEAK * tube.rate:
                return (
                    f"its slowest direction attracts at a rate of {rate:.2g}, where "
                    f"{tube.rate:.2g} was asked. {remedy}"
                )
        return None

    def _remedy(self, steps: int, fixed: Tensor) -> str:
        """What may help. `fixed` marks the channels whose velocity the attempt left as it was."""
        tube = self.tubes[0]
        channels = fixed[: -CLOCK if tube.forced else None].nonzero().flatten().tolist()
        remedy = "Use a wider or deeper network, on data whose channels and times are of size 1"
        if channels and not fixed.all():
            remedy = (
                f"No trainable weight acts on the velocity of channels {channels}. Let the "
                "network give that too"
            )
        elif tube.directions >= MANY:
            remedy = (
                f"Each of the {tube.directions} directions off the torus takes up a unit of every "
                f"layer, and its shape takes more. {remedy}. Start with layers of at least "
                f"{2 * len(tube.unit)} units, or reduce the channels"
            )
        if self.options.rate is not None:
            remedy += ", or ask for a lower rate"
        if steps == self.options.max_steps:
            remedy += f". It used all of max_steps={steps}, so more steps may help too"
        return remedy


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

    The result is checked on the field's own orbits. If they do not hold the torus, the weights are
    restored, with a `ProjectionWarning`. If they hold it but attract at under a third of the rate,
    the warning says so and the weights stay. No gradient, buffer or global random state is touched.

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
            also stops when the residual no longer falls. On the torus itself it then goes on to
            twice the tolerance, so a lower one gives more exact forecasts.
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
    if message := complaint(result):
        warnings.warn(message, ProjectionWarning, stacklevel=2)
    return result


def complaint(result: Projection) -> str | None:
    """The warning for a projection that failed or fell short, if it did."""
    if result.failure:
        return f"The field could not be made to hold the torus, and is unchanged: {result.failure}."
    return result.weakness and f"The field holds the torus, but {result.weakness}."
