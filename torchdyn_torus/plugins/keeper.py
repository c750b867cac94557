"""Decides when to project during one `fit`, and which weights each reader then sees."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from ..errors import ProjectionWarning, SolverWarning
from ..fields.adapter import Field
from ..projection.projector import Projection, Projector, complaint
from ..training.solves import SolverWatch
from ..training.weights import Shadow, Weights
from . import host

# By default projected weights serve for this many steps, or this share of the steps so far if
# that is more. So projecting costs a shrinking part of a long run.
EVERY = 200
EVERY_SHARE = 0.25
METRICS = ("torus/residual", "torus/residual_before")
HOLDING = (
    "TorusRegularizer has projected the latent field onto a torus of the data, and holds that "
    "field fixed. The encoder and the decoder train on."
)


def _nothing() -> None:
    return None


class Keeper:
    """Keeps a projected copy of the weights that the model would be validated and saved with.

    Those are the trained field's own, or their average where a callback keeps one.

    Attributes:
        aim: Gives what to project onto, or None for as long as there is nothing.
        training: Whether the run is between its first step and its end.
        holding: Whether one projection serves for the rest of the run, as its live weights too.
    """

    def __init__(
        self, watch: SolverWatch, saved: nn.Module, forcing: float | None, every: int | None
    ) -> None:
        self.watch, self.node, self.forcing, self.every = watch, watch.node, forcing, every
        self.shadow = Shadow(saved)
        self.aim: Callable[[], Projector | None] = _nothing
        self.projection: Projection | None = None
        self.training = self.holding = self._warned = False
        self._projected_at: int | None = None

    @property
    def shown(self) -> bool:
        return self.shadow.hidden is not None

    def show(self, trainer: host.Trainer) -> None:
        if self.training and not self.shown:
            # A run must not be stopped for want of progress that old weights could not show.
            self.refresh(trainer, host.is_last_step(trainer) or host.is_patience_ending(trainer))
            self.shadow.show()

    def hide(self) -> None:
        if self.training:
            self.shadow.hide()

    @contextmanager
    def showing(self, trainer: host.Trainer) -> Iterator[nn.Module]:
        """A field that holds the weights that a checkpoint would get now."""
        shown = self.shown
        self.show(trainer)
        try:
            yield self.shadow.node
        finally:
            if not shown:
                self.hide()

    def check_shown(self) -> None:
        if self.training and self.shown and not self.shadow.holds(self.shadow.projected, self.node):
            raise ValueError(
                "Another callback replaced the projected weights before validation. To average "
                "weights, use Lightning's WeightAveraging or StochasticWeightAveraging."
            )

    def substitute(self, trainer: host.Trainer, state: Weights, node: nn.Module) -> Weights:
        """The `state_dict` with projected weights in place of this node's."""
        if not self.training or self.shown:
            return state
        self.refresh(trainer, host.is_last_step(trainer))
        return self.shadow.substitute(state, node)

    def hold(self, trainer: host.Trainer) -> None:
        """Project the live weights themselves, once. After a failure they train as they would."""
        if self.holding or self.aim is _nothing:
            return
        self.refresh(trainer, True)
        if self.shadow.projected is None:
            self.aim = _nothing
        else:
            self.shadow.write(self.shadow.projected, self.node)
            self.holding = True
            rank_zero_info(HOLDING)

    def finish(self, trainer: host.Trainer, alone: bool = False) -> None:
        """Leave the last weights in the model, projected. If `alone`, ask no other process."""
        if not self.training:
            return
        self.shadow.hide()
        self.refresh(trainer, True, alone)
        self.shadow.show()
        self.training = False
        if self.shadow.projected is not None and (projector := self.aim()) is not None:
            self.shadow.write(self.shadow.projected, self.node)
            if reason := self.watch.objection(projector.attractors[0].torus, self.forcing):
                warnings.warn(reason, SolverWarning, stacklevel=2)

    def refresh(self, trainer: host.Trainer, exact: bool, alone: bool = False) -> None:
        """Project the live weights, unless the last projection is recent or, if `exact`, theirs."""
        shadow, step = self.shadow, trainer.global_step
        # The first process decides and projects: the others' buffers and rounding may differ.
        share = (lambda value: value) if alone else trainer.strategy.broadcast
        if self.holding or (exact and share(shadow.holds(shadow.source))):
            return
        last = self._projected_at
        due = last is None or step - last >= (self.every or max(EVERY, EVERY_SHARE * last))
        if not (exact or due) or (projector := self.aim()) is None:
            return
        live, outcome = shadow.read(), None
        if alone or trainer.is_global_zero:
            result = projector(Field(shadow.node, self.forcing), self.watch.stepping)
            outcome = result, shadow.read() if result.succeeded else None
            shadow.write(live)
        result, shadow.projected = share(outcome)
        self.projection, shadow.source, self._projected_at = result, live, step
        held = result.residual if result.succeeded else result.residual_before
        host.log(trainer, dict(zip(METRICS, (held, result.residual_before), strict=True)))
        if (message := complaint(result)) and (exact or not self._warned):
            self._warned = True
            warnings.warn(f"At step {step}: {message}", ProjectionWarning, stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        """The live weights, which a resumed run trains on from. The checkpoint's are projected."""
        shadow = self.shadow
        # Weights that the user has changed since `fit` are the ones to go on from.
        changed = self.shown and not (self.training or shadow.holds(shadow.projected))
        return {
            "live": None if changed else shadow.hidden or shadow.read(),
            "projected_at": None if changed else self._projected_at,
            "spans": list(self.watch.spans),
            "holding": self.holding,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.watch.spans, self._projected_at = list(state["spans"]), state["projected_at"]
        self.holding = state["holding"] and state["live"] is not None
        if state["live"] is not None:
            self.shadow.projected = None if self._projected_at is None else self.shadow.read()
            self.shadow.write(state["live"])
