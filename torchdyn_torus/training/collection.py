"""Collects recordings from training batches, for a regulariser that was given no data."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..data.recordings import Recording, read
from .solves import even_step

# Collection ends once any process has so many samples, or so many recordings. A fit of so much
# takes a few seconds.
MAX_SAMPLES = 200_000
MAX_RECORDINGS = 4096
# A batch's times are in the solver's unit if they last as long as its `t_span`, to this share.
SAME_DURATION = 0.01

Select = Callable[[Any], Any]
Call = tuple[Tensor, Tensor]


class Collection:
    """The recordings so far, on the CPU."""

    def __init__(self, select: Select | None, shared_clock: bool) -> None:
        self.select, self.shared_clock = select, shared_clock
        self.recordings: list[Recording] = []
        self.state_shape: tuple[int, ...] = ()
        self._samples = 0

    @property
    def full(self) -> bool:
        return self._samples >= MAX_SAMPLES or len(self.recordings) >= MAX_RECORDINGS

    def add(self, batch: Any, call: Call | None) -> None:
        """Take this batch, in which the solver was first called with this state and `t_span`."""
        chosen = self._inferred(batch, call) if self.select is None else self.select(batch)
        if not isinstance(chosen, tuple):
            if call is None:
                raise ValueError("select must return (t, x), since no NeuralODE shows a t_span.")
            chosen = call[1], chosen
        recordings, layout = read(*chosen)
        self.state_shape = layout.state_shape
        for part in recordings:
            # Copies, since a loader may use its memory again.
            self.recordings.append(Recording(part.times.clone(), part.states.clone(), part.errors))
            self._samples += len(part.times)

    def _inferred(self, batch: Any, call: Call | None) -> tuple[Tensor, Tensor]:
        leaves = _tensors(batch)
        if call is None:
            options = [leaf for leaf in leaves if leaf.ndim >= 3 and _as_times(leaf, leaf) is None]
        else:
            options = _starting_at(leaves, *call)
        if len(options) == 1 and (t := self._times(leaves, options[0], call)) is not None:
            return t, options[0]
        seen = f"The batch holds tensors of shapes {[tuple(leaf.shape) for leaf in leaves]}"
        if call is not None:
            seen += f", and the solver takes states {tuple(call[0].shape)} to {len(call[1])} times"
        raise ValueError(
            f"{seen}. That shows no recordings with their times that start at the solver's first "
            "states. Pass select=, a function from a batch to (t, x) as the solver sees them; or "
            "pass the data, as TorusRegularizer(t, x)."
        )

    def _times(self, leaves: list[Tensor], x: Tensor, call: Call | None) -> Tensor | None:
        own = [t for leaf in leaves if leaf is not x and (t := _as_times(leaf, x)) is not None]
        if call is None:
            return own[0] if len(own) == 1 else None
        length, span = x.shape[1], call[1].cpu().double()
        span = span[[0, -1]] if length == 2 else span
        duration = float(span[-1] - span[0])
        for t in own:
            elapsed = t.cpu().double() - t[:, :1].cpu().double()
            alike = (elapsed - elapsed[0]).abs().max() < SAME_DURATION * elapsed.diff().abs().min()
            if alike and len(span) == length and not self.shared_clock:
                break
            # A solve may cover the whole batch, a recording, or its first part.
            ends = elapsed[:, [min(len(span), length) - 1, -1]].flatten()
            lasting = torch.cat([ends, (t.max() - t.min()).cpu()[None]]) / duration
            if ((lasting - 1).abs() < SAME_DURATION).any():
                return t
        if len(span) < length and (step := even_step(span.diff().abs())):
            return span[0] + math.copysign(step, duration) * torch.arange(length).double()
        return span if len(span) == length else None


def batch_size(batch: Any) -> int:
    """The number of values in a batch."""
    return sum(leaf.numel() for leaf in _tensors(batch))


def _tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


def _starting_at(leaves: list[Tensor], start: Tensor, span: Tensor) -> list[Tensor]:
    """The ways to read recordings (batch, time, state) that begin with the solver's states."""
    shape = start.shape[1:]
    states = [leaf for leaf in leaves if shape in (leaf.shape[1:], leaf.shape[2:])]

    def begins(first: Tensor) -> bool:
        return torch.equal(first[: len(start)].to(start), start)

    def readings(leaf: Tensor) -> list[Tensor]:
        return (
            [leaf, leaf.transpose(0, 1)] if leaf.ndim > start.ndim else [leaf[:, None], leaf[None]]
        )

    ways = [[x for x in readings(leaf) if begins(x[:, 0])] for leaf in states]
    whole = [[x for x in xs if x.shape[1] > 1] for xs in ways]
    # With a single start, both readings of a tensor can begin with it.
    if found := [min(xs, key=lambda x: x.shape[1] != len(span)) for xs in whole if xs]:
        return found
    firsts = [xs[0] for xs in ways if xs]
    rests = [x for leaf, xs in zip(states, ways, strict=True) if not xs for x in readings(leaf)]
    return [
        torch.cat([first, rest], 1)
        for first in firsts
        for rest in rests
        if len(rest) == len(first) and rest.shape[1] in (1, len(span) - 1)
    ]


def _as_times(leaf: Tensor, x: Tensor) -> Tensor | None:
    """The tensor as monotonic times for the recordings x, (batch, time), if it can be that."""
    if leaf.shape not in (x.shape[1:2], x.shape[:2], (*x.shape[:2], 1)):
        return None
    t = leaf.reshape(-1, x.shape[1]).expand(x.shape[:2])
    return t if (t.diff() > 0).all() or (t.diff() < 0).all() else None
