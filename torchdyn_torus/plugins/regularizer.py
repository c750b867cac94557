"""`TorusRegularizer`: the callback that keeps a NeuralODE in phase."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..errors import NoTorusError, NoTorusWarning, ProjectionWarning
from ..fields import Field
from ..torus.fitting.fit import TorusFit, fit_torus
from ..torus.projecting.projection import (
    MAX_STEPS,
    TOLERANCE,
    Options,
    Projection,
    Projector,
    restored,
)
from ..torus.series import Torus
from ..torus.suitability import check_suitable, tube_radius
from . import host
from .loss_term import LossTerm
from .shadow import Shadow, Weights

# The version of `state_dict`'s format.
FORMAT = 1
# By default projected weights serve for this many steps, or this share of the steps so far if
# that is more. So projecting costs a shrinking part of a long run.
EVERY = 200
EVERY_SHARE = 0.25
METRICS = ("torus/residual", "torus/residual_before")


class TorusRegularizer(host.Callback):
    """Fits a torus to the data, and makes it an attracting invariant set of your network.

    The optimiser trains as it would without the callback. Validation, every checkpoint and the
    model after `fit` get those weights projected onto the torus. Where no torus forecasts the
    data, the callback says why in one `NoTorusWarning` and changes nothing.

    Args:
        t: The times of the recordings, as for `fit_torus`, in the solver's unit of time.
        x: The recordings, as for `fit_torus`, in the coordinates that the solver sees.
        torus: A torus to use in place of `t` and `x`.
        field: The NeuralODE or vector field to constrain, or its name in your module. It is
            needed only if the module does not hold exactly one NeuralODE.
        every: For how many steps validation and checkpoints may reuse one projection. By default
            200, or a quarter of the steps so far if that is more. The last step is always
            projected afresh.
        loss: Options of a `TorusLoss` to add to each step, with its `weight` (1) and the
            `learning_rate` (1e-3) of what it learns. `{}` takes the defaults. The optimiser then
            no longer trains as it would without the callback.
        project: Whether to project. Turn it off only to use `loss` alone.
        dim, frequencies, sigma, shared_clock: See `fit_torus`.
        rate, radius, step, tolerance, max_steps: See `project`. The radius grows with the
            data's noise, and `step` is that of the first training batch under an "rk4" solver.

    Attributes:
        fit: The fit in use, or None if a torus was given or the callback stood down.
        torus: The torus in use, or None if the callback stood down.
        projection: What the latest projection reached.
    """

    def __init__(
        self,
        t: Any = None,
        x: Any = None,
        *,
        torus: Torus | None = None,
        field: str | nn.Module | None = None,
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
        tolerance: float = TOLERANCE,
        max_steps: int = MAX_STEPS,
    ) -> None:
        if (t is None) != (x is None) or (x is None) == (torus is None):
            raise ValueError(
                "Pass either the recordings, as TorusRegularizer(t, x), or a torus, as "
                "TorusRegularizer(torus=...)."
            )
        if every is not None and every < 1:
            raise ValueError(f"every is {every}. Pass a positive number of steps, or leave it out.")
        if loss is None and not project:
            raise ValueError("With project=False the callback needs a loss. Pass loss={} too.")
        self.fit: TorusFit | None = None
        self.torus: Torus | None = None
        self.projection: Projection | None = None
        self._choice, self._every, self._projects = field, every, project
        self._term: LossTerm | None = None
        self._options = Options(rate, radius, step, tolerance, max_steps)
        self._projector: Projector | None = None
        self._reason: str | None = None
        try:
            if torus is None:
                fit = fit_torus(
                    t, x, dim=dim, frequencies=frequencies, sigma=sigma, shared_clock=shared_clock
                )
                check_suitable(fit)
                options = replace(self._options, radius=radius or tube_radius(fit))
                self._projector = Projector(fit.torus, options, fit.states)
                self.fit, self.torus = fit, fit.torus
            else:
                self._projector, self.torus = Projector(torus, self._options), torus
        except NoTorusError as error:
            self._reason = str(error)
        if loss is not None and self.torus is not None:
            self._term = LossTerm(self.torus, loss)

        self._shadow: Shadow | None = None
        self._node: nn.Module = nn.Module()
        self._recorder: host.StepRecorder | None = None
        self._resumed: dict[str, Any] = {}
        self._training = self._warned = False
        self._projected_at: int | None = None
        self._step = step

    @property
    def state_key(self) -> str:
        name = self._choice if isinstance(self._choice, str) else None
        return self._generate_state_key(field=name)

    def acts_on(self, node: nn.Module) -> bool:
        """Whether this NeuralODE or field is the one that the callback constrains."""
        ours = Field(self._node).weights.values()
        return not set(map(id, ours)).isdisjoint(map(id, Field(node).weights.values()))

    @contextmanager
    def showing(self, trainer: host.Trainer) -> Iterator[None]:
        """Have the model hold the weights that a checkpoint would get now."""
        shown = self._shadow is None or self._shadow.hidden is not None
        if not shown:
            self._show(trainer)
        try:
            yield
        finally:
            if not shown:
                self._hide()

    def setup(self, trainer: host.Trainer, pl_module: nn.Module, stage: str) -> None:
        self._resumed, self._training = {}, False

    def on_fit_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self._projector is None:
            message = f"TorusRegularizer stands down, and training is unchanged. {self._reason}"
            warnings.warn(message, NoTorusWarning, stacklevel=2)
            return
        self._node = host.find_field(pl_module, self._choice)
        self._projector.check(Field(self._node))
        self._shadow = Shadow(Field(self._node).module)
        self._projected_at, self._step, self._warned = None, self._options.step, False
        host.filter_saved_weights(trainer, self._saved)

    def on_train_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self._shadow is None:
            return
        self._training = True
        if self._resumed.get("live"):
            # The checkpoint's own weights are the projected ones.
            self._shadow.projected = self._shadow.read()
            self._shadow.write(self._resumed["live"])
            self._projected_at = self._resumed["projected_at"]
            self._step = self._step or self._resumed["step"]
        if self._term is not None and self._resumed.get("term"):
            self._term.load_state_dict(self._resumed["term"], trainer.global_step)
        if self._step is None:
            self._recorder = host.StepRecorder(self._node)

    def on_train_batch_end(self, trainer: host.Trainer, *_: Any) -> None:
        self._note_step()
        if self._term is not None:
            self._term.step(trainer)
        if self._training and host.watchers(trainer, METRICS):
            self._refresh(trainer, host.is_last_step(trainer))

    def on_before_backward(self, trainer: host.Trainer, pl_module: nn.Module, loss: Tensor) -> None:
        if self._term is not None:
            self._term.add_gradient(trainer, self._node, loss)

    def on_validation_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        self._show(trainer)

    def on_validation_end(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        self._hide()

    def on_train_end(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self._training and self._shadow is not None:
            self._shadow.hide()
            self._refresh(trainer, True)
            self._shadow.show()
            self._training = False

    def on_exception(
        self, trainer: host.Trainer, pl_module: nn.Module, exception: BaseException
    ) -> None:
        self._note_step()
        if isinstance(exception, KeyboardInterrupt):
            self.on_train_end(trainer, pl_module)
        else:
            self._hide()

    def state_dict(self) -> dict[str, Any]:
        """The live weights, which a resumed run trains on from. The checkpoint's are projected."""
        shadow = self._shadow
        if shadow is None or not (
            self._training or shadow.hidden is None or shadow.holds(shadow.projected)
        ):
            return {}
        return {
            "format": FORMAT,
            "live": shadow.hidden or shadow.read(),
            "projected_at": self._projected_at,
            "step": self._step,
            "term": self._term and self._term.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["format"] > FORMAT:
            raise ValueError("This checkpoint is from a later torchdyn-torus. Upgrade the package.")
        self._resumed = state_dict

    def _show(self, trainer: host.Trainer) -> None:
        if self._training and self._shadow is not None and self._shadow.hidden is None:
            self._refresh(trainer, host.is_last_step(trainer))
            self._shadow.show()

    def _hide(self) -> None:
        if self._training and self._shadow is not None:
            self._shadow.hide()

    def _note_step(self) -> None:
        if self._recorder is not None:
            self._step, self._recorder = self._recorder.close(), None

    def _saved(self, trainer: host.Trainer, state: Weights) -> Weights:
        if not self._training or self._shadow is None or self._shadow.hidden is not None:
            return state
        self._refresh(trainer, host.is_last_step(trainer))
        return self._shadow.substitute(state)

    def _refresh(self, trainer: host.Trainer, exact: bool) -> None:
        """Project the live weights, unless the last projection is recent or, if `exact`, theirs."""
        shadow, projector, step = self._shadow, self._projector, trainer.global_step
        assert shadow is not None
        assert projector is not None
        if self._term is not None and self._term.learns_torus:
            self.torus = self._term.loss.torus
        if not self._projects or (exact and shadow.holds(shadow.source)):
            return
        if not exact and self._projected_at is not None:
            every = self._every or max(EVERY, EVERY_SHARE * self._projected_at)
            if step - self._projected_at < every:
                return
        if self.torus is not None and self._term is not None and self._term.learns_torus:
            projector = Projector(self.torus, projector.options, projector.held)
        live = shadow.read()
        self.projection = result = projector(Field(self._node), self._step)
        shadow.projected = shadow.read() if result.succeeded else None
        shadow.write(live)
        shadow.source, self._projected_at = live, step
        held = result.residual if result.succeeded else result.residual_before
        host.log(trainer, dict(zip(METRICS, (held, result.residual_before), strict=True)))
        if not result.succeeded and (exact or not self._warned):
            self._warned = True
            warnings.warn(f"At step {step}: {restored(result)}", ProjectionWarning, stacklevel=2)
