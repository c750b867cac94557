"""`NormalFrameMonitor`: the callback that measures stability during training."""

import math
import time
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from ..fields import Field
from ..torus.series import Torus
from ..torus.stability.report import Report, survey
from . import host
from .regularizer import TorusRegularizer

METRICS = ("torus/found", "torus/top_exponent", "torus/frequency_drift", "torus/invariance")
# By default the first report comes after this many steps, and the later ones are spaced to take
# this share of the training time. The last report comes on top.
FIRST_STEP = 20
SHARE = 0.06


class NormalFrameMonitor(host.Callback):
    """Finds the field's own torus as it trains, and reports whether and how fast it attracts.

    It only looks: weights, gradients, buffers and random state are as without it. Its last report
    is of the weights that `fit` leaves.

    Args:
        start: A torus or a state to search from. By default the regulariser's torus, or else the
            last state that the field saw. After a success it searches from what it found.
        every: Steps between reports. By default they take about a tenth of the training time.
        field: The NeuralODE or vector field to watch, or its name in your module. It is needed
            only if the module does not hold exactly one NeuralODE.

    Attributes:
        history: The reports so far.
    """

    def __init__(
        self,
        start: Torus | Tensor | None = None,
        *,
        every: int | None = None,
        field: str | nn.Module | None = None,
    ) -> None:
        if every is not None and every < 1:
            raise ValueError(f"every is {every}. Pass a positive number of steps, or leave it out.")
        self.start, self.every, self._choice = start, every, field
        self.history: list[Report] = []
        self._node: nn.Module | None = None
        self._regularizer: TorusRegularizer | None = None
        self._seen: Tensor | None = None
        self._hooks = ExitStack()
        self._next = self._first_step = 0
        self._began = self._spent = 0.0
        self._watched = self._training = False

    def on_fit_start(self, trainer: Any, pl_module: nn.Module) -> None:
        self._node, self._training = None, False
        twins = [other for other in trainer.callbacks if isinstance(other, NormalFrameMonitor)]
        if self.supplied and not host.is_first_twin(trainer, self, NormalFrameMonitor):
            return
        try:
            node = host.find_field(pl_module, self._choice)
        except ValueError:
            if self.supplied:
                return
            raise
        earlier = twins[: twins.index(self)]
        self._node = None if any(twin._node is node for twin in earlier) else node

    def on_train_start(self, trainer: Any, pl_module: nn.Module) -> None:
        if self._node is None:
            return
        others = (other for other in trainer.callbacks if isinstance(other, TorusRegularizer))
        self._regularizer = next((other for other in others if other.acts_on(self._node)), None)
        self._watched = bool(host.watchers(trainer, METRICS))
        self._first_step, self._training, self._seen = trainer.global_step, True, None
        self._next = self._after(trainer.global_step, FIRST_STEP)
        self._began, self._spent = time.perf_counter(), 0.0

    def on_train_batch_start(self, trainer: host.Trainer, *_: Any) -> None:
        wanted = self._seen is None or self._watched or trainer.global_step + 1 >= self._next
        if self._training and (wanted or host.is_last_step(trainer, ahead=1)):
            module = Field(self._node).module
            self._hooks.callback(
                module.register_forward_pre_hook(self._see, with_kwargs=True).remove
            )

    def on_train_batch_end(self, trainer: host.Trainer, *_: Any) -> None:
        self._hooks.close()
        if not self._training:
            return
        if (self._watched and host.is_check_due(trainer, METRICS)) or (
            trainer.global_step >= self._next and not host.is_last_step(trainer)
        ):
            self._report(trainer)

    def on_validation_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self._training and self._watched:
            self._report(trainer)

    def on_train_end(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self._training:
            if self._regularizer is not None:
                self._regularizer.on_train_end(trainer, pl_module)
            self._report(trainer, final=True)
            self._training = False

    def on_exception(self, *_: Any) -> None:
        self._hooks.close()
        self._training = False

    def _see(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        batches = [v for v in (*args, *kwargs.values()) if isinstance(v, Tensor) and v.ndim == 2]
        if batches and len(batches[-1]):
            self._seen = batches[-1].detach()[0]

    def _report(self, trainer: host.Trainer, final: bool = False) -> None:
        step, began = trainer.global_step, time.perf_counter()
        if self.history and self.history[-1].step == step and step > self._first_step:
            if not final:
                return
            self.history.pop()
        with ExitStack() as stack:
            # What a watcher judges must be what a checkpoint would hold.
            if self._watched and self._regularizer is not None:
                stack.enter_context(self._regularizer.showing(trainer))
            report = self._survey(step) if trainer.is_global_zero else None
        now = time.perf_counter()
        self._spent += now - began
        pace = (now - self._began - self._spent) / max(1, step - self._first_step)
        affordable = self._first_step + (self._spent + now - began) / (SHARE * max(pace, 1e-9))
        # All processes follow the first one's clock.
        report, wait = trainer.strategy.broadcast((report, math.ceil(affordable) - step))
        assert report is not None
        self._next = self._after(step, wait)
        self.history.append(report)
        host.log(trainer, _metrics(report))

    def _after(self, step: int, wait: int) -> int:
        return step + max(1, wait) if self.every is None else (step // self.every + 1) * self.every

    def _survey(self, step: int) -> Report:
        data = self._regularizer.torus if self._regularizer else None
        given = self.start if self.start is not None else data if data is not None else self._seen
        reference = data or (self.start if isinstance(self.start, Torus) else None)
        latest = self.history[-1].torus if self.history else None
        starts = [start for start in (latest, given) if start is not None]
        return survey(Field(self._node), starts, reference, step)


def _metrics(report: Report) -> dict[str, float]:
    top = math.nan if report.exponents is None else float(report.exponents[0])
    values = (float(report.torus is not None), top, report.frequency_drift, report.residual)
    frequencies = [] if report.frequencies is None else report.frequencies.tolist()
    own = {f"torus/frequency_{axis + 1}": value for axis, value in enumerate(frequencies)}
    return dict(zip(METRICS, values, strict=True)) | own
