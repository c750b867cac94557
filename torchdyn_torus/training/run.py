"""A `Regularizer` that follows a training run batch by batch, and can resume one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..data import overlaps
from ..data.recordings import Recording
from ..fields import Field, Stepping, Weights
from ..geometry.torus import Torus
from ..models.attractor import Attractor
from ..models.dynamics import Dynamics
from ..models.identification import as_arguments, identify
from ..numerics import full_precision
from ..projection.projector import Projector, check_adjustable
from ..projection.report import Projection
from . import guard, notices
from .batches import Batches
from .collection import Collection, Select, batch_size
from .encoder import Latent
from .loss_term import LossTerm
from .processes import Processes
from .regularizer import Regularizer
from .settings import Settings
from .solves import SolverWatch
from .weights import ProjectedWeights, read, same, write

# The version of `state_dict`'s format.
FORMAT = 3
METRICS = ("torus/residual", "torus/residual_before")
# Batches are collected again once they have grown to this many times their size, as under a
# curriculum whose first windows are too short to show the torus.
GROWTH = 2


@dataclass(frozen=True)
class Plan:
    """What the callback was asked to do. It is described under `TorusRegularizer`.

    Attributes:
        dynamics: Those of the given data or torus, or None if the data is to be collected.
    """

    settings: Settings
    dynamics: Dynamics | None
    select: Select | None
    latent: Latent | None
    loss: Mapping[str, Any] | None
    projects: bool


class Run(Regularizer):
    """Adds what only a run can show: its solver's steps, its batches and its other processes.

    Args:
        model: All that is trained.
        node: Its field.
        saved: The field whose weights are validated and saved: `node`, or an average of it.
        objective: Makes the guard's objective, which is the user's loss on some of their batches.
        log: Takes metrics.

    Attributes:
        training: Whether the run is between its first step and its end.
        holding: Whether one projection serves for the rest of the run, as its live weights too.
        stopped: Whether it has stood down for good.
        interrupted: Whether an exception has ended the run.
    """

    def __init__(
        self,
        plan: Plan,
        model: nn.Module,
        node: nn.Module,
        saved: nn.Module,
        processes: Processes,
        objective: Callable[[Batches], guard.Objective],
        log: Callable[[dict[str, float]], None],
    ) -> None:
        self.plan, self.model, self.node, self._log = plan, model, node, log
        self.watch = SolverWatch(node, plan.settings.step, plan.settings.solver)
        self.term: LossTerm | None = None
        self.training = self.holding = self.stopped = self.interrupted = False
        self._collection: Collection | None = None
        self._collected_size: float = 0
        self._identifies = True
        self._batch: Any = None
        self._batches = Batches()
        super().__init__(
            saved, Dynamics(), objective=objective(self._batches), **vars(plan.settings)
        )
        self.processes = processes

    @property
    def tori(self) -> list[Torus]:
        tori = self.dynamics.tori
        return [self.term.loss.torus, *tori[1:]] if self.term and self.term.learns_torus else tori

    @property
    def stepping(self) -> Stepping | None:
        return self.watch.stepping

    @property
    def wants_batches(self) -> bool:
        return self.active or self._collection is not None

    def prepare(self, earlier: "Run | None") -> None:
        """Take the given data with that of the other processes, and what an earlier run learned."""
        latent, dynamics = self.plan.latent, self.plan.dynamics
        if dynamics is None:
            return
        if self.processes.count > 1 and dynamics.recordings:
            everyones = self._pooled(list(dynamics.recordings))
            if everyones is not None and latent is not None:
                latent.identify(*as_arguments(everyones))
            elif everyones is not None:
                dynamics = self._identified(everyones, dynamics.state_shape)
        if latent is not None:
            dynamics = self.processes.first(lambda: latent.dynamics(self.model, self.node))
        self._agree_on(dynamics)
        if self.term is not None and earlier is not None and earlier.term is not None:
            self.term.load_state_dict(earlier.term.state_dict(), 0)

    def start(self, state: Mapping[str, Any], step: int) -> None:
        """Begin to train, from the state of an earlier run if there is one."""
        self.training = True
        if self.stopped:
            return
        if state.get("attractors") and self._stores_attractors:
            attractors = [Attractor.from_state_dict(one) for one in state["attractors"]]
            shape = tuple(state["state_shape"])
            self._agree_on(Dynamics(attractors, self.fit, state["held"], state_shape=shape))
            self._collected_size, self._identifies = state["collected_size"], False
        if self.plan.dynamics is None:
            # The recordings are never stored, so a resumed run collects them too.
            self._collection = Collection(self.plan.select, self.settings.shared_clock)
        if state:
            self.load_state_dict(state, step)

    def stop(self, reason: str) -> None:
        """Do nothing more in this run. Any shown weights give way to the live ones as usual."""
        self.watch.close()
        self.stopped, self.holding, self._collection = True, False, None
        self.adopt(Dynamics(reason=reason))

    def interrupt(self) -> None:
        """Note an exception. Other processes may never answer again, nor join in a user's step."""
        self.watch.close()
        self.weights.hide()
        self.interrupted = True
        if self.processes.count > 1:
            self.processes, self._batches.kept = Processes(), {}

    def begin_batch(self, batch: Any, index: int) -> None:
        self.weights.hide()
        if index == 0 and self.plan.dynamics is None and not self.stopped:
            size = max(batch_size(batch), 1)
            if self.processes.any(size >= GROWTH * self._collected_size):
                self._collection = Collection(self.plan.select, self.settings.shared_clock)
                self._collected_size, self._identifies = size, True
        if self.wants_batches:
            self.watch.open()
            self._batch = None if self._collection is None else batch
            with self.processes.locally():
                self._batches.offer(batch, index)

    def before_backward(self, loss: Tensor, scale: Callable[[], float]) -> None:
        """`scale` gives what the loss will be multiplied by, which may wait for the device."""
        # An adjoint solves backwards, with steps and states of its own.
        if self.watch.calls:
            self._note_batch()
        if self.term is not None:
            self.term.add_gradient(self.node, loss, scale())

    def before_step(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        if self.plan.latent is not None and self.holding:
            self.plan.latent.correct(self.watch, self.tori[0], optimizer, self.processes, step)

    def end_batch(self, step: int, last: bool, logs: bool) -> None:
        """`last` says that an epoch or the run ends here, and `logs` that metrics are due."""
        self._note_batch()
        if self._collection is not None and self.processes.any(last or self._collection.full):
            self._end_collection()
        if self.plan.latent is not None and self.active and not self.holding:
            self._hold(step)
        if self.term is not None and self.term.step(step) and logs:
            self._log({f"torus/loss_{k}": float(v) for k, v in self.term.loss.terms.items()})

    def finish(self, step: int | None = None) -> Projection:
        self.watch.close()
        if self._collection is not None:
            self._end_collection()
        if not self.active:
            self.weights.discard()
        report, self.training = super().finish(step), False
        if self.weights.projected is not None:
            write(self.weights.projected, self.node)
        return report

    def update(self, step: int | None, fresh: bool) -> None:
        if self.training and self.plan.projects and not self.holding:
            super().update(step, fresh)

    def adopt(self, dynamics: Dynamics) -> None:
        self.term = None
        super().adopt(dynamics)
        if self.active and self.plan.latent is not None and (reason := self._why_refined()):
            self.stop(f"A latent field can only be projected, and is not, since {reason}.")
        elif dynamics.attractors and self.plan.loss is not None:
            self.term = LossTerm(dynamics.tori[0], self.plan.loss, self._field().state_shape)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs. It trains on from the live weights."""
        if not self.wants_batches:
            return {}
        weights = self.weights
        # After the run, the field holds the projected weights unless the user has changed them.
        kept = not self.training and same(read(weights.node), weights.projected)
        state: dict[str, Any] = {
            "format": FORMAT,
            "live": weights.source if kept else weights.live(),
            "projected_at": self._projected_at,
            "spans": self.watch.spans,
            "holding": self.holding and (self.training or kept),
            "term": self.term and self.term.state_dict(),
        }
        if self._stores_attractors and self._projector is not None:
            state["attractors"] = [one.state_dict() for one in self.dynamics.attractors]
            state["held"], state["state_shape"] = self._projector.held, self.dynamics.state_shape
            state["collected_size"] = self._collected_size
        return state

    def load_state_dict(self, state: Mapping[str, Any], step: int) -> None:
        """Take up a state, once the field holds the weights of the same checkpoint."""
        weights = self.weights = ProjectedWeights(self.weights.node)
        saved, live = read(weights.node), state["live"]
        self.watch.spans, self.holding = state["spans"], state["holding"] and live is not None
        self._projected_at = None
        if self.holding:
            weights.projected = weights.source = saved
        elif live is not None and not same(saved, live):
            write(live, weights.node)
            if self.wants_batches:
                weights.projected, self._projected_at = saved, state["projected_at"]
        if self.term is not None and state.get("term"):
            self.term.load_state_dict(state["term"], step)

    @property
    def _stores_attractors(self) -> bool:
        """Whether they come from the run itself, so that a resumed one could not find the same."""
        return self.plan.dynamics is None or self.plan.latent is not None

    def _note_batch(self) -> None:
        self.watch.close()
        self._batches.note(self.watch.first_call)
        batch, self._batch = self._batch, None
        if (collection := self._collection) is not None and batch is not None:
            with self.processes.locally(), full_precision():
                first = not collection.recordings
                collection.add(batch, self.watch.first_call)
                if first:
                    forcing, shape = self.settings.fundamental, collection.state_shape
                    examples = Dynamics(recordings=collection.recordings).examples(forcing)
                    check_adjustable(Field(self.node, forcing, shape), examples)

    def _end_collection(self) -> None:
        assert self._collection is not None
        collection, self._collection = self._collection, None
        recordings = self._pooled(collection.recordings) or collection.recordings
        if not self._identifies:
            self.dynamics = replace(self.dynamics, recordings=recordings)
        elif recordings:
            self._agree_on(
                self._identified(recordings, collection.state_shape, self.settings.sigma)
            )
            if not self.active:
                self.weights.discard()

    def _pooled(self, recordings: list[Recording]) -> list[Recording] | None:
        """The recordings of all processes, or None if each has the same."""
        digest = sum(float(part.states.nansum()) for part in recordings)
        if len(set(self.processes.gather(digest))) == 1:
            return None
        return list(chain(*self.processes.gather(recordings)))

    def _identified(
        self, recordings: list[Recording], shape: tuple[int, ...], sigma: Any = None
    ) -> Dynamics:
        t, x, errors = as_arguments(recordings)
        options = self.settings.fitting | {"sigma": errors if sigma is None else sigma}
        found = self.processes.first(lambda: identify(t, x, self.settings.fundamental, options))
        return replace(found, state_shape=shape)

    def _agree_on(self, dynamics: Dynamics) -> None:
        with self.processes.locally():
            self.adopt(dynamics)
        if len(set(self.processes.gather((self.active, self._structure)))) > 1:
            raise ValueError("The processes' fields or data differ in kind. Give each the same.")

    def _hold(self, step: int) -> None:
        """Project the live weights themselves, once. After a failure they train as they would."""
        self.update(step, fresh=True)
        if (projected := self.weights.projected) is None:
            self.active = False
            return
        write(projected, self.weights.node)
        write(projected, self.node)
        self.weights.source, self.holding = projected, True
        self._notices.inform(notices.HOLDING)

    def _why_refined(self) -> str | None:
        # A torus that attracts forwards repels a solver that runs back in time.
        if self.watch.backwards and not self.settings.rate and self.plan.latent is None:
            return "the model is solved back in time. Pass a positive rate= to impose one"
        return super()._why_refined()

    def _project(self) -> Projection:
        if self.term is None or not self.term.learns_torus:
            return super()._project()
        main, *others = self.dynamics.attractors
        moved = Attractor.of(self.tori[0], None, main.radius)
        projector = Projector([moved, *others], self.settings.projecting, self.dynamics.keep)
        return projector(self._field(), self.stepping)

    def _losses(self, live: Weights, new: Weights) -> guard.Losses | None:
        if self.plan.latent is not None:
            return None  # Until the encoder has learned the new torus, no loss is a fair judge.
        assert self._objective is not None
        losses = None
        with self.processes.locally():
            losses = guard.compare(self._objective, self.model, self.node, live, new)
        known = [one for one in self.processes.gather(losses) if one is not None]
        if not known:
            return self.processes.first(lambda: self._forecast_losses(live, new, self._series()))
        losses = guard.Losses.mean(known)
        if losses.after > losses.before and not losses.clearly_worse:
            # A constant in the loss, as in a likelihood, may hide how much worse they are.
            errors = self.processes.first(lambda: self._errors_on_batches(live, new))
            return errors if errors is not None and errors.clearly_worse else losses
        return losses

    @full_precision()
    def _errors_on_batches(self, live: Weights, new: Weights) -> guard.Losses | None:
        """The root mean square errors of short forecasts of what the model trains on."""
        if not (recordings := self._batches.recordings()):
            return None
        squares = self._forecast_losses(live, new, overlaps.join(recordings, False)[0])
        return squares and guard.Losses(squares.before**0.5, squares.after**0.5)

    def _announce(self, report: Projection, step: int | None) -> None:
        super()._announce(report, step)
        held = report.residual if report.succeeded else report.residual_before
        self._log(dict(zip(METRICS, (held, report.residual_before), strict=True)))

    def _solver_objection(self, gap: float | None = None) -> str | None:
        spans = self.watch.spans
        return super()._solver_objection(abs(spans[-1][2])) if spans else None


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """A stored state in today's format."""
    if state["format"] > FORMAT:
        raise ValueError("This checkpoint is from a later torchdyn-torus. Upgrade the package.")
    if state["format"] < 2:
        spans = [] if state["step"] is None else [[0, *[state["step"]] * 3]]
        state = state | {"spans": spans, "holding": False}
    if state["format"] < 3:
        state = state | {"state_shape": (), "collected_size": math.inf}
    return state
