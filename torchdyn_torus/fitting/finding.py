"""Searches for a torus in channels that show the whole state, and then in ones that show part."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ..errors import NoTorusError
from ..geometry.torus import MAX_DIM
from . import verdict
from .model import Model
from .samples import Samples
from .search import Candidate, Search

# A torus whose residual is less white than this may have left out an angle that no state shows.
WHITE = 0.7


class Finding(NamedTuple):
    """A torus that held-out data supports, and the search that it came from."""

    search: Search
    model: Model
    evidence: verdict.Evidence


def find(samples: Samples, frequencies: Tensor | None, dim: int | None) -> Finding:
    """The best torus, or a `NoTorusError` with the reason against it."""
    whole = Search.over(samples, frequencies)
    partial = replace(whole, partial=True)
    if not partial.holdout.short:
        return _judged(whole, whole.run(dim), dim)
    channels = int(samples.values.any(0).sum())
    if whole.holdout.short and channels <= (dim or 1):
        return _judged(partial, partial.run(dim), dim)
    candidate = whole.run(dim)
    model = candidate.model
    if model.dim > 1 and not model.embeds:
        return _judged(partial, partial.run(dim), dim)
    try:
        first = _judged(whole, candidate, dim)
    except NoTorusError:
        with suppress(NoTorusError):
            return _judged(partial, partial.run(dim), dim)
        raise
    # More than twice as many channels as angles nearly always show them all.
    room = dim is None and model.dim < MAX_DIM and channels <= 2 * (model.dim + 1)
    if (
        room
        and first.evidence.error > verdict.NEGLIGIBLE
        and verdict.whiteness(model, whole.train).min() < WHITE
    ):
        with suppress(NoTorusError):
            if (wider := partial.run(dim)).model.dim > model.dim:
                return _judged(partial, wider, dim)
    return first


def _judged(search: Search, candidate: Candidate, dim: int | None) -> Finding:
    return Finding(search, candidate.model, verdict.judge(search, candidate, dim))
