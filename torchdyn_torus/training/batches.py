"""A few of a run's batches, kept for the guard to score new weights on."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..data.recordings import Recording
from .collection import Call, Collection

# The most batches that are kept, and the recordings that are read from each.
KEPT = 16
RECORDINGS = 8


@dataclass
class Batch:
    """A copy of a batch, its place in the epoch, and the first solve that it led to."""

    values: Any
    index: int
    call: Call | None = None


class Batches:
    """Keeps the latest batch at each of a few places, which are spread evenly over an epoch."""

    def __init__(self) -> None:
        self.kept: dict[int, Batch] = {}
        self._stride, self._latest = 1, 0

    def offer(self, values: Any, index: int) -> None:
        self._latest = index
        if index % self._stride == 0:
            self.kept[index] = Batch(copied(values), index)
        if len(self.kept) > KEPT:
            self._stride *= 2
            self.kept = {i: batch for i, batch in self.kept.items() if i % self._stride == 0}

    def note(self, call: Call | None) -> None:
        """The first solve of the batch that was last offered."""
        if self._latest in self.kept:
            self.kept[self._latest].call = call

    def recordings(self) -> list[Recording]:
        """Some that the solver was started from, as far as the batches' layout shows them."""
        found = []
        for batch in self.kept.values():
            if batch.call is not None:
                with suppress(ValueError):
                    collection = Collection(None, shared_clock=False)
                    collection.add(batch.values, batch.call)
                    found += collection.recordings[:: 1 + len(collection.recordings) // RECORDINGS]
        return found


def copied(values: Any) -> Any:
    """A batch with tensors of its own, since a loader or a step may write to them."""

    def copy(leaf: Tensor) -> Tensor:
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)

    return tree_map_only(Tensor, copy, values)
