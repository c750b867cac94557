"""What the regulariser projects onto, or its reason for having nothing."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from ..data.recordings import Recording
from ..errors import NoTorusError
from ..fitting.fit import TorusFit
from ..geometry.torus import Torus
from ..models.attractor import Attractor
from ..models.identification import Findings, identify
from ..projection.projector import Options, Projector
from . import host
from .loss_term import LossTerm


class Aim:
    """The attractors in use, with their projector and any collocation loss.

    Attributes:
        fitting: The options of `fit_torus`.
        reason: Why there are no attractors, or None if there are or may yet be some.
    """

    def __init__(
        self,
        fitting: dict[str, Any],
        options: Options,
        forcing: float | None,
        loss: Mapping[str, Any] | None,
    ) -> None:
        self.fitting, self.options, self.forcing, self._loss = fitting, options, forcing, loss
        self.clear()

    def clear(self, reason: str | None = None) -> None:
        self.reason = reason
        self.fit: TorusFit | None = None
        self.projector: Projector | None = None
        self.term: LossTerm | None = None

    def adopt(self, find: Callable[[], Findings]) -> None:
        """Take what `find` returns, or note its reason for finding nothing."""
        self.clear()
        try:
            findings = find()
        except NoTorusError as error:
            self.reason = str(error)
            return
        self.fit = findings.fit
        if findings.attractors:
            self.projector = Projector(findings.attractors, self.options, findings.keep)
            self.term = (
                None if self._loss is None else LossTerm(findings.attractors[0].torus, self._loss)
            )

    def identify(self, t: Any, x: Any, sigma: Any) -> None:
        self.adopt(lambda: identify(t, x, self.forcing, self.fitting | {"sigma": sigma}))

    @property
    def tori(self) -> list[Torus]:
        tori = [one.torus for one in self.projector.attractors] if self.projector else []
        return [self.term.loss.torus, *tori[1:]] if self.term and self.term.learns_torus else tori

    def agree(self, trainer: host.Trainer) -> None:
        """Take over what the first process has found."""
        state, reason = trainer.strategy.broadcast((self.state_dict(), self.reason))
        if reason is not None:
            self.clear(reason)
        elif not trainer.is_global_zero:
            self.load_state_dict(state)

    def current(self) -> Projector | None:
        """The projector for now. A loss that learns the torus has moved it since last time."""
        if self.projector is None or self.term is None or not self.term.learns_torus:
            return self.projector
        main, *others = self.projector.attractors
        moved = Attractor.of(self.tori[0], None, main.radius)
        return Projector([moved, *others], self.options, self.projector.held)

    def state_dict(self) -> dict[str, Any]:
        if self.projector is None:
            return {}
        attractors = [one.state_dict() for one in self.projector.attractors]
        return {"attractors": attractors, "held": self.projector.held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        attractors, fit = [Attractor.from_state_dict(one) for one in state["attractors"]], self.fit
        self.adopt(lambda: Findings(attractors, fit, state["held"]))


def pooled(trainer: host.Trainer, recordings: list[Recording]) -> list[Recording]:
    """The recordings of all processes, or these very ones if each has the same."""
    digest = sum(float(part.states.nansum()) for part in recordings)
    if len(set(host.gathered(trainer, digest))) == 1:
        return recordings
    return list(chain(*host.gathered(trainer, recordings)))
