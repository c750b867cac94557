"""`regularize` and `Regularizer`: give a field the dynamics of its data, with no Trainer."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from torch import nn

from ..data.recordings import Recording
from ..errors import NoTorusError, SolverWarning
from ..fields import Field, Stepping, Weights
from ..fields.stepping import given_stepping
from ..fields.structure import structure
from ..fitting.fit import TorusFit
from ..geometry.torus import Torus
from ..models.dynamics import Dynamics
from ..numerics import full_precision
from ..projection.projector import Projector, check_adjustable, check_can_attract
from ..projection.refinement import refine
from ..projection.report import Projection
from ..projection.trajectories import Trajectories
from . import guard, notices, solves
from .processes import Processes
from .settings import Settings
from .weights import ProjectedWeights, loaded, read, same, write

# By default projected weights serve for this many steps, or this share of the steps so far if
# that is more. So projecting costs a shrinking part of a long run.
EVERY = 200
EVERY_SHARE = 0.25


def regularize(
    field: nn.Module,
    t: Any = None,
    x: Any = None,
    *,
    torus: Torus | None = None,
    objective: guard.Objective | None = None,
    **options: Any,
) -> Projection:
    """Give a trained field the dynamics of its data, in place.

    A plain network is projected onto the data's torus, with any transients and further
    attractors. A field with physics in it is refined on the data instead, and keeps its own
    behaviour elsewhere. New weights that fit the data clearly worse than the trained ones are not
    kept. Where nothing can be done, one warning says why.

    Args:
        field: A `NeuralODE` or a module, of `x` or of `(t, x)`.
        t: The times of the recordings, as for `fit_torus`, in the solver's unit of time.
        x: All the training recordings, as for `fit_torus`, in the coordinates that the solver sees.
        torus: A torus to use in place of `t` and `x`.
        objective: Your training loss, as a function of no arguments, to judge the new weights by.
            By default they are judged by short forecasts of the recordings.
        options: Any of the keywords below.
        rate: A positive rate imposes attraction on any field, and 0 on none. By default it is
            imposed on a plain network, at half the rate at which the state typically turns.
        forcing: The frequency with which the field depends on time, in radians per unit of time.
            `t` must then be the times that the field sees.
        step, solver: The fixed steps that the model runs with, as for `project`. A NeuralODE with
            a fixed-step solver is taken to step from sample to sample, if those are evenly spaced.
            Otherwise the exact flow is meant.
        dim, frequencies, sigma, shared_clock: See `fit_torus`.
        radius, tolerance, max_steps, state_shape: See `project`. The radius grows with the data's
            noise, and the shape is by default that of the states in `x`.

    Returns:
        What was done, or why nothing was.
    """
    return Regularizer(field, t, x, torus=torus, objective=objective, **options).finish()


class Regularizer:
    """Keeps regularised weights beside those that your own loop trains.

    The data is identified once. Validate and save under `applied`, and call `finish` at the end.
    The final weights are those of `regularize`, however often you looked.

    Args:
        field, t, x, torus, objective, options: As for `regularize`.
        every: For how many steps `applied(step)` may reuse one projection. By default 200, or a
            quarter of the steps so far if that is more.

    Attributes:
        active: Whether there is anything to do. It is False after standing down.
        projection: What the latest projection or refinement reached, or None before the first.
    """

    def __init__(
        self,
        field: nn.Module,
        t: Any = None,
        x: Any = None,
        *,
        torus: Torus | None = None,
        objective: guard.Objective | None = None,
        **options: Any,
    ) -> None:
        self.settings = Settings(**options)
        self.weights, self.processes = ProjectedWeights(field), Processes()
        self.projection: Projection | None = None
        self._objective, self._notices = objective, notices.Notices()
        self._projected_at: int | None = None
        if isinstance(t, Dynamics):
            self.adopt(t)
            return
        if (t is None) != (x is None) or (x is None) == (torus is None):
            raise ValueError("Pass either the recordings, as t and x, or a torus.")
        # A field with physics in it needs no torus, so none is sought for it.
        self.adopt(Dynamics() if x is None else Dynamics.of_recordings(t, x, self.settings.sigma))
        if not self.active:
            self.adopt(self.settings.dynamics(t, x, torus))

    @property
    def fit(self) -> TorusFit | None:
        """The fit of the main torus. None without one, or where it was given or has transients."""
        return self.dynamics.fit

    @property
    def tori(self) -> list[Torus]:
        """The main torus, and one for each further attractor."""
        return self.dynamics.tori

    @property
    def torus(self) -> Torus | None:
        """The main torus, in the field's own state. None is sought for a field with physics."""
        return next(iter(self.tori), None)

    @contextmanager
    def applied(self, step: int | None = None) -> Iterator[None]:
        """In which the field holds regularised weights. Afterwards it has the live ones again.

        Args:
            step: The number of training steps so far. With it a recent projection is reused, and
                without it any change of the weights leads to a new one.
        """
        shown = self.weights.shown
        self.update(step, fresh=step is None)
        self.weights.show()
        try:
            yield
        finally:
            if not shown:
                self.weights.hide()

    def finish(self, step: int | None = None) -> Projection:
        """Leave the regularised weights in the field, and return what they reached."""
        self.update(step, fresh=True)
        self.weights.keep()
        report = self.projection or Projection(self.dynamics.reason or "There was no data.")
        if report.succeeded and report.method == "projection":
            with full_precision():
                objection = self._solver_objection()
            if objection:
                warnings.warn(objection, SolverWarning, stacklevel=2)
        return report

    @property
    def stepping(self) -> Stepping | None:
        """The steps that the field is solved with, or None for the exact flow."""
        node, settings = self.weights.node, self.settings
        step = settings.step or solves.sample_step(node, self.dynamics.recordings)
        return given_stepping(node, step, settings.solver)

    @full_precision()
    def adopt(self, dynamics: Dynamics) -> None:
        """Decide what these dynamics can give the field, or stand down."""
        self.dynamics, self.active = dynamics, False
        self.weights.source = self._projected_at = None
        self._projector: Projector | None = None
        self._structure: str | None = None
        if dynamics.attractors or dynamics.recordings:
            self._examples = dynamics.examples(self.settings.fundamental)
            # Data on no torus is the first cause to name, if the field cannot take it either.
            with suppress(ValueError) if dynamics.reason else nullcontext():
                field = self._field()
                self._structure = None if self.settings.rate else structure(field, self._examples)
                self.active = bool(dynamics.attractors or self._structure)
        if self.active and self._structure is None and not self._forbids_attraction():
            check_can_attract(self._field())
            options = self.settings.projecting
            self._projector = Projector(dynamics.attractors, options, dynamics.keep)
        if not self.active and dynamics.reason is not None:
            self._notices.stand_down(dynamics.reason)

    def update(self, step: int | None, fresh: bool) -> None:
        """Regularise the live weights, unless that was done recently or, if `fresh`, to these."""
        if not (self.active and self.processes.any(fresh or self._is_due(step))):
            return
        weights = self.weights
        live, shown = weights.live(), weights.shown
        if self.processes.first(lambda: same(live, weights.source)):
            return
        weights.hide()
        self.projection, weights.projected = self._guarded(live)
        weights.source, self._projected_at = live, step
        self._announce(self.projection, step)
        if shown:
            weights.show()

    def _is_due(self, step: int | None) -> bool:
        if step is None or (last := self._projected_at) is None or self.weights.outgrown:
            return True
        return step - last >= (self.settings.every or max(EVERY, EVERY_SHARE * last))

    def _field(self) -> Field:
        """The field as it now is, once it is checked."""
        shape = self.settings.state_shape or self.dynamics.state_shape
        field = Field(self.weights.node, self.settings.fundamental, shape)
        check_adjustable(field, self._examples)
        return field

    def _why_refined(self) -> str | None:
        """Why the field is not to be projected, if it is not."""
        if self._structure:
            return f"it has {self._structure}. Pass a positive rate= to impose one"
        return "rate is 0" if self._forbids_attraction() else None

    def _forbids_attraction(self) -> bool:
        return self.settings.rate == 0 and not all(one.rate for one in self.dynamics.attractors)

    def _guarded(self, live: Weights) -> tuple[Projection, Weights | None]:
        """The first method whose weights are not clearly worse than the live ones."""
        rejected: list[Projection] = []
        for method in (self._refine,) if self._why_refined() else (self._project, self._refine):
            report, new = self._attempt(method, live)
            if new is None and not rejected:
                return report, None
            if new is None or (rejected and not report.steps):
                break
            if (losses := self._losses(live, new)) is not None:
                report = replace(report, loss_before=losses.before, loss=losses.after)
            if losses is None or not losses.clearly_worse:
                return report, new
            rejected.append(report)
        return replace(rejected[0], failure=notices.rejection(rejected)), None

    def _attempt(
        self, method: Callable[[], Projection], live: Weights
    ) -> tuple[Projection, Weights | None]:
        def attempt() -> tuple[Projection, Weights | None]:
            with full_precision(), loaded(live, self.weights.node):
                report = method()
                return report, read(self.weights.node) if report.succeeded else None

        return self.processes.first(attempt)

    def _project(self) -> Projection:
        assert self._projector is not None
        return self._projector(self._field(), self.stepping)

    def _refine(self) -> Projection:
        steps = self.settings.max_steps
        return refine(self._field(), self._series(), self._examples, self.stepping, steps)

    @full_precision()
    def _series(self) -> list[Recording]:
        step = stepping.size if (stepping := self.stepping) else None
        return self.dynamics.series(self.settings.fundamental, self.settings.shared_clock, step)

    def _losses(self, live: Weights, new: Weights) -> guard.Losses | None:
        node = self.weights.node
        if self._objective is not None:
            return guard.compare(self._objective, node, node, live, new)
        return self._forecast_losses(live, new, self._series())

    def _forecast_losses(
        self, live: Weights, new: Weights, series: list[Recording]
    ) -> guard.Losses | None:
        """The mean square errors of short forecasts of these series, unless they allow none."""
        field, node = self._field(), self.weights.node
        with suppress(NoTorusError), field.borrowed(), loaded(new, node):
            data = Trajectories(field, series, self.stepping)
            after = data.forecast_error(field)
            write(live, node)
            return guard.Losses(data.forecast_error(field) ** 2, after**2)
        return None

    def _announce(self, report: Projection, step: int | None) -> None:
        self._notices.complain(report, step)
        if report.succeeded and report.method == "refinement":
            reason = self._why_refined() or "a projection fits the training data clearly worse"
            self._notices.inform(notices.REFINED, reason=reason)
        elif report.succeeded and report.imposed_rate and self.settings.rate is None:
            self._notices.inform(notices.IMPOSED, rate=report.imposed_rate)

    def _solver_objection(self, gap: float | None = None) -> str | None:
        if self.stepping is not None or self.torus is None:
            return None
        return solves.objection(self.weights.node, self._field(), self.torus, gap)
