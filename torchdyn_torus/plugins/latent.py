"""Trains a latent model against a fixed field: the encoder is pulled onto that field's torus."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.recordings import read
from ..errors import NoTorusError
from ..fields.adapter import Field
from ..fitting.fit import fit_torus
from ..geometry.torus import Torus
from ..models.attractor import Attractor
from ..models.identification import Findings
from ..models.suitability import check_suitable, frequency_error
from ..training import latent
from ..training.solves import SolverWatch
from . import host

# The tube is wide, since an encoder's first states are rough for much of its training.
RADIUS = 0.3
# The gradient of the encoder's loss is made this many times as large as the task's. Simulated
# recordings never run out, while the real ones can be learned by heart.
PULL = 4.0


class Latent:
    """The fit of the observations, and the encoder's loss."""

    def __init__(self, encode: latent.Encode, t: Any, y: Any, options: Mapping[str, Any]) -> None:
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
        self._outcome: latent.Simulator | NoTorusError
        try:
            fit = fit_torus(t, y, **{**self.options, "sigma": sigma})
            check_suitable(fit)
            self._outcome = latent.Simulator(fit, self.recordings, self.layout, self.shared_times)
        except NoTorusError as error:
            self._outcome = error

    @property
    def simulator(self) -> latent.Simulator:
        if isinstance(self._outcome, NoTorusError):
            raise self._outcome
        return self._outcome

    def observed(self) -> Findings:
        """All that is known before the model is."""
        return Findings([], self.simulator.fit)

    def findings(self, model: nn.Module, node: nn.Module) -> Findings:
        # The model is only looked at. cuDNN's recurrent layers have no gradient in that mode.
        with Field(model).borrowed(), torch.backends.cudnn.flags(enabled=False):
            torus = latent.prescribe(self.encode, _others(model, node), self.simulator, _like(node))
        fit = self.simulator.fit
        return Findings([Attractor.of(torus, None, RADIUS, frequency_error(fit))], fit)

    def correct(
        self,
        trainer: host.Trainer,
        watch: SolverWatch,
        torus: Torus,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        """Drop the field's gradients, and add the encoder's loss to those of the other weights.

        Its gradient is sized by the task's, so the scale of the user's loss has no effect.
        """
        for weight in Field(watch.node).weights.values():
            weight.grad = None
        stepped = [weight for group in optimizer.param_groups for weight in group["params"]]
        weights = [weight for weight in stepped if weight.grad is not None]
        seed = 1 + trainer.global_step * trainer.world_size + trainer.global_rank
        like = _like(watch.node)
        with torch.enable_grad():
            loss = latent.encoder_loss(self.encode, self.simulator, like, torus, watch.start, seed)
        if not weights or not loss.requires_grad:
            return
        found = torch.autograd.grad(loss, weights, allow_unused=True)
        pairs = [(w.grad, g) for w, g in zip(weights, found, strict=True) if g is not None]
        if pairs:
            tasks, pulls = zip(*pairs, strict=True)
            pull = trainer.strategy.reduce(_flat(pulls))
            pull = (PULL * pull * _flat(tasks).norm() / pull.norm()).nan_to_num(0, 0, 0)
            for task, part in zip(tasks, pull.split([task.numel() for task in tasks]), strict=True):
                task += part.view(task.shape)


def _like(node: nn.Module) -> Tensor:
    return next(node.parameters())


def _others(model: nn.Module, node: nn.Module) -> list[Tensor]:
    own = set(map(id, Field(node).weights.values()))
    return [
        weight for weight in model.parameters() if weight.requires_grad and id(weight) not in own
    ]


def _flat(tensors: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
