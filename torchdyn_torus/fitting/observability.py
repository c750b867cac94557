"""Searches for a torus as if the channels showed the whole state, or else only part of it."""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from ..errors import NoTorusError
from ..geometry.torus import MAX_DIM
from .samples import Samples
from .search import Search
from .selection import NEGLIGIBLE, Selection, select, whiteness

# The whiteness of the residual under which a torus may have left out an angle that no state shows.
MIN_WHITENESS = 0.7


def best_torus(samples: Samples, frequencies: Tensor | None, dim: int | None) -> Selection:
    """The best torus, or a `NoTorusError` with the reason against it."""
    whole = Search.over(samples, frequencies)
    partial = replace(whole, partial=True)
    if not partial.holdout.short:
        return select(whole, whole.run(dim), dim)
    channels = int(samples.values.any(0).sum())
    if whole.holdout.short and channels <= (dim or 1):
        return select(partial, partial.run(dim), dim)
    candidate = whole.run(dim)
    model = candidate.model
    if model.dim > 1 and not model.embeds:
        return select(partial, partial.run(dim), dim)
    try:
        first = select(whole, candidate, dim)
    except NoTorusError:
        with suppress(NoTorusError):
            return select(partial, partial.run(dim), dim)
        raise
    # More than twice as many channels as angles nearly always show them all.
    may_hide_angle = dim is None and model.dim < MAX_DIM and channels <= 2 * (model.dim + 1)
    if (
        may_hide_angle
        and first.evidence.error > NEGLIGIBLE
        and whiteness(model, whole.train).min() < MIN_WHITENESS
    ):
        with suppress(NoTorusError):
            if (wider := partial.run(dim)).model.dim > model.dim:
                return select(partial, wider, dim)
    return first
