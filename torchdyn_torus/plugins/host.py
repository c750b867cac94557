"""What the callbacks rely on in Lightning and torchdyn. tests/test_host.py checks each fact."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import lightning.pytorch
import pytorch_lightning
import torch
from torch import Tensor, nn

from ..fields import Field, is_neural_ode
from ..training.processes import Processes

if TYPE_CHECKING:
    _Older = object
else:
    _Older = pytorch_lightning.Callback


class Callback(lightning.pytorch.Callback, _Older):
    """A callback for a Trainer of either namespace.

    Attributes:
        supplied: 0 for one that the user passed. Those from the entry point are numbered from 1.
    """

    supplied = 0


Trainer = lightning.pytorch.Trainer

# Strategies under which no process holds all of a field's weights.
SHARDED = {"FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}
AVERAGERS = {"WeightAveraging", "StochasticWeightAveraging"}
STOCHASTIC = (
    "The model is a neural SDE, whose noise makes its phase diffuse, so that no torus is "
    "invariant. Use a NeuralODE."
)
Twin = TypeVar("Twin", bound=Callback)


def is_a(candidate: object, names: set[str]) -> bool:
    """`isinstance` by the names of classes, which the two namespaces share."""
    return any(kind.__name__ in names for kind in type(candidate).__mro__)


def check_unsharded(trainer: Trainer) -> None:
    if is_a(trainer.strategy, SHARDED):
        raise ValueError(
            f"{type(trainer.strategy).__name__} splits the weights between processes, and a "
            'torus needs the whole field. Use strategy="ddp".'
        )


def processes(trainer: Trainer) -> Processes:
    return Processes(trainer.global_rank, trainer.world_size)


def find_field(model: nn.Module, choice: str | nn.Module | None) -> nn.Module:
    """The chosen submodule of the user's model, or else its only NeuralODE."""
    field = _chosen(model, choice)
    if any(map(_is_stochastic, field.modules())):
        raise ValueError(STOCHASTIC)
    return field


def _is_stochastic(module: nn.Module) -> bool:
    return is_a(module, {"NeuralSDE", "SDEFunc"}) or hasattr(module, "sde_type")


def _chosen(model: nn.Module, choice: str | nn.Module | None) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    found = [name for name, module in model.named_modules() if is_neural_ode(module)]
    if choice is None and len(found) == 1:
        return modules[found[0]]
    if isinstance(choice, str) and choice in modules:
        return modules[choice]
    if isinstance(choice, nn.Module) and choice in modules.values():
        return choice
    owner = type(model).__name__
    if choice is not None:
        given = repr(choice) if isinstance(choice, str) else f"This {type(choice).__name__}"
        raise ValueError(f"{given} is no submodule of {owner}. Its NeuralODEs are {found}.")
    if found:
        raise ValueError(f"{owner} has several NeuralODEs: {found}. Pick one: field={found[0]!r}.")
    if any(map(_is_stochastic, modules.values())):
        raise ValueError(STOCHASTIC)
    raise ValueError(
        f"{owner} holds no torchdyn NeuralODE. Name the submodule that is its vector field, as in "
        'field="net".'
    )


def share_weights(first: nn.Module, second: nn.Module) -> bool:
    """Whether these are one field, perhaps once with its NeuralODE and once without."""
    ours, theirs = (set(map(id, Field(node).module.parameters())) for node in (first, second))
    return first is second or not ours.isdisjoint(theirs)


def is_first_twin(
    trainer: Any, callback: Callback, kind: type[Twin], same: Callable[[Twin], bool] = bool
) -> bool:
    """Whether this is the one callback of its kind that acts: the user's first, if there is any.

    Callbacks that the user passed are twins only where `same` says so.
    """
    others = (other for other in trainer.callbacks if isinstance(other, kind))
    twins = [other for other in others if callback.supplied or other is callback or same(other)]
    return callback is min(twins, key=lambda twin: twin.supplied > 0)


def gradient_scale(trainer: Trainer, optimizer: torch.optim.Optimizer) -> float | None:
    """What gradients are multiplied by in `on_before_optimizer_step`, or None without a scaler.

    Lightning has unscaled them by then, unless the optimiser is a fused one that does so itself.
    """
    if (scaler := _scaler(trainer)) is None:
        return None
    return scaler.get_scale() if getattr(optimizer, "_step_supports_amp_scaling", False) else 1.0


def backward_scale(trainer: Trainer) -> float:
    """What Lightning multiplies a loss by before `backward`."""
    scaler = _scaler(trainer)
    return (1.0 if scaler is None else scaler.get_scale()) / trainer.accumulate_grad_batches


