"""The guard's objective under Lightning: the user's own training step, on batches that it had."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from ..training.batches import Batches, copied


class Replay:
    """Gives the step's mean loss on these batches. Call it inside `sandboxed`."""

    def __init__(self, trainer: Any, model: Any, batches: Batches) -> None:
        self.trainer, self.model, self.batches = trainer, model, batches

    def __call__(self) -> float | None:
        """None if the step gives no loss, or cannot be run out of its turn."""
        with suppress(Exception), self._disconnected():
            losses = [
                self._loss(copied(one.values), one.index) for one in self.batches.kept.values()
            ]
            return fmean(loss.item() for loss in losses if loss is not None)
        return None

    def _loss(self, batch: Any, index: int) -> Tensor | None:
        step = self.model.training_step
        indexed = is_param_in_hook_signature(step, "batch_idx", min_args=2)
        self.model.on_train_batch_start(batch, index)
        try:
            with self.trainer.precision_plugin.train_step_context():
                output = step(batch, index) if indexed else step(batch)
        except _Backward as stop:
            output = stop.args[0]
        loss = output.get("loss") if isinstance(output, Mapping) else output
        return None if loss is None else loss.detach()

    @contextmanager
    def _disconnected(self) -> Iterator[None]:
        """Nothing is logged, and a step that optimises by hand ends at its first `backward`."""
        trainer, model = self.trainer, self.model
        with ExitStack() as stack:
            stack.callback(setattr, trainer, "should_stop", trainer.should_stop)
            stack.callback(setattr, trainer, "loggers", trainer.loggers)
            trainer.loggers = [DummyLogger() for _ in trainer.loggers]
            for module in model.modules():
                if hasattr(module, "log_dict"):
                    vars(module).update(log=_ignore, log_dict=_ignore, print=_ignore)
            if not model.automatic_optimization:
                bare = partial(model.optimizers, use_pl_optimizer=False)
                vars(model).update(manual_backward=_stop, optimizers=lambda *_, **__: bare())
                stack.enter_context(patch.object(torch.Tensor, "backward", _stop))
            yield


class _Backward(BaseException):
    """Carries a loss out of the user's step, past any handler of theirs."""


def _stop(loss: Tensor, *_: Any, **__: Any) -> None:
    raise _Backward(loss)


def _ignore(*_: Any, **__: Any) -> None:
    pass
