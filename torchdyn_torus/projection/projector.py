"""`project`: make a torus an attracting invariant set of a network, on frequency."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import ProjectionWarning
from ..fields import Field
from ..fields.forcing import CLOCK, fundamental
from ..fields.stepping import Stepping, given_stepping
from ..geometry.torus import Torus
from ..models.attractor import Attractor
from ..numerics import full_precision
from .attempt import MANY, MAX_DISTANCE, Attempt
from .report import Projection
from .targets import Targets
from .units import standard_units

TOLERANCE = 5e-3
MAX_STEPS = 600
# The residual on the torus is lowered to this many tolerances. For a fitted torus it goes on to
# this many times the frequencies' relative error, where it adds little to a forecast's error.
SHARP = 2
SHARP_ERRORS = 5
# The most states that `keep` contributes.
MAX_HELD = 20_000
# The most rounds of the frequency lock. It ends sooner at a relative drift of `LOCKED`, or of
# `LOCKED_ERRORS` times the error of a fitted torus's frequencies.
LOCK_ROUNDS = 8
LOCKED = 3e-7
LOCKED_ERRORS = 0.01
# Orbits of a few turns misjudge the drift by up to `SHORT_SIGHT`, unless they stay `CLOSE` to the
# torus.
SHORT_SIGHT = 5e-5
CLOSE = 5e-4
# Where the frequencies are known better than that, a second lock follows: how many times as long
# its orbits are, its most rounds, and the drift at which it ends.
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


def check_adjustable(field: Field, examples: Tensor) -> None:
    """Raise if this field's weights could never be moved, on states like these."""
    if not field.weights:
        raise ValueError("The field has no trainable weights to move. Pass an nn.Module.")
    if field.dtype not in (torch.float32, torch.float64):
        raise ValueError(
            f"The field's weights are {field.dtype}, too coarse to hold a frequency. Keep them "
            'in float32; mixed precision such as "bf16-mixed" does.'
        )
    with field.borrowed():
        field.check(examples)


def check_can_attract(field: Field) -> None:
    if kinds := CONSERVATIVE & {type(part).__name__ for part in field.module.modules()}:
        raise ValueError(
            f"The field is torchdyn's {min(kinds)}, which by its form has no attracting cycle. "
            "Use regularize or TorusRegularizer without a rate, which refine it on the data."
        )


class Projector:
    """Projects onto some attractors any number of times, from geometry that is computed once.

    Attributes:
        held: The states of `keep` that are away from the attractors.
    """

    @torch.no_grad()
    @full_precision()
    def __init__(
        self, attractors: Sequence[Attractor], options: Options, keep: Tensor | None = None
    ) -> None:
        self.options = options
        self.constraints = [one.constraint(options.rate, options.radius) for one in attractors]
        self.radius = min(one.radius for one in self.constraints)
        self.examples = self.constraints[0].draw(64, torch.Generator().manual_seed(0), 0, None)[0]
        self.held = self.examples[:0] if keep is None else self._outside(keep)

    def __call__(self, field: Field, stepping: Stepping | None) -> Projection:
        """Project the field, for these steps or else for its exact flow."""
        check_can_attract(field)
        check_adjustable(field, self.examples[:16])
        start, result = field.copy_weights(), None
        try:
            with field.borrowed():
                result = self._project(field, stepping)
        finally:
            if result is None or result.failure:
                field.load_weights(start)
        return result

    def _outside(self, keep: Tensor) -> Tensor:
        states = torch.as_tensor(keep).detach().cpu().double().reshape(-1, self.examples.shape[1])
        states = states[:: 1 + len(states) // MAX_HELD]
        for one in self.constraints:
            states = states[one.distance(states) > 2 * one.radius] if len(states) else states
        return states

    def _project(self, field: Field, stepping: Stepping | None) -> Projection:
        options, targets = self.options, Targets(field, self.constraints, self.held, stepping)
        main, probes, before = self.constraints[0], field.native(self.examples), targets.residual()
        velocities = field(probes)
        error = min(one.frequency_error for one in self.constraints)
        goal = min(SHARP * options.tolerance, SHARP_ERRORS * error or math.inf)
        with standard_units(field, probes, targets.unit * targets.speed / len(main.unit) ** 0.5):
            attempt = Attempt(targets, options.max_steps)
            attempt.shape(targets.residual(), options.tolerance, goal)
            if options.lock:
                attempt.lock(max(LOCKED, LOCKED_ERRORS * error), LOCK_ROUNDS)
                orbits = attempt.orbits
                if error < SHORT_SIGHT and orbits.distance > CLOSE and orbits.relative < MAX_DRIFT:
                    attempt.lock(LONG_LOCKED, LONG_ROUNDS, LONGER)
        result = Projection(
            method="projection",
            residual_before=before,
            residual=targets.residual(),
            frequency_drift=attempt.orbits.relative,
            distance=attempt.orbits.distance,
            imposed_rate=main.rate if main.imposed else None,
            measured_rate=None if main.imposed else main.rate,
            stepping=stepping,
            steps=attempt.steps,
            reached_rate=attempt.rates[0],
        )
        fixed = (field(probes) == velocities).all(0)
        remedy = self._remedy(attempt.steps, fixed[:-CLOCK] if field.forcing else fixed)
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
        for one, rate in zip(self.constraints, rates, strict=True):
            if rate < WEAK * one.rate:
                return (
                    f"its slowest direction attracts at a rate of {rate:.2g}, where "
                    f"{one.rate:.2g} was asked. {remedy}"
                )
        return None

    def _remedy(self, steps: int, fixed: Tensor) -> str:
        """What may help. `fixed` marks the channels whose velocity the attempt left as it was."""
        main, channels = self.constraints[0], fixed.nonzero().flatten().tolist()
        remedy = "Use a wider or deeper network"
        if channels and not fixed.all():
            remedy = (
                f"No trainable weight acts on the velocity of channels {channels}. Let the "
                "network give that too"
            )
        elif main.directions >= MANY:
            remedy = (
                f"Each of the {main.directions} directions off the torus takes up a unit of every "
                f"layer, and its shape takes more. {remedy}. Start with layers of at least "
                f"{2 * len(main.unit)} units, or reduce the channels"
            )
        if self.options.rate is not None:
            remedy += ", or ask for a lower rate"
        if steps == self.options.max_steps:
            remedy += f". It used all of max_steps={steps}, so more steps may help too"
        return remedy


@full_precision()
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
    state_shape: Sequence[int] = (),
) -> Projection:
    """Move a field's weights in place until the torus is invariant, attracting and on frequency.

    It imposes attraction on any field, and knows no data. After training on data, use `regularize`.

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
        state_shape: The shape in which the field takes one state, if that has several axes. The
            torus holds such states flattened.

    Raises:
        NoTorusError: If the torus meets itself, so that no field on this state can hold it.
    """
    frequency, stepping = fundamental(forcing), given_stepping(field, step, solver)
    options = Options(rate, radius, tolerance, max_steps, lock)
    projector = Projector([Attractor.of(torus, frequency)], options, keep)
    result = projector(Field(field, frequency, state_shape), stepping)
    if message := result.complaint:
        warnings.warn(message, ProjectionWarning, stacklevel=3)
    return result
