"""Time stamps: whether their dtype can hold them, and the origin that phases count from."""

import math

import torch
from torch import Tensor

from . import inputs
from .tracing import is_readable

# Times are refused when their rounding error passes this share of their spacing, or of a radian of
# the fastest wave.
COARSEST_ROUNDING = 0.05
# A spacing counts as at least this many radians of the fastest wave, which can tell no finer.
FINEST_SPACING = 0.02


def extent(t: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """The earliest and the latest observed time, (..., 1), or zeros where there is none."""
    some = observed.any(-1, keepdim=True)
    earliest = t.where(observed, math.inf).amin(-1, keepdim=True)
    latest = t.where(observed, -math.inf).amax(-1, keepdim=True)
    return earliest.where(some, 0), latest.where(some, 0)


def sample_times(t: Tensor, observed: Tensor | None, frequencies: Tensor) -> Tensor:
    """`t`, unless its dtype has rounded it too coarsely for its spacing or for these waves."""
    if not _is_narrow(t):
        return t
    observed = torch.ones_like(t, dtype=torch.bool) if observed is None else observed
    fastest = frequencies.detach().abs().amax()
    earliest, latest = (end.float() for end in extent(t.detach(), observed))
    spacing = (latest - earliest) / (observed.sum(-1, keepdim=True) - 1)
    radians = (spacing * fastest).clamp(FINEST_SPACING, 1).where(spacing > 0, 1)
    return _resolved("t", t, torch.maximum(earliest.abs(), latest.abs()), radians / fastest)


def since(origin: Tensor, query: Tensor, frequencies: Tensor) -> Tensor:
    """The time from each origin to the queries, unless those are too coarse for these waves."""
    if _is_narrow(query):
        size = query.detach().abs().nan_to_num(0, 0)
        query = _resolved("query", query, size, frequencies.detach().abs().amax(-1, True) ** -1)
    return query - origin[..., None]


def origin_of(x: Tensor, t: Tensor, observed: Tensor, given: Tensor | float | None) -> Tensor:
    """The given origin, or else each sequence's first observed position."""
    if given is None:
        return t.where(observed & (observed.cumsum(-1) == 1), 0).sum(-1)
    dtype = t.dtype if t.is_floating_point() else torch.float64
    origin = torch.as_tensor(given, dtype=dtype, device=t.device)
    if not inputs.is_batch_of_times(x, origin[..., None]):
        raise ValueError(
            f"origin has shape {tuple(origin.shape)} but x has shape {tuple(x.shape)}. Pass a "
            "scalar, or one time for each sequence."
        )
    return origin


def _is_narrow(t: Tensor) -> bool:
    return t.is_floating_point() and t.dtype != torch.float64


def _resolved(name: str, t: Tensor, size: Tensor, scale: Tensor) -> Tensor:
    """Refuse times of this size that must tell `scale` apart. Traced code gets NaN instead."""
    rounding, allowed = torch.finfo(t.dtype).eps / 2 * size, COARSEST_ROUNDING * scale
    coarse = rounding > allowed
    if not is_readable(coarse):
        return t.where(~coarse, math.nan)
    if coarse.any():
        rounding, allowed = (v.expand_as(coarse)[coarse][0] for v in (rounding, allowed))
        raise ValueError(
            f"{name} is {str(t.dtype).removeprefix('torch.')}, which rounds these times by up to "
            f"{rounding:.2g}, and the layer needs them to {allowed:.2g}. Keep them in float64 or "
            "as integers, or subtract their origin before the cast."
        )
    return t
