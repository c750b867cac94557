"""Learns how a NeuralODE is solved, from the calls that the user's own training step makes."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..constraints.orbits import exact_stepping
from ..fields.adapter import Field, is_neural_ode
from ..fields.forcing import split_clock
from ..fields.stepping import Stepping, given_stepping, solver_of
from ..geometry.torus import Torus

# The steps of so many first batches decide. Each costs a device one synchronisation.
WATCHED = 8
# Steps within this share of each other are one step, rounded differently.
EVEN = 2e-3
# A solver's own error is measured over this many radians of the typical motion. At this error per
# radian it costs a forecast of 50 cycles about 0.05 of the spread.
RADIANS = 40
MAX_SLIP = 3e-4
MAX_TIMES = 400


class SolverWatch:
    """Notes the first state and the `t_span` of each solve, between `open` and `close`.

    Attributes:
        calls: Those of the latest batch that was watched.
        spans: For each batch that was watched, its first time and then the least, the mean and the
            greatest of its steps.
    """

    def __init__(self, node: nn.Module, step: float | None, solver: str | None) -> None:
        self.node, self.given = node, given_stepping(node, step, solver)
        self.calls: list[tuple[Tensor, Tensor]] = []
        self.spans: list[list[float]] = []
        self._solver: Any = None

    @property
    def stepping(self) -> Stepping | None:
        """The steps that were given, or else those that were seen if they were even."""
        solver = solver_of(self.node)
        if self.given is not None or solver is None or not self.spans:
            return self.given
        _, least, mean, greatest = zip(*self.spans, strict=True)
        return Stepping(solver, mean[0]) if max(greatest) <= (1 + EVEN) * min(least) else None

    @property
    def start(self) -> float | None:
        """The time at which solves begin, if that was the same in all batches."""
        starts = {span[0] for span in self.spans}
        return starts.pop() if len(starts) == 1 else None

    @property
    def first_call(self) -> tuple[Tensor, Tensor] | None:
        return next(((without_loss_column(self.node, x), span) for x, span in self.calls), None)

    def open(self, anyway: bool = False) -> None:
        if is_neural_ode(self.node) and (anyway or len(self.spans) < WATCHED):
            # Every way into torchdyn's `odeint` passes here, and no hook sees them all.
            self.calls, self._solver = [], self.node.solver
            vars(self._solver)["sync_device_dtype"] = self._note

    def close(self) -> None:
        if self._solver is None:
            return
        vars(self._solver).pop("sync_device_dtype", None)
        self._solver = None
        if self.calls and len(self.spans) < WATCHED:
            gaps = torch.cat([span.cpu().double().diff() for _, span in self.calls])
            self.spans.append(
                [float(v) for v in (self.calls[0][1][0], gaps.min(), gaps.mean(), gaps.max())]
            )

    def objection(self, torus: Torus, forcing: float | None) -> str | None:
        """Why the solver would lose phase on a field whose exact flow holds this torus, if so."""
        node: Any = self.node
        if self.stepping is not None or not self.spans:
            return None
        if node.solver.stepping_class == "adaptive":
            slip = _slip(node, torus, forcing, math.inf)
            cause = f"at atol={node.atol:g} and rtol={node.rtol:g}, wherever t_span is coarse"
            remedy = "Forecast with tolerances near 1e-6, or with several times in each radian."
        else:
            slip = _slip(node, torus, forcing, self.spans[0][2])
            cause = "at the steps that it trains with, which could not be allowed for"
            remedy = (
                'Forecast with finer steps, or train with even "euler", "midpoint" or "rk4" ones.'
            )
        if slip <= MAX_SLIP:
            return None
        return (
            f"The field holds the torus, but its {type(node.solver).__name__} solver errs by "
            f"{math.tau * slip:.2g} of the spread in each cycle {cause}. {remedy}"
        )

    def _note(self, x: Tensor, t_span: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(x, Tensor):
            self.calls.append((x.detach(), t_span.detach()))
        return type(self._solver).sync_device_dtype(self._solver, x, t_span)


def without_loss_column(node: nn.Module, x: Tensor) -> Tensor:
    """States as the field takes them. An `integral_loss` may have put a column before them."""
    has_loss = getattr(node, "integral_loss", None) is not None
    return x[..., 1:] if has_loss and node.sensitivity == "autograd" else x


def _slip(node: Any, torus: Torus, forcing: float | None, gap: float) -> float:
    """How far the NeuralODE's own orbit ends from the exact one, for each radian on the way."""
    field, duration = Field(node, forcing), min(RADIANS / torus.speed, MAX_TIMES * gap)
    count = math.ceil(duration / exact_stepping(torus).size)
    with field.borrowed():
        start = exact = torus(torch.zeros(1, torus.dim)).to(field.device, field.dtype)
        for _ in range(count):
            exact = field.advance(exact, Stepping("rk4", duration / count))
        times = torch.linspace(0, duration, 2 + int(duration / gap)).to(start)
        if forcing is not None:
            start, origin = split_clock(start, forcing)
            times = times + origin
        end = node.trajectory(start, times)[-1, 0]
    miss = (end - exact[0, : len(end)]).cpu() / torus.unit[: len(end)]
    return float(miss.norm()) / (duration * torus.speed)
