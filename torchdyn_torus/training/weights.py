"""Projected weights for a field, kept beside the ones that the optimiser trains."""

from itertools import chain

import torch
from torch import Tensor, nn

from ..fields.adapter import Field

Weights = dict[str, Tensor]


class Shadow:
    """Holds projected weights, and shows them in the field or in its saved state.

    Buffers are held too: projected weights are right only with the statistics they were
    projected under. Copies live on the CPU.

    Attributes:
        projected: The latest projected weights.
        source: The live weights that they were projected from.
        hidden: The live weights, while the field shows the projected ones.
    """

    def __init__(self, node: nn.Module) -> None:
        self.node = node
        self.projected: Weights | None = None
        self.source: Weights | None = None
        self.hidden: Weights | None = None

    def read(self) -> Weights:
        """A copy of what the field holds now."""
        return {name: value.detach().to("cpu", copy=True) for name, value in _tensors(self.node)}

    @torch.no_grad()
    def write(self, weights: Weights, node: nn.Module | None = None) -> None:
        """Put these weights in the field, or in another of its kind."""
        for name, value in _tensors(self.node if node is None else node):
            value.copy_(weights[name])

    def holds(self, weights: Weights | None, node: nn.Module | None = None) -> bool:
        """Whether the field holds exactly these weights."""
        return weights is not None and all(
            torch.equal(value.cpu(), weights[name])
            for name, value in _tensors(self.node if node is None else node)
        )

    def show(self) -> None:
        """Put the projected weights in the field."""
        if self.projected is not None and self.hidden is None:
            self.hidden = self.read()
            self.write(self.projected)

    def hide(self) -> None:
        """Put the live weights back."""
        if self.hidden is not None:
            self.write(self.hidden)
            self.hidden = None

    def substitute(self, state: Weights, node: nn.Module) -> Weights:
        """Swap the projected weights into a `state_dict`, under every key that has this node's."""
        if self.projected is not None:
            copies = {_place(value): self.projected[name] for name, value in _tensors(node)}
            for key, value in state.items():
                if isinstance(value, Tensor) and _place(value) in copies:
                    state[key] = copies[_place(value)].to(value)
        return state


def _tensors(node: nn.Module) -> list[tuple[str, Tensor]]:
    module = Field(node).module
    return list(chain(module.named_parameters(), module.named_buffers()))


def _place(value: Tensor) -> tuple[int, torch.Size]:
    return value.data_ptr(), value.shape
