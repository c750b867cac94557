"""Projected weights for a field, kept beside the ones that the optimiser trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from ..fields import Field, Weights


class ProjectedWeights:
    """Holds projected weights, and shows them in the field or in its saved state.

    Buffers are held too: projected weights are right only with the statistics they were
    projected under. Copies live on the CPU.

    Attributes:
        projected: The latest projected weights, or None if the live ones are to serve.
        source: The live weights that were last projected.
    """

    def __init__(self, node: nn.Module) -> None:
        self.node = node
        self.projected: Weights | None = None
        self.source: Weights | None = None
        # While projected weights are shown, each tensor's shown and live values. They are kept by
        # tensor and not by name, since pruning renames them.
        self._hidden: dict[Tensor, tuple[Tensor, Tensor]] = {}

    @property
    def shown(self) -> bool:
        return bool(self._hidden)

    @property
    def outgrown(self) -> bool:
        """Whether the field has other tensors than the projected weights are for."""
        names = dict(_tensors(self.node)).keys()
        return self.projected is not None and self.projected.keys() != names

    def live(self) -> Weights:
        """The weights that training would go on from. Edits of shown weights carry over to them."""
        weights = read(self.node)
        for name, tensor in _tensors(self.node):
            if tensor in self._hidden:
                shown, hidden = self._hidden[tensor]
                weights[name] = hidden.where(weights[name] == shown, weights[name])
        return weights

    def show(self) -> None:
        """Put the projected weights in the field."""
        if self.projected is not None and not self.shown:
            live, tensors = read(self.node), _tensors(self.node)
            self._hidden = {tensor: (self.projected[name], live[name]) for name, tensor in tensors}
            write(self.projected, self.node)

    def hide(self) -> None:
        """Put the live weights back."""
        if self.shown:
            write(self.live(), self.node)
            self._hidden = {}

    def keep(self) -> None:
        """Put the projected weights in the field for good."""
        self.show()
        self._hidden = {}

    def discard(self) -> None:
        """Let the live weights serve from now on."""
        self.hide()
        self.projected = None

    def substitute(self, state: Weights, node: nn.Module) -> Weights:
        """Swap the projected weights into a `state_dict`, under every key that has this node's."""
        if self.projected is not None and not self.shown:
            copies = {_place(value): self.projected[name] for name, value in _tensors(node)}
            for key, value in state.items():
                if isinstance(value, Tensor) and _place(value) in copies:
                    state[key] = copies[_place(value)].to(value)
        return state


def read(node: nn.Module) -> Weights:
    """A copy of the field's parameters and buffers."""
    return {name: value.detach().to("cpu", copy=True) for name, value in _tensors(node)}


@torch.no_grad()
def write(weights: Weights, node: nn.Module) -> None:
    for name, value in _tensors(node):
        value.copy_(weights[name])


@contextmanager
def loaded(weights: Weights, node: nn.Module) -> Iterator[None]:
    """In which the field holds these weights. It then gets its own back."""
    own = read(node)
    try:
        write(weights, node)
        yield
    finally:
        write(own, node)


def same(first: Weights, second: Weights | None) -> bool:
    if second is None or first.keys() != second.keys():
        return False
    return all(torch.equal(first[name], second[name]) for name in first)


def _tensors(node: nn.Module) -> list[tuple[str, Tensor]]:
    module = Field(node).module
    return list(chain(module.named_parameters(), module.named_buffers()))


def _place(value: Tensor) -> tuple[int, torch.Size]:
    return value.data_ptr(), value.shape
