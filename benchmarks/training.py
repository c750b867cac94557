"""A torchdyn model as its users write it, with no knowledge of this package."""

import contextlib
import io

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchdyn.core import NeuralODE

# The tests' --device option changes it.
DEFAULTS = {"accelerator": "cpu", "devices": 1}


def placement() -> dict:
    """The options that say where a Trainer runs."""
    return DEFAULTS


def network(size: int, width: int = 64, seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    layers = [nn.Linear(size, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, size))


def neural_ode(field: nn.Module, solver: str = "rk4", **options) -> NeuralODE:
    with contextlib.redirect_stdout(io.StringIO()):
        return NeuralODE(field, solver=solver, **options)


class Steps:
    """The training logic, for a LightningModule of either namespace."""

    def __init__(self, t: Tensor, net: nn.Module, anneal_over: int | None = None, **ode) -> None:
        super().__init__()
        self.times, self.anneal_over = t, anneal_over
        self.net, self.node = net, neural_ode(net, **ode)

    def loss(self, x: Tensor) -> Tensor:
        return (self.node.trajectory(x[:, 0], self.times).transpose(0, 1) - x).square().mean()

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        return self.loss(batch[0])

    def validation_step(self, batch: list[Tensor], index: int) -> None:
        self.log("val_loss", self.loss(batch[0]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 1e-2)
        if self.anneal_over is None:
            return optimizer
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.anneal_over)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Learner(Steps, lightning.LightningModule):
    pass


def loader(x: Tensor, batch: int = 64, shuffle: bool = False) -> DataLoader:
    return DataLoader(TensorDataset(x), batch, shuffle)


def trainer(*callbacks, host=lightning, **options) -> lightning.Trainer:
    """A Trainer that prints and writes nothing unless asked to."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(type(callback).__name__ == "ModelCheckpoint" for callback in callbacks)
    defaults = {**quiet, "enable_checkpointing": saves, **placement()}
    return host.Trainer(callbacks=list(callbacks), **{**defaults, **options})
