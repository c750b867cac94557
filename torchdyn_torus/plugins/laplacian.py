"""`LaplacianCorrection`: the callback that corrects the gradients of `WFB` layers."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from ..waves.laplacian import correct, layers_of
from ..waves.wfb import CORRECTED, WFB
from . import host


class LaplacianCorrection(host.Callback):
    """Gives each `WFB` with a positive `laplacian_weight` its correction before every step.

    Lightning adds this callback by itself to any Trainer that is built after `WFB` is imported.
    Pass your own to give a schedule; it then acts in place of that one. It has no state to save.

    Args:
        schedule: Maps the Trainer's global step to a factor for every layer's λ.
    """

    def __init__(self, schedule: Callable[[int], float] | None = None) -> None:
        self.schedule = schedule
        self._layers: list[WFB] = []

    def on_train_start(self, trainer: host.Trainer, pl_module: nn.Module) -> None:
        acts = host.is_first_twin(trainer, self, LaplacianCorrection)
        self._layers = layers_of(pl_module) if acts else []
        for layer in self._layers:
            layer.tally.clear()

    def on_before_backward(self, trainer: host.Trainer, pl_module: nn.Module, loss: Tensor) -> None:
        # Sums from a `backward` whose gradients were since thrown away must go with them.
        for layer in self._layers:
            if all(getattr(layer, name).grad is None for name in CORRECTED):
                layer.tally.clear()

    def on_before_optimizer_step(
        self, trainer: host.Trainer, pl_module: nn.Module, optimizer: Optimizer
    ) -> None:
        if not self._layers:
            return
        factor = self.schedule(trainer.global_step) if self.schedule else 1.0
        scale = host.gradient_scale(trainer, optimizer)
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        total = partial(trainer.strategy.reduce, reduce_op="sum")
        for layer in self._layers:
            # A scaler has already looked for overflows, and would miss one that is written now.
            correct(layer, total, factor * (scale or 1.0), stepped, finite=scale is not None)