def _scaler(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def is_last_step(trainer: Trainer, ahead: int = 0) -> bool:
    """Whether training is known to end with this batch, once it has taken `ahead` more steps."""
    last_epoch = trainer.current_epoch + 1 == trainer.max_epochs and trainer.is_last_batch
    return last_epoch or trainer.global_step + ahead == trainer.max_steps


def watchers(trainer: Any, keys: tuple[str, ...]) -> list[Any]:
    """The early-stopping and checkpoint callbacks that depend on one of these metrics."""
    return [other for other in trainer.callbacks if getattr(other, "monitor", None) in keys]


def may_end(trainer: Any) -> bool:
    """Whether the run ends with this batch, or an `EarlyStopping` would end it on a poor score."""
    stoppers = (other for other in trainer.callbacks if is_a(other, {"EarlyStopping"}))
    impatient = any(0 < other.wait_count >= other.patience - 1 for other in stoppers)
    return impatient or is_ending(trainer)


def is_ending(trainer: Any) -> bool:
    """Whether the run ends with this batch, by its limits or on request."""
    return is_last_step(trainer) or (trainer.should_stop and trainer.fit_loop._can_stop_early)


def averages(trainer: Any) -> bool:
    """Whether a callback keeps an average of the weights."""
    return any(is_a(other, AVERAGERS) for other in trainer.callbacks)


def put_first(trainer: Any, *kinds: type[Callback]) -> None:
    """Have the hooks of these callbacks run first, or else right after those that average."""
    ours = [other for kind in kinds for other in trainer.callbacks if isinstance(other, kind)]
    others = [other for other in trainer.callbacks if not isinstance(other, kinds)]
    place = max((i + 1 for i, other in enumerate(others) if is_a(other, AVERAGERS)), default=0)
    # A new list, since Lightning is going through the old one.
    trainer.callbacks = [*others[:place], *ours, *others[place:]]


def save_last_again(trainer: Any, outdated: bool) -> None:
    """Write the checkpoints that stand for the end of the run, where they lack its final weights.

    `outdated` says that those of the last step do. One that was kept for its score stays as scored.
    """
    for saver in (other for other in trainer.callbacks if is_a(other, {"ModelCheckpoint"})):
        current = saver._last_global_step_saved == trainer.global_step
        paths = [saver.best_model_path] * (current and outdated and saver.monitor is None)
        paths += [saver.last_model_path] * (saver.save_last is True and (outdated or not current))
        for path in filter(None, paths):
            trainer.save_checkpoint(path, saver.save_weights_only)


def averaged(trainer: Any, model: nn.Module, part: nn.Module) -> nn.Module:
    """The copy of this part that a `WeightAveraging` validates and saves, or else the part."""
    for other in trainer.callbacks:
        if is_a(other, {"WeightAveraging"}):
            name = next(name for name, module in model.named_modules() if module is part)
            return other._average_model.module.get_submodule(name)
    return part


def is_check_due(trainer: Trainer, keys: tuple[str, ...]) -> bool:
    """Whether a watcher may read these metrics before the next batch, other than at validation."""
    epoch_ends = trainer.is_last_batch or trainer.should_stop or is_last_step(trainer)
    for watcher in watchers(trainer, keys):
        if hasattr(watcher, "_every_n_train_steps"):  # A ModelCheckpoint.
            steps, epochs = watcher._every_n_train_steps, watcher._every_n_epochs
            if watcher._train_time_interval or (steps and trainer.global_step % steps == 0):
                return True
            by_epoch = epochs and (trainer.current_epoch + 1) % epochs == 0
            by_epoch = by_epoch and watcher._should_save_on_train_epoch_end(trainer)
        else:
            by_epoch = getattr(watcher, "_check_on_train_epoch_end", True)
        if epoch_ends and by_epoch:
            return True
    return False


def log(trainer: Trainer, metrics: dict[str, float]) -> None:
    """Report metrics from any hook, which `LightningModule.log` does not allow."""
    trainer.callback_metrics.update(
        {key: torch.tensor(value, device="cpu") for key, value in metrics.items()}
    )
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=trainer.global_step)


StateFilter = Callable[[Trainer, dict[str, Tensor]], dict[str, Tensor]]


def filter_saved_weights(trainer: Any, change: StateFilter) -> None:
    """Pass the weights of every checkpoint of this Trainer through `change`.

    `on_save_checkpoint` cannot do it: Lightning skips that hook under `save_weights_only=True`.
    """
    current = inner = trainer.strategy.lightning_module_state_dict
    while isinstance(inner, partial) and inner.func is _filtered:
        if inner.args[0] == change:
            return
        inner = inner.args[2]
    trainer.strategy.lightning_module_state_dict = partial(_filtered, change, trainer, current)


def _filtered(change: StateFilter, trainer: Trainer, original: Callable) -> dict[str, Tensor]:
    return change(trainer, original())
