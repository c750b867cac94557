"""A second set of weights for a module, kept beside the ones that the optimiser trains."""

from itertools import chain

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]


class Shadow:
    """Holds projected weights, and shows them in the module or in its saved state.

    Buffers are held too: projected weights are right only with the statistics they were
    projected under. Copies live on the CPU.

    Attributes:
        projected: The latest projected weights.
        source: The live weights that they were projected from.
        hidden: The live weights, while the module shows the projected ones.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.projected: Weights | None = None
        self.source: Weights | None = None
        self.hidden: Weights | None = None

    def read(self) -> Weights:
        """A copy of what the module holds now."""
        return {name: value.detach().to("cpu", copy=True) for name, value in self._tensors()}

    @torch.no_grad()
    def write(self, weights: Weights) -> None:
        for name, value in self._tensors():
            value.copy_(weights[name])

    def holds(self, weights: Weights | None) -> bool:
        """Whether the module holds exactly these weights."""
        return weights is not None and all(
            torch.equal(value.cpu(), weights[name]) for name, value in self._tensors()
        )

    def show(self) -> None:
        """Put the projected weights in the module."""
        if self.projected is not None and self.hidden is None:
            self.hidden = self.read()
            self.write(self.projected)

    def hide(self) -> None:
        """Put the live weights back."""
        if self.hidden is not None:
            self.write(self.hidden)
            self.hidden = None

    def substitute(self, state: Weights) -> Weights:
        """Swap the projected weights into a `state_dict`, under every key that has them."""
        if self.projected is not None:
            projected = self.projected
            copies = {_place(value): projected[name] for name, value in self._tensors()}
            for key, value in state.items():
                if isinstance(value, Tensor) and _place(value) in copies:
                    state[key] = copies[_place(value)].to(value)
        return state

    def _tensors(self) -> list[tuple[str, Tensor]]:
        return list(chain(self.module.named_parameters(), self.module.named_buffers()))


def _place(value: Tensor) -> tuple[int, torch.Size]:
    return value.data_ptr(), value.shape
