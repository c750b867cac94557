"""`TorusRegularizer`: the callback that keeps a NeuralODE in phase."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..fields import Weights
from ..fitting.fit import TorusFit
from ..geometry.torus import Torus
from ..models.dynamics import Dynamics
from ..projection.projector import MAX_STEPS, TOLERANCE
from ..projection.report import Projection
from ..training.encoder import Latent
from ..training.notices import Notices
from ..training.run import METRICS, Plan, Run, migrated
from ..training.settings import Settings
from ..training.weights import read, same
from . import host
from .replay import Replay


class TorusRegularizer(host.Callback):
    """Does what `regularize` does, whenever your model is validated or saved, and at the end.

    The optimiser trains as it would without the callback. Validation, every checkpoint and the
    model after `fit` get those weights projected onto the data's torus or, if the field has physics
    in it, refined on the data. They never get weights that your own training step finds clearly
    worse. Where the callback cannot help, it says why in one warning and changes nothing.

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
        every: For how many steps validation and checkpoints may reuse one projection. By default
            200, or a quarter of the steps so far if that is more. The last step is always
            projected afresh.
        loss: Options of a `TorusLoss` to add to each step, with its `weight` (1) and the
            `learning_rate` (1e-3) of what it learns. `{}` takes the defaults. The optimiser then
            no longer trains as it would without the callback.
        project: Whether to project. Turn it off only to use `loss` alone.
        forcing, rate, radius, tolerance, max_steps, state_shape: See `regularize`.
        dim, frequencies, sigma, shared_clock: See `fit_torus`.
        step, solver: See `project`. By default the steps that the NeuralODE trains with.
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
        state_shape: Sequence[int] = (),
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
        settings = Settings(
            forcing=forcing,
            every=every,
            dim=dim,
            frequencies=frequencies,
            sigma=sigma,
            shared_clock=shared_clock,
            rate=rate,
            radius=radius,
            step=step,
            solver=solver,
            tolerance=tolerance,
            max_steps=max_steps,
            state_shape=state_shape,
        )
        latent = None if encode is None else Latent(encode, t, x, settings.fitting)
        dynamics = None
        if x is not None or torus is not None:
            dynamics = latent.observed() if latent else settings.dynamics(t, x, torus)
        self._plan, self._choice = Plan(settings, dynamics, select, latent, loss, project), field
        # Until the model is known, only its identity tells one given module from another.
        self._name: object = id(field) if isinstance(field, nn.Module) else field
        self.run: Run | None = None
        self._resumed: dict[str, Any] = {}
        self._resumed_step = 0

    @property
    def fit(self) -> TorusFit | None:
        """The fit of the main torus. None without one, or where it was given or has transients."""
        return (self.run or self._plan.dynamics or Dynamics()).fit

    @property
    def torus(self) -> Torus | None:
        """The main torus, in the field's own state. None if there is none, or none yet."""
        return next(iter(self.tori), None)

    @property
    def tori(self) -> list[Torus]:
        """The main torus, and one for each further attractor."""
        return (self.run or self._plan.dynamics or Dynamics()).tori

    @property
    def projection(self) -> Projection | None:
        """What the latest projection or refinement reached, and under which steps."""
        return self.run.projection if self.run else None

    @property
    def state_key(self) -> str:
        # Lightning refuses two callbacks with one key, before either can give way to the other.
        if self.supplied:
            return self._generate_state_key(supplied=self.supplied)
        return self._generate_state_key(field=self._name)

    def acts_on(self, node: nn.Module) -> bool:
        """Whether this NeuralODE or field is the one that the callback constrains."""
        return self.run is not None and host.share_weights(self.run.node, node)

    @contextmanager
    def showing(self, trainer: host.Trainer) -> Iterator[nn.Module]:
        """A field that holds the weights that a checkpoint would get now."""
        assert self.run is not None
        weights = self.run.weights
        shown = weights.shown
        self._show(trainer)
        try:
            yield weights.node
        finally:
            if not shown:
                weights.hide()

    def setup(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        if stage != "fit":
            return
        self._resumed, self._earlier, self.run = {}, self.run, None
        self._saved_at: tuple[int, Projection | None] | None = None
        host.put_first(trainer, TorusRegularizer)
        if not self.supplied:
            host.check_unsharded(trainer)
        if isinstance(self._choice, nn.Module):
            twins = [other for other in trainer.callbacks if isinstance(other, TorusRegularizer)]
            alone = (
                sum(not isinstance(twin._choice, str) and not twin.supplied for twin in twins) < 2
            )
            names = (name for name, part in pl_module.named_modules() if part is self._choice)
            self._name = None if alone else next(names, None)

    def on_fit_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        earlier, self._earlier = self._earlier, None
        if self.supplied and not host.is_first_twin(trainer, self, TorusRegularizer):
            return
        with self._contained():
            host.check_unsharded(trainer)
            node = host.find_field(pl_module, self._choice)
            if host.is_first_twin(trainer, self, TorusRegularizer, lambda twin: twin.acts_on(node)):
                self.run = Run(
                    self._plan,
                    pl_module,
                    node,
                    host.averaged(trainer, pl_module, node),
                    host.processes(trainer),
                    partial(Replay, trainer, pl_module),
                    partial(host.log, trainer),
                )
                self.run.prepare(earlier)
                host.filter_saved_weights(trainer, self._saved)

    def on_train_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self.run is not None:
            with self._contained():
                self.run.start(self._resumed, trainer.global_step)

    def on_train_epoch_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self.run is not None:
            self.run.weights.hide()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        if self.run is not None:
            with self._contained():
                self.run.begin_batch(batch, index)

    def on_before_backward(self, trainer: host.Trainer, pl_module: nn.Module, loss: Tensor) -> None:
        if self.run is not None:
            with self._contained():
                self.run.before_backward(loss, partial(host.backward_scale, trainer))

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self.run is not None:
            self.run.before_step(optimizer, trainer.global_step)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self.run is None:
            return
        step = trainer.global_step
        logs = step % max(1, getattr(trainer, "log_every_n_steps", 1)) == 0
        with self._contained():
            self.run.end_batch(step, trainer.is_last_batch or host.is_ending(trainer), logs)
            if host.watchers(trainer, METRICS):
                self.run.update(step, host.is_ending(trainer))

    def on_validation_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        self._show(trainer)

    def on_validation_batch_start(self, trainer: Any, *arguments: Any, **_: Any) -> None:
        if (run := self.run) is None or not (run.active and run.weights.shown) or arguments[2]:
            return
        with self._contained(), run.processes.locally():
            if not same(read(run.node), run.weights.projected):
                raise ValueError(
                    "Another callback replaced the projected weights before validation. To average "
                    "weights, use Lightning's WeightAveraging or StochasticWeightAveraging."
                )

    def on_validation_end(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        # What was scored stays until the next training step, unless it would enter an average.
        if self.run is not None and host.averages(trainer):
            self.run.weights.hide()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # `WeightAveraging` has just swapped its own weights in, and put ours aside to resume from.
        if (run := self.run) is not None and run.weights.node is not run.node:
            if run.training and not run.stopped:
                run.weights.substitute(checkpoint["state_dict"], run.weights.node)
            checkpoint["current_model_state"] = pl_module.state_dict()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._resumed_step = checkpoint.get("global_step", 0)
        # The key of a supplied callback depends on how many Trainers its process has built.
        states = checkpoint.get("callbacks", {}) if self.supplied else {}
        for key in (key for key in states if str(key).startswith(type(self).__name__)):
            self.load_state_dict(states[key])

    def on_train_end(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        self._finish(trainer)
        # Saving now would lose the unaveraged weights, which `WeightAveraging` has just replaced.
        if (run := self.run) is not None and run.projection and run.weights.node is run.node:
            step, projection = self._saved_at or (None, None)
            outdated = step == trainer.global_step and projection is not run.projection
            if run.weights.projected is not None or (outdated and projection is not None):
                with self._contained():
                    host.save_last_again(trainer, outdated)

    def on_exception(self, trainer: Any, pl_module: nn.Module, exception: BaseException) -> None:
        if (run := self.run) is None or not run.training:
            return
        run.interrupt()
        # After an error, projecting waits until someone saves the model.
        if not isinstance(exception, Exception):
            self._finish(trainer)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs to end as an unbroken one would."""
        return {} if self.run is None else self.run.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._contained():
            self._resumed = migrated(state_dict)
            # Lightning's finders restore a checkpoint in the middle of a run.
            if self.run is not None and self.run.training:
                self.run.load_state_dict(self._resumed, self._resumed_step)

    def _show(self, trainer: host.Trainer) -> None:
        if (run := self.run) and run.training and not (run.stopped or run.interrupted):
            with self._contained():
                # A run must not be stopped for want of progress that old weights could not show.
                run.update(trainer.global_step, host.may_end(trainer))
                run.weights.show()

    def _finish(self, trainer: host.Trainer) -> None:
        if (run := self.run) is not None and run.training:
            with self._contained():
                run.finish(trainer.global_step)
            if run.training:  # It has stood down just now.
                run.finish(trainer.global_step)

    def _saved(self, trainer: host.Trainer, state: Weights) -> Weights:
        if (run := self.run) is None or not run.training or run.stopped:
            return state
        step = trainer.global_step
        with self._contained():
            if run.interrupted:
                self._finish(trainer)
            elif not run.weights.shown:
                run.update(step, host.is_ending(trainer))
            if self._saved_at is None or self._saved_at[0] != step:
                self._saved_at = step, run.projection
            return run.weights.substitute(state, run.node)
        return state

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """What stops a script that asked for the callback only warns one that did not."""
        try:
            yield
        except Exception as error:
            if not self.supplied:
                raise
            reason = str(error) if isinstance(error, ValueError) else f"It failed with {error!r}."
            if self.run is None:
                Notices().stand_down(reason)
            else:
                self.run.stop(reason)
