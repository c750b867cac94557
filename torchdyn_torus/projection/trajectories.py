"""Recordings as a field's solver meets them: nodes in time, and one step from each to the next."""

import math

import torch
from torch import Tensor

from ..data.nodes import Nodes, Standardised
from ..data.recordings import Recording
from ..errors import NoTorusError
from ..fields import Field, Stepping
from ..fields.stepping import advance

# The exact flow is followed in Runge–Kutta steps of at most so many radians of the typical motion,
# and at most this share of the field's shortest time scale, though never under `NARROWEST`.
WIDEST = 0.2
REACH = 0.5
NARROWEST = 0.02
# Gaps that exceed the user's step by less than this share are that step, rounded.
ROUNDING = 0.01
# The most channels, the most values that are used, and the most entries in their steps' Jacobians.
MAX_CHANNELS = 256
MAX_VALUES = 48_000
MAX_ENTRIES = 2**23
# The offset of central differences, in spreads. It suits float32 as well as float64.
NUDGE = 5e-3
# Forecasts are scored over this many radians, a usual window of training.
WINDOW = math.pi


class Trajectories:
    """Standardised states at nodes, with time in radians of the typical motion.

    Attributes:
        left: The nodes from which a step leads to the next one.
        gaps: The lengths of those steps, (steps, 1).
        solver: Whose steps they are.
    """

    def __init__(self, field: Field, series: list[Recording], stepping: Stepping | None) -> None:
        size = series[0].states.shape[1]
        if size > MAX_CHANNELS:
            raise NoTorusError(f"The state has {size} channels, and the limit is {MAX_CHANNELS}.")
        most = min(MAX_VALUES // size, MAX_ENTRIES // size**2)
        # An even choice among the series, whatever order they came in.
        series = sorted(series, key=lambda one: float(one.states[0].nansum()))
        series = series[:: math.ceil(sum(len(one.times) for one in series) / most)]
        self.data = Standardised.of(series)
        self.solver, self._lagged = "rk4", False
        self._place(WIDEST, most)
        widest = min(max(REACH / self._stiffness(field), NARROWEST), WIDEST)
        if stepping is not None:
            own = (1 + ROUNDING) * stepping.size * self.data.rate
            # Runge–Kutta steps finer than ours follow the exact flow too.
            if stepping.solver != "rk4" or (stepping.lagged and field.forcing) or own > widest:
                widest, self.solver, self._lagged = own, stepping.solver, stepping.lagged
        if widest != WIDEST:
            self._place(widest, most)

    @property
    def middle(self) -> float:
        """The share of a step at which the solver reads the field most."""
        return 0.0 if self.solver == "euler" else 0.5

    def velocities(self, field: Field, times: Tensor, x: Tensor) -> Tensor:
        """The field at these standardised states, and these times of the data's own clock."""
        data = self.data
        times = times % (math.tau / field.forcing) if field.forcing else times
        values = field.at(field.native(times), field.native(data.center + data.scale * x))
        return values.cpu().double() / (data.scale * data.rate)

    def step(self, field: Field, nodes: Tensor, x: Tensor) -> Tensor:
        """The states x at these nodes, carried to the next ones."""
        gaps = (self.nodes.times[nodes + 1] - self.nodes.times[nodes])[:, None]

        def velocity(share: float, y: Tensor) -> Tensor:
            return self.velocities(field, self.clock(nodes, share), y)

        return advance(velocity, x, gaps, self.solver, self._lagged)

    def clock(self, nodes: Tensor, share: float) -> Tensor:
        """The data's own times, this share of the way from these nodes to the next."""
        times = self.nodes.times[nodes].lerp(self.nodes.times[nodes + 1], share)
        return self.nodes.origins[nodes] + times / self.data.rate

    def slopes(self, field: Field, times: Tensor, x: Tensor) -> Tensor:
        """Df, by differences, since a field that differentiates may cut its argument's graph."""
        columns = [
            self.velocities(field, times, x + shift) - self.velocities(field, times, x - shift)
            for shift in NUDGE * torch.eye(x.shape[1], dtype=torch.float64)
        ]
        return torch.stack(columns, 2) / (2 * NUDGE)

    def forecast_error(self, field: Field) -> float:
        """The root mean square error of short forecasts from the data's own states, in spreads."""
        rows, present = self.nodes.pieces(WINDOW)
        values, weights = self.nodes.values, self.nodes.weights
        x, squares, total = values[rows[:, 0]], 0.0, 0.0
        for nodes, going in zip(rows.T[1:], present.T[1:], strict=True):
            nodes = nodes[going]
            x[going] = self.step(field, nodes - 1, x[going])
            squares += float((weights[nodes] * (x[going] - values[nodes]).square()).sum())
            total += float(weights[nodes].sum())
        return math.sqrt(squares / total) if total else math.nan

    def _place(self, widest: float, most: int) -> None:
        self.nodes = Nodes.of(self.data, widest, most)
        self.left = (self.nodes.stretch_index.diff() == 0).nonzero()[:, 0]
        self.gaps = self.nodes.times.diff()[self.left, None]

    def _stiffness(self, field: Field) -> float:
        """The fastest rate of the field at all but a few of the data's states."""
        some = self.left[:: 1 + len(self.left) // 64]
        slopes = self.slopes(field, self.clock(some, 0), self.nodes.values[some])
        rates = torch.linalg.eigvals(slopes.nan_to_num(0, 0, 0)).abs().amax(1)
        return max(float(rates.quantile(0.95)), 1.0)
