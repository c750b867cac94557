"""Trains a latent model against a fixed field: the encoder is pulled onto that field's torus."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.recordings import read
from ..errors import NoTorusError
from ..fields import Field
from ..fitting.fit import fit_torus
from ..geometry.torus import Torus
from ..models.attractor import Attractor
from ..models.dynamics import Dynamics
from ..models.suitability import check_suitable, frequency_error
from ..numerics import on_the_cpu
from . import latent_torus
from .processes import Processes
from .solves import SolverWatch

# The tube's radius. It is wide, since an encoder's first states are rough for a long time.
RADIUS = 0.3
# The gradient of the encoder's loss is made this many times as large as the task's. Simulated
# recordings never run out, while the real ones can be learned by heart.
PULL = 4.0


class Latent:
    """The fit of the observations, and the encoder's loss."""

    @on_the_cpu()
    def __init__(
        self, encode: latent_torus.Encode, t: Any, y: Any, options: Mapping[str, Any]
    ) -> None:
        self.encode, self.options = encode, options
        self.recordings, self.layout = read(t, y, options["sigma"])
        if not (self.layout.listed or self.layout.batched):
            raise ValueError(
                "With encode, pass the recordings as the encoder reads them: shaped (batch, time, "
                "channels), or as a list."
            )
        self.shared_times = np.ndim(next(iter(t))) == 0
        self.identify(t, y, options["sigma"])

    def identify(self, t: Any, y: Any, sigma: Any) -> None:
        self._outcome: latent_torus.Simulator | NoTorusError
        try:
            fit = fit_torus(t, y, **{**self.options, "sigma": sigma})
            check_suitable(fit)
            self._outcome = latent_torus.Simulator(
                fit, self.recordings, self.layout, self.shared_times
            )
        except NoTorusError as error:
            self._outcome = error

    @property
    def simulator(self) -> latent_torus.Simulator:
        if isinstance(self._outcome, NoTorusError):
            raise self._outcome
        return self._outcome

    def observed(self) -> Dynamics:
        """All that is known before the model is."""
        if isinstance(self._outcome, NoTorusError):
            return Dynamics(reason=str(self._outcome), recordings=self.recordings)
        return Dynamics(fit=self._outcome.fit, recordings=self.recordings)

    def dynamics(self, model: nn.Module, node: nn.Module) -> Dynamics:
        """The latent torus that this model's encoder can reach."""
        # The model is only looked at. cuDNN's recurrent layers have no gradient in that mode.
        try:
            with Field(model).borrowed(), _without_cudnn():
                weights, fit = _others(model, node), self.simulator.fit
                torus = latent_torus.prescribe(self.encode, weights, self.simulator, _like(node))
                return Dynamics([Attractor.of(torus, None, RADIUS, frequency_error(fit))], fit)
        except NoTorusError as error:
            return Dynamics(reason=str(error))

    @on_the_cpu()
    def correct(
        self,
        watch: SolverWatch,
        torus: Torus,
        optimizer: torch.optim.Optimizer,
        processes: Processes,
        step: int,
    ) -> None:
        """Drop the field's gradients, and add the encoder's loss to those of the other weights.

        Its gradient is sized by the task's, so the scale of the user's loss has no effect.
        """
        for weight in Field(watch.node).weights.values():
            weight.grad = None
        stepped = [weight for group in optimizer.param_groups for weight in group["params"]]
        weights = [weight for weight in stepped if weight.grad is not None]
        seed = 1 + step * processes.count + processes.rank
        like = _like(watch.node)
        with torch.enable_grad():
            loss = latent_torus.encoder_loss(
                self.encode, self.simulator, like, torus, watch.start, seed
            )
        if not weights or not loss.requires_grad:
            return
        found = torch.autograd.grad(loss, weights, allow_unused=True)
        pairs = [(w.grad, g) for w, g in zip(weights, found, strict=True) if g is not None]
        if pairs:
            tasks, pulls = zip(*pairs, strict=True)
            pull = processes.mean(_flat(pulls))
            pull = (PULL * pull * _flat(tasks).norm() / pull.norm()).nan_to_num(0, 0, 0)
            for task, part in zip(tasks, pull.split([task.numel() for task in tasks]), strict=True):
                task += part.view(task.shape)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    # `cudnn.flags` would also set the older TF32 switch, which torch refuses beside the newer ones.
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _like(node: nn.Module) -> Tensor:
    return next(node.parameters())


def _others(model: nn.Module, node: nn.Module) -> list[Tensor]:
    own = set(map(id, Field(node).weights.values()))
    return [
        weight for weight in model.parameters() if weight.requires_grad and id(weight) not in own
    ]


def _flat(tensors: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
