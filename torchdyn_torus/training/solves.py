"""How a NeuralODE is solved: seen in the calls of the user's own step, or read from their data."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..constraints.orbits import exact_stepping
from ..data.recordings import Recording
from ..fields import Field, Stepping, is_neural_ode
from ..fields.forcing import split_clock
from ..fields.stepping import given_stepping, solver_of
from ..geometry.torus import Torus
from ..numerics import on_the_users_device

# The latest batches, whose steps decide.
WATCHED = 8
# Steps within this share of each other are one step, rounded differently.
EVEN = 2e-3
# A solver's own error is measured over this many radians of the typical motion, and at most so
# many times of its `t_span`.
RADIANS = 40
MAX_TIMES = 400
# The error per radian that is warned of. It costs a forecast of 50 cycles 0.05 of the spread.
MAX_SLIP = 3e-4


class SolverWatch:
    """Notes the first state and the `t_span` of each solve, between `open` and `close`.

    Nothing is read from a device until it is asked for.

    Attributes:
        calls: Those of the latest batch.
    """

    def __init__(self, node: nn.Module, step: float | None, solver: str | None) -> None:
        self.node, self.given = node, given_stepping(node, step, solver)
        self.calls: list[tuple[Tensor, Tensor]] = []
        self._batches: deque[list[Any]] = deque(maxlen=WATCHED)
        self._solver: Any = None

    @property
    def spans(self) -> list[list[float]]:
        """For each of the latest batches, its first time and its least, mean and greatest step."""
        for batch in self._batches:
            if isinstance(batch[0], Tensor):
                gaps = torch.cat([span.cpu().double().diff() for span in batch])
                batch[:] = map(float, (batch[0][0], gaps.min(), gaps.mean(), gaps.max()))
        return [list(batch) for batch in self._batches]

    @spans.setter
    def spans(self, spans: list[list[float]]) -> None:
        self._batches = deque(map(list, spans), WATCHED)

    @property
    def stepping(self) -> Stepping | None:
        """The steps that were given, or else those that were seen if they were even and forward."""
        if self.given is not None or solver_of(self.node) is None or not (spans := self.spans):
            return self.given
        _, least, mean, greatest = zip(*spans, strict=True)
        return (
            given_stepping(self.node, mean[0], None) if _even(min(least), max(greatest)) else None
        )

    @property
    def backwards(self) -> bool:
        """Whether the field is solved back in time."""
        return any(least < 0 for _, least, *_ in self.spans)

    @property
    def start(self) -> float | None:
        """The time at which solves begin, if that was the same in all batches."""
        starts = {span[0] for span in self.spans}
        return starts.pop() if len(starts) == 1 else None

    @property
    def first_call(self) -> tuple[Tensor, Tensor] | None:
        return next(((without_loss_column(self.node, x), span) for x, span in self.calls), None)

    def open(self) -> None:
        self.close()
        self.calls = []
        if is_neural_ode(self.node) and hasattr(self.node.solver, "sync_device_dtype"):
            # Every way into torchdyn's `odeint` passes here, and no hook sees them all.
            self._solver = self.node.solver
            vars(self._solver)["sync_device_dtype"] = self._note_call

    def close(self) -> None:
        if self._solver is None:
            return
        for name in ("sync_device_dtype", "step"):
            vars(self._solver).pop(name, None)
        self._solver = None
        if self.calls:
            self._batches.append([span for _, span in self.calls])

    def _note_call(self, x: Tensor, t_span: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(x, Tensor):
            self.calls.append((x.detach(), t_span.detach()))
            vars(self._solver)["step"] = self._note_direction
        return type(self._solver).sync_device_dtype(self._solver, x, t_span)

    def _note_direction(self, field: Any, *arguments: Any, **options: Any) -> Any:
        # torchdyn negates a descending `t_span`, and steps a function that negates the field.
        del vars(self._solver)["step"]
        if not isinstance(field, nn.Module):
            self.calls[-1] = self.calls[-1][0], -self.calls[-1][1]
        return self._solver.step(field, *arguments, **options)


def without_loss_column(node: nn.Module, x: Tensor) -> Tensor:
    """States as the field takes them. An `integral_loss` may have put a column before them."""
    has_loss = getattr(node, "integral_loss", None) is not None
    return x[..., 1:] if has_loss and node.sensitivity == "autograd" else x


def sample_step(node: nn.Module, recordings: Sequence[Recording]) -> float | None:
    """The spacing of the samples, if it is even and this is a NeuralODE with fixed steps."""
    if solver_of(node) is None or not recordings:
        return None
    return even_step(torch.cat([recording.times.diff() for recording in recordings]))


def even_step(gaps: Tensor) -> float | None:
    """The mean of these gaps in time, if they are all one forward step."""
    return float(gaps.mean()) if len(gaps) and _even(float(gaps.min()), float(gaps.max())) else None


def _even(least: float, greatest: float) -> bool:
    return 0 < greatest <= (1 + EVEN) * least


def objection(node: Any, field: Field, torus: Torus, gap: float | None) -> str | None:
    """Why the node's solver would lose phase on a field whose exact flow holds this torus, if so.

    `gap` is the mean step of its `t_span`, where that is known.
    """
    kind = getattr(node.solver, "stepping_class", None) if is_neural_ode(node) else None
    if kind == "adaptive":
        slip = _slip(node, field, torus, math.inf)
        cause = f"at atol={node.atol:g} and rtol={node.rtol:g}, wherever t_span is coarse"
        remedy = "Forecast with tolerances near 1e-6, or with several times in each radian."
    elif kind == "fixed" and gap:
        slip = _slip(node, field, torus, gap)
        cause = "at the steps that it trains with, which could not be allowed for"
        remedy = 'Forecast with finer steps, or train with even "euler", "midpoint" or "rk4" ones.'
    else:
        return None
    if slip <= MAX_SLIP:
        return None
    return (
        f"The field holds the torus, but its {type(node.solver).__name__} solver errs by "
        f"{math.tau * slip:.2g} of the spread in each cycle {cause}. {remedy}"
    )


def _slip(node: Any, field: Field, torus: Torus, gap: float) -> float:
    """How far the NeuralODE's own orbit ends from the exact one, for each radian on the way."""
    duration = min(RADIANS / torus.speed, MAX_TIMES * gap)
    count = math.ceil(duration / exact_stepping(torus).size)
    with field.borrowed():
        start = exact = field.native(torus(torch.zeros(1, torus.dim)))
        for _ in range(count):
            exact = field.advance(exact, Stepping("rk4", duration / count))
        times = torch.linspace(0, duration, 2 + int(duration / gap)).to(start)
        if field.forcing is not None:
            start, origin = split_clock(start, field.forcing)
            times = times + origin
        start = start.reshape(1, *(field.state_shape or [-1]))
        with on_the_users_device(), torch.enable_grad():
            # A bare `ODEProblem` has no `trajectory`.
            solve = getattr(node, "trajectory", lambda *arguments: node.odeint(*arguments)[1])
            end = solve(start, times)[-1].detach().flatten()
    residual = (end - exact[0, : len(end)]).cpu() / torus.unit[: len(end)]
    return float(residual.norm()) / (duration * torus.speed)
