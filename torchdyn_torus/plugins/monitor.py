"""`NormalFrameMonitor`: the callback that measures stability during training."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..fields import Field
from ..fields.forcing import fundamental, with_clock
from ..fields.stepping import check_stepping
from ..geometry.torus import Torus
from ..numerics import full_precision
from ..stability.report import Report, survey
from ..training.run import Run
from ..training.settings import check_every
from ..training.solves import SolverWatch, without_loss_column
from . import host
from .regularizer import TorusRegularizer

METRICS = ("torus/found", "torus/top_exponent", "torus/frequency_drift", "torus/invariance")
# By default the first report comes after `FIRST_STEP` steps, and the later ones are spaced to take
# a `SHARE` of the training time. The last report comes on top.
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
        forcing, step, solver: As for the regulariser. Beside one, the monitor takes that one's.

    Attributes:
        history: The reports so far.
    """

    def __init__(
        self,
        start: Torus | Tensor | None = None,
        *,
        every: int | None = None,
        field: str | nn.Module | None = None,
        forcing: float | Sequence[float] | None = None,
        step: float | None = None,
        solver: str | None = None,
    ) -> None:
        check_every(every)
        check_stepping(step, solver)
        self._forcing, self._steps = fundamental(forcing), (step, solver)
        self.start, self.every, self._choice = start, every, field
        self.history: list[Report] = []
        self._watch: SolverWatch | None = None
        self._regularizer: TorusRegularizer | None = None
        self._seen: tuple[Tensor, Tensor] | None = None
        self._hooks = ExitStack()
        self._next = self._first_step = 0
        self._began = self._spent = 0.0
        self._watched = self._training = False

    def setup(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        self._watch, self._training = None, False
        if host.averages(trainer):
            host.put_first(trainer, TorusRegularizer, NormalFrameMonitor)
        if stage == "fit" and not self.supplied:
            host.check_unsharded(trainer)

    def on_fit_start(self, trainer: Any, pl_module: nn.Module) -> None:
        with suppress(ValueError) if self.supplied else nullcontext():
            host.check_unsharded(trainer)
            node = host.find_field(pl_module, self._choice)

            def same(twin: NormalFrameMonitor) -> bool:
                return twin._watch is not None and twin._watch.node is node

            if host.is_first_twin(trainer, self, NormalFrameMonitor, same):
                self._watch = SolverWatch(node, *self._steps)

    def on_train_start(self, trainer: Any, pl_module: nn.Module) -> None:
        if self._watch is None:
            return
        others = (other for other in trainer.callbacks if isinstance(other, TorusRegularizer))
        self._regularizer = next((one for one in others if one.acts_on(self._watch.node)), None)
        self._watched = bool(host.watchers(trainer, METRICS))
        self._first_step, self._training, self._seen = trainer.global_step, True, None
        self._next = self._after(trainer.global_step, FIRST_STEP)
        self._began, self._spent = time.perf_counter(), 0.0

    def on_train_batch_start(self, trainer: host.Trainer, *_: Any) -> None:
        if not self._training or self._watch is None:
            return
        if self._run is None:
            self._watch.open()
            self._hooks.callback(self._watch.close)
        wanted = self._seen is None or self._watched or trainer.global_step + 1 >= self._next
        if wanted or host.is_last_step(trainer, ahead=1):
            module = Field(self._watch.node).module
            self._hooks.enter_context(module.register_forward_pre_hook(self._see, with_kwargs=True))

    def on_before_backward(self, *_: Any) -> None:
        # An adjoint solves backwards, with steps and states of its own.
        if self._watch is not None and self._watch.calls:
            self._watch.close()

    def on_train_batch_end(self, trainer: host.Trainer, *_: Any) -> None:
        self._hooks.close()
        if not self._training:
            return
        checked = self._watched and host.processes(trainer).any(host.is_check_due(trainer, METRICS))
        if checked or (trainer.global_step >= self._next and not host.is_last_step(trainer)):
            self._report(trainer)

    def on_validation_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self._training and self._watched:
            self._report(trainer)

    def on_train_end(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        if self._training:
            self._report(trainer, final=True)
            self._training = False

    def on_exception(self, *_: Any) -> None:
        self._hooks.close()
        self._training = False

    @property
    def _run(self) -> Run | None:
        """The regulariser's, for as long as it watches the solver."""
        run = self._regularizer.run if self._regularizer else None
        return run if run is not None and run.wants_batches else None

    def _see(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        tensors = [v.detach() for v in (*args, *kwargs.values()) if isinstance(v, Tensor)]
        batches = [value for value in tensors if value.ndim >= 2 and len(value)]
        if batches:
            times = (value.flatten()[0] for value in tensors if value.ndim < 2)
            self._seen = next(times, torch.zeros(())), batches[-1][0]

    def _report(self, trainer: host.Trainer, final: bool = False) -> None:
        step, began = trainer.global_step, time.perf_counter()
        if self.history and self.history[-1].step == step and step > self._first_step:
            if not final:
                return
            self.history.pop()
        assert self._watch is not None
        # What a watcher judges must be what a checkpoint would hold.
        watch, processes = self._watch, host.processes(trainer)
        regularizer = self._regularizer if self._watched and self._run else None
        with regularizer.showing(trainer) if regularizer else nullcontext(watch.node) as node:
            report = processes.first(lambda: self._survey(node, watch, step))
        now = time.perf_counter()
        self._spent += now - began
        pace = (now - self._began - self._spent) / max(1, step - self._first_step)
        affordable = self._first_step + (self._spent + now - began) / (SHARE * max(pace, 1e-9))
        # All processes follow the first one's clock.
        self._next = self._after(step, processes.first(lambda: math.ceil(affordable) - step))
        self.history.append(report)
        host.log(trainer, _metrics(report))

    def _after(self, step: int, wait: int) -> int:
        return step + max(1, wait) if self.every is None else (step // self.every + 1) * self.every

    def _survey(self, node: nn.Module, watch: SolverWatch, step: int) -> Report:
        try:
            with full_precision():
                return self._search(node, watch, step)
        except Exception as error:
            if not self.supplied:
                raise
            return Report(step, "not_found", f"The search failed with {error!r}.")

    def _search(self, node: nn.Module, watch: SolverWatch, step: int) -> Report:
        data = self._regularizer.torus if self._regularizer else None
        forcing, stepping = self._forcing, watch.stepping
        if (run := self._run) is not None:
            forcing, stepping = forcing or run.settings.fundamental, stepping or run.stepping
        given = data if self.start is None else self.start
        shape: tuple[int, ...] = ()
        if self._seen is not None:
            t, seen = self._seen[0].cpu(), without_loss_column(node, self._seen[1]).cpu()
            shape, seen = tuple(seen.shape), seen.flatten()
            seen = seen if forcing is None else with_clock(seen, t.to(seen), forcing)
            given = seen if given is None else given
        if isinstance(given, Tensor):
            given = given.detach().cpu().flatten()
        reference = data or (self.start if isinstance(self.start, Torus) else None)
        latest = self.history[-1].torus if self.history else None
        starts = [start for start in (latest, given) if start is not None]
        return survey(Field(node, forcing, shape), stepping, starts, reference, step)


def _metrics(report: Report) -> dict[str, float]:
    top = math.nan if report.exponents is None else float(report.exponents[0])
    values = (float(report.torus is not None), top, report.frequency_drift, report.residual)
    frequencies = [] if report.frequencies is None else report.frequencies.tolist()
    own = {f"torus/frequency_{axis + 1}": value for axis, value in enumerate(frequencies)}
    return dict(zip(METRICS, values, strict=True)) | own
