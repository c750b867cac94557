"""`TorusRegularizer`: the callback that keeps a NeuralODE in phase."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..data.recordings import read
from ..errors import NoTorusWarning
from ..fields.adapter import Field
from ..fields.forcing import fundamental
from ..fields.stepping import check_stepping
from ..fitting.fit import TorusFit
from ..geometry.torus import Torus
from ..models.attractor import Attractor
from ..models.identification import Findings, as_arguments
from ..projection.projector import (
    MAX_STEPS,
    TOLERANCE,
    Options,
    Projection,
    check_projectable,
)
from ..training.collection import Collection
from ..training.solves import SolverWatch
from ..training.weights import Weights
from . import host
from .aim import Aim, pooled
from .keeper import METRICS, Keeper
from .latent import Latent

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
        encode: For a latent model, a differentiable map from recordings `(t, x)` to their first
            latent states. `x` is then what the encoder reads. The field is projected once and
            held fixed, and the encoder learns to reach its torus.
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
    """

    def __init__(
        self,
        t: Any = None,
        x: Any = None,
        *,
        torus: Torus | None = None,
        select: Callable[[Any], Any] | None = None,
        encode: Callable[[Any, Any], Any] | None = None,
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
        if encode is not None and x is None:
            raise ValueError("encode needs the recordings: TorusRegularizer(t, x, encode=...).")
        if sum(option is not None for option in (loss, forcing, encode)) > 1:
            raise ValueError("loss, forcing and encode do not work together. Pass one of them.")
        host.check_every(every)
        check_stepping(step, solver)
        fitting = {
            "dim": dim,
            "frequencies": frequencies,
            "sigma": sigma,
            "shared_clock": shared_clock,
        }
        options = Options(rate, radius, tolerance, max_steps)
        self.keeper: Keeper | None = None
        self._aim = aim = Aim(fitting, options, fundamental(forcing), loss)
        self._choice, self._every, self._steps = field, every, (step, solver)
        self._data, self._select = None if x is None else (t, x), select
        self._collects, self._projects = x is None and torus is None, project
        self._latent = None if encode is None else Latent(encode, t, x, fitting)
        self._collection: Collection | None = None
        self._batch: Any = None
        self._resumed: dict[str, Any] = {}
        if torus is not None:
            aim.adopt(lambda: Findings([Attractor.of(torus, aim.forcing)]))
        elif self._latent is not None:
            aim.adopt(self._latent.observed)
        elif x is not None:
            aim.identify(t, x, sigma)

    @property
    def fit(self) -> TorusFit | None:
        """The fit in use. None after standing down, or where a given torus or a law serves."""
        return self._aim.fit

    @property
    def torus(self) -> Torus | None:
        """The main torus, in the field's own state. None if there is none, or none yet."""
        return next(iter(self.tori), None)

    @property
    def tori(self) -> list[Torus]:
        """The main torus, and one for each further attractor."""
        return self._aim.tori

    @property
    def projection(self) -> Projection | None:
        """What the latest projection reached, and under which steps."""
        return self.keeper.projection if self.keeper else None

    @property
    def state_key(self) -> str:
        # Lightning refuses two callbacks with one key, before either can give way to the other.
        if self.supplied:
            return self._generate_state_key(supplied=self.supplied)
        name = self._choice if isinstance(self._choice, str) else None
        return self._generate_state_key(field=name)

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
            self._take_data(trainer, pl_module)
            if self._aim.reason is not None:
                self._stand_down(self._aim.reason)
                return
            node = host.find_field(pl_module, self._choice)
            if host.is_first_twin(trainer, self, TorusRegularizer, lambda twin: twin.acts_on(node)):
                watch = SolverWatch(node, *self._steps)
                saved = host.averaged(trainer, pl_module, node)
                self.keeper = Keeper(watch, saved, self._aim.forcing, self._every)
                self._arm(self.keeper)
                host.filter_saved_weights(trainer, self._saved)

    def on_train_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if (keeper := self.keeper) is None:
            return
        keeper.training, state = True, self._resumed
        if state:
            keeper.load_state_dict(state)
        if state.get("attractors") and self._stores_attractors:
            self._aim.load_state_dict(state)
            self._arm(keeper)
        elif self._collects:
            self._collection = Collection(self._select, self._aim.fitting["shared_clock"])
        if self._aim.term is not None and state.get("term"):
            self._aim.term.load_state_dict(state["term"], trainer.global_step)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        if self.keeper is not None:
            self.keeper.watch.open(anyway=self._collection is not None)
            self._batch = None if self._collection is None else batch

    def on_before_backward(self, trainer: host.Trainer, pl_module: nn.Module, loss: Tensor) -> None:
        if self.keeper is not None and self.keeper.watch.calls:
            self._note_batch()
        if self.keeper is not None and self._aim.term is not None:
            self._aim.term.add_gradient(trainer, self.keeper.node, loss)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._latent is not None and self.keeper is not None and self.keeper.holding:
            self._latent.correct(trainer, self.keeper.watch, self.tori[0], optimizer)

    def on_train_batch_end(self, trainer: host.Trainer, *_: Any) -> None:
        self._note_batch()
        if self._collection is not None:
            last = trainer.is_last_batch or host.is_last_step(trainer)
            if trainer.strategy.reduce_boolean_decision(last or self._collection.full, all=False):
                self._end_collection(trainer)
        if self.keeper is None:
            return
        if self._latent is not None:
            self.keeper.hold(trainer)
        if self._aim.term is not None:
            self._aim.term.step(trainer)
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

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # The key of a supplied callback depends on how many Trainers its process has built.
        states = checkpoint.get("callbacks", {}) if self.supplied else {}
        for key in (key for key in states if str(key).startswith(type(self).__name__)):
            self.load_state_dict(states[key])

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
        term = self._aim.term
        state = {"format": FORMAT, "term": term and term.state_dict(), **self.keeper.state_dict()}
        return state | (self._aim.state_dict() if self._stores_attractors else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["format"] > FORMAT:
            raise ValueError("This checkpoint is from a later torchdyn-torus. Upgrade the package.")
        if state_dict["format"] == 1:
            spans = [] if state_dict["step"] is None else [[0, *[state_dict["step"]] * 3]]
            state_dict = state_dict | {"spans": spans, "holding": False}
        self._resumed = state_dict

    @property
    def _stores_attractors(self) -> bool:
        """Whether they come from the run itself, so that a resumed one cannot find them again."""
        return self._collects or self._latent is not None

    def _take_data(self, trainer: host.Trainer, model: nn.Module) -> None:
        aim, latent = self._aim, self._latent
        if self._collects:
            aim.clear()
        elif self._data is not None and trainer.world_size > 1:
            own = read(*self._data, aim.fitting["sigma"])[0]
            if (everyones := pooled(trainer, own)) is not own:
                (latent or aim).identify(*as_arguments(everyones))
        if latent is not None:
            aim.adopt(lambda: latent.findings(model, host.find_field(model, self._choice)))
            aim.agree(trainer)

    def _arm(self, keeper: Keeper) -> None:
        if self._aim.projector is not None:
            check_projectable(Field(keeper.node, keeper.forcing), self._aim.projector.examples)
            keeper.aim = self._aim.current if self._projects else keeper.aim

    def _note_batch(self) -> None:
        if (keeper := self.keeper) is None:
            return
        keeper.watch.close()
        batch, self._batch = self._batch, None
        if (collection := self._collection) is not None and batch is not None:
            with self._refusing():
                first = not collection.recordings
                collection.add(batch, keeper.watch.first_call)
                if first:
                    field = Field(keeper.node, keeper.forcing)
                    check_projectable(field, collection.examples(keeper.forcing))

    def _end_collection(self, trainer: host.Trainer) -> None:
        assert self._collection is not None
        assert self.keeper is not None
        t, x, _ = as_arguments(pooled(trainer, self._collection.recordings))
        self._collection = None
        with self._refusing():
            self._aim.identify(t, x, self._aim.fitting["sigma"])
            if self._aim.reason is None:
                self._arm(self.keeper)
            else:
                self._stand_down(self._aim.reason)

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
        self._aim.clear(reason)
        self.keeper = self._collection = None
        message = f"TorusRegularizer stands down, and training is unchanged. {reason}"
        warnings.warn(message, NoTorusWarning, stacklevel=2)

    def _saved(self, trainer: host.Trainer, state: Weights) -> Weights:
        keeper = self.keeper
        return state if keeper is None else keeper.substitute(trainer, state, keeper.node)
