"""`TorusRegularizer`: the callback that keeps a NeuralODE in phase."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ..errors import NoTorusError, NoTorusWarning
from ..fields import Field
from ..forcing import fundamental
from ..stepping import check_stepping
from ..torus.fitting.fit import TorusFit
from ..torus.fitting.recordings import Recording, read
from ..torus.identification import Findings, as_arguments, identify
from ..torus.projecting.attractor import Attractor
from ..torus.projecting.projection import (
    MAX_STEPS,
    TOLERANCE,
    Options,
    Projection,
    Projector,
    check_projectable,
)
from ..torus.series import Torus
from . import host
from .collection import Collection
from .keeper import METRICS, Keeper
from .loss_term import LossTerm
from .shadow import Weights
from .solver import SolverWatch, without_loss_column

# The version of `state_dict`'s format.
FORMAT = 2


class TorusRegularizer(host.Callback):
    """Fits a torus to the data, and makes it an attracting invariant set of your network.

    The optimiser trains as it would without the callback. Validation, every checkpoint and the
    model after `fit` get those weights projected onto the torus. Where no torus forecasts the
    data, the callback says why in one `NoTorusWarning` and changes nothing.

    Args:
        t: The times of the recordings, as for `fit_torus`, in the solver's unit of time.
        x: The recordings, as for `fit_torus`, in the coordinates that the solver sees. Without
            `t`, `x` or `torus`, they are collected from the batches of the first epoch.
        torus: A torus to use in place of `t` and `x`.
        select: For collecting, a function from a batch to `(t, x)`, or to `x` alone where the
            times are the NeuralODE's `t_span`. Common layouts need none.
        field: The NeuralODE or vector field to constrain, or its name in your module. It is
            needed only if the module does not hold exactly one NeuralODE.
        forcing: The frequency with which the field depends on time, in radians per unit of time.
            `t` must then be the times that the field sees.
        every: For how many steps validation and checkpoints may reuse one projection. By default
            200, or a quarter of the steps so far if that is more. The last step is always
            projected afresh.
        loss: Options of a `TorusLoss` to add to each step, with its `weight` (1) and the
            `learning_rate` (1e-3) of what it learns. `{}` takes the defaults. The optimiser then
            no longer trains as it would without the callback.
        project: Whether to project. Turn it off only to use `loss` alone.
        dim, frequencies, sigma, shared_clock: See `fit_torus`.
        rate, radius, step, solver, tolerance, max_steps: See `project`. The radius grows with the
            data's noise, and the steps are by default those that the NeuralODE trains with.

    Attributes:
        fit: The fit in use. It is None if the callback stood down, or if the torus was given or
            comes from a law of the transients.
        torus: The main torus in use, or None if the callback stood down or is still collecting.
        tori: That torus and any further ones.
    """

    def __init__(
        self,
        t: Any = None,
        x: Any = None,
        *,
        torus: Torus | None = None,
        select: Callable[[Any], Any] | None = None,
        field: str | nn.Module | None = None,
        forcing: float | Sequence[float] | None = None,
        every: int | None = None,
        loss: Mapping[str, Any] | None = None,
        project: bool = True,
        dim: int | None = None,
        frequencies: Sequence[float] | Tensor | None = None,
        sigma: Any = None,
        shared_clock: bool = False,
        rate: float | None = None,
        radius: float | None = None,
        step: float | None = None,
        solver: str | None = None,
        tolerance: float = TOLERANCE,
        max_steps: int = MAX_STEPS,
    ) -> None:
        if (t is None) != (x is None) or sum(v is not None for v in (x, torus, select)) > 1:
            raise ValueError(
                "Pass either the recordings, as TorusRegularizer(t, x), or a torus, or a select "
                "function, or nothing."
            )
        if loss is None and not project:
            raise ValueError("With project=False the callback needs a loss. Pass loss={} too.")
        if loss is not None and forcing is not None:
            raise ValueError("The collocation loss needs an autonomous field. Leave loss out.")
        host.check_every(every)
        check_stepping(step, solver)
        self.choice, self.forcing = field, fundamental(forcing)
        self.fit: TorusFit | None = None
        self.torus: Torus | None = None
        self.tori: list[Torus] = []
        self.keeper: Keeper | None = None
        self._data, self._select = None if x is None else (t, x), select
        self._collects = x is None and torus is None
        self._every, self._loss, self._projects, self._steps = every, loss, project, (step, solver)
        self._fitting: dict[str, Any] = {"dim": dim, "frequencies": frequencies}
        self._fitting["shared_clock"] = shared_clock
        self._sigma, self._options = sigma, Options(rate, radius, tolerance, max_steps)
        self._projector: Projector | None = None
        self._term: LossTerm | None = None
        self._reason: str | None = None
        self._collection: Collection | None = None
        self._batch: Any = None
        self._resumed: dict[str, Any] = {}
        if torus is not None:
            self._adopt(lambda: Findings([Attractor.of(torus, self.forcing)]))
        elif x is not None:
            self._identify(t, x, sigma)

    @property
    def projection(self) -> Projection | None:
        """What the latest projection reached, and under which steps."""
        return self.keeper.projection if self.keeper else None

    @property
    def state_key(self) -> str:
        name = self.choice if isinstance(self.choice, str) else None
        key = self._generate_state_key(field=name)
        # Lightning refuses two callbacks with one key, before either can give way to the other.
        return f"{key} (supplied)" if self.supplied else key

    def acts_on(self, node: nn.Module) -> bool:
        """Whether this NeuralODE or field is the one that the callback constrains."""
        return self.keeper is not None and host.share_weights(self.keeper.node, node)

    def setup(self, trainer: host.Trainer, pl_module: nn.Module, stage: str) -> None:
        if stage == "fit":
            self._resumed, self.keeper, self._collection = {}, None, None
            host.follow_averagers(trainer, self)
            if not self.supplied:
                host.check_unsharded(trainer)

    def on_fit_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self.supplied and not host.is_first_twin(trainer, self, TorusRegularizer):
            return
        with self._refusing():
            host.check_unsharded(trainer)
            if self._collects:
                self._adopt(lambda: Findings([]))
            elif self._data is not None and trainer.world_size > 1:
                self._pool(trainer, read(*self._data, self._sigma)[0])
            if self._reason is not None:
                self._stand_down(self._reason)
                return
            node = host.find_field(pl_module, self.choice)
            if host.is_first_twin(trainer, self, TorusRegularizer, lambda twin: twin.acts_on(node)):
                watch, saved = (
                    SolverWatch(node, *self._steps),
                    host.averaged(trainer, pl_module, node),
                )
                self.keeper = Keeper(watch, saved, self.forcing, self._every)
                self._arm(self.keeper)
                host.filter_saved_weights(trainer, self._saved)

    def on_train_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if (keeper := self.keeper) is None:
            return
        keeper.training, state = True, self._resumed
        if state:
            keeper.load_state_dict(state)
        if self._collects and state.get("attractors"):
            attractors = [Attractor.from_state_dict(one) for one in state["attractors"]]
            self._adopt(lambda: Findings(attractors, None, state["held"]))
            self._arm(keeper)
        elif self._collects:
            self._collection = Collection(self._select, self._fitting["shared_clock"])
        if self._term is not None and state.get("term"):
            self._term.load_state_dict(state["term"], trainer.global_step)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        if self.keeper is not None:
            self.keeper.watch.open(anyway=self._collection is not None)
            self._batch = None if self._collection is None else batch

    def on_before_backward(self, trainer: host.Trainer, pl_module: nn.Module, loss: Tensor) -> None:
        if self.keeper is not None and self.keeper.watch.calls:
            self._note_batch()
        if self.keeper is not None and self._term is not None:
            self._term.add_gradient(trainer, self.keeper.node, loss)

    def on_train_batch_end(self, trainer: host.Trainer, *_: Any) -> None:
        self._note_batch()
        if self._collection is not None:
            last = trainer.is_last_batch or host.is_last_step(trainer)
            if trainer.strategy.reduce_boolean_decision(last or self._collection.full, all=False):
                self._end_collection(trainer)
        if self.keeper is None:
            return
        if self._term is not None:
            self._term.step(trainer)
        if host.watchers(trainer, METRICS):
            self.keeper.refresh(trainer, host.is_last_step(trainer))

    def on_validation_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self.keeper is not None:
            self.keeper.show(trainer)

    def on_validation_batch_start(self, trainer: Any, *arguments: Any, **_: Any) -> None:
        if self.keeper is not None and arguments[2] == 0:
            self.keeper.check_shown()

    def on_validation_end(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self.keeper is not None:
            self.keeper.hide()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # `WeightAveraging` has just swapped its own weights in, and put ours aside to resume from.
        if self.keeper is not None and self.keeper.shadow.node is not self.keeper.node:
            self.keeper.substitute(trainer, checkpoint["state_dict"], self.keeper.shadow.node)
            checkpoint["current_model_state"] = pl_module.state_dict()

    def on_train_end(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self._collection is not None:
            self._end_collection(trainer)
        if self.keeper is not None:
            self.keeper.finish(trainer)

    def on_exception(self, trainer: Any, pl_module: nn.Module, exception: BaseException) -> None:
        if self.keeper is not None:
            self.keeper.watch.close()
            self.keeper.hide()
            if isinstance(exception, KeyboardInterrupt):
                self.keeper.finish(trainer, alone=True)
            self.keeper.training = False

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs to end as an unbroken one would."""
        if self.keeper is None:
            return {}
        state: dict[str, Any] = {"format": FORMAT, "term": self._term and self._term.state_dict()}
        if self._collects and self._projector is not None:
            state["attractors"] = [one.state_dict() for one in self._projector.attractors]
            state["held"] = self._projector.held
        return state | self.keeper.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["format"] > FORMAT:
            raise ValueError("This checkpoint is from a later torchdyn-torus. Upgrade the package.")
        if state_dict["format"] == 1:
            step = state_dict["step"]
            state_dict = state_dict | {"gaps": [] if step is None else [[step] * 3]}
        self._resumed = state_dict

    def _identify(self, t: Any, x: Any, sigma: Any) -> None:
        self._adopt(lambda: identify(t, x, self.forcing, self._fitting | {"sigma": sigma}))

    def _adopt(self, find: Callable[[], Findings]) -> None:
        """Take what `find` returns, or note its reason for finding nothing."""
        try:
            findings, self._reason = find(), None
        except NoTorusError as error:
            findings, self._reason = Findings([]), str(error)
        self.fit, self.tori = findings.fit, [one.torus for one in findings.attractors]
        self.torus = self._projector = self._term = None
        if findings.attractors:
            self.torus = self.tori[0]
            self._projector = Projector(findings.attractors, self._options, findings.keep)
            self._term = None if self._loss is None else LossTerm(self.torus, self._loss)

    def _arm(self, keeper: Keeper) -> None:
        if self._projector is not None:
            check_projectable(Field(keeper.node, self.forcing), self._projector.examples)
            keeper.aim = self._aim

    def _aim(self) -> Projector | None:
        """What to project onto now. A loss that learns the torus has moved it since last time."""
        projector = self._projector
        if projector is not None and self._term is not None and self._term.learns_torus:
            self.torus = self.tori[0] = self._term.loss.torus
            main, *others = projector.attractors
            moved = Attractor.of(self.torus, None, main.radius)
            projector = Projector([moved, *others], self._options, projector.held)
        return projector if self._projects else None

    def _note_batch(self) -> None:
        if self.keeper is None:
            return
        watch, batch, self._batch = self.keeper.watch, self._batch, None
        watch.close()
        if self._collection is not None and batch is not None:
            calls = ((without_loss_column(watch.node, x), span) for x, span in watch.calls)
            with self._refusing():
                first = not self._collection.recordings
                self._collection.add(batch, next(calls, None))
                if first:
                    examples = self._collection.examples(self.forcing)
                    check_projectable(Field(watch.node, self.forcing), examples)

    def _end_collection(self, trainer: host.Trainer) -> None:
        assert self._collection is not None
        assert self.keeper is not None
        recordings, self._collection = self._collection.recordings, None
        with self._refusing():
            self._pool(trainer, recordings)
            if self._reason is None:
                self._arm(self.keeper)
            else:
                self._stand_down(self._reason)

    def _pool(self, trainer: host.Trainer, recordings: list[Recording]) -> None:
        """Identify the recordings of all processes, unless each was given the same."""
        digest = sum(float(part.states.nansum()) for part in recordings)
        if self._collects or len(set(host.gathered(trainer, digest))) > 1:
            t, x, sigma = as_arguments(list(chain(*host.gathered(trainer, recordings))))
            self._identify(t, x, self._sigma if self._collects else sigma)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """What stops a script that asked for the callback only warns one that did not."""
        try:
            yield
        except ValueError as error:
            if not self.supplied:
                raise
            self._stand_down(str(error))

    def _stand_down(self, reason: str) -> None:
        self._adopt(lambda: Findings([]))
        self._reason, self.keeper, self._collection = reason, None, None
        message = f"TorusRegularizer stands down, and training is unchanged. {reason}"
        warnings.warn(message, NoTorusWarning, stacklevel=2)

    def _saved(self, trainer: host.Trainer, state: Weights) -> Weights:
        keeper = self.keeper
        return state if keeper is None else keeper.substitute(trainer, state, keeper.node)
