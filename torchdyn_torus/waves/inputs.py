"""The shapes and the precision in which the layers take their arguments."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def is_autocast(device: torch.device) -> bool:
    # torch raises if it is asked about the meta device.
    kind = device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Half precision would lose the phase, so the layers step out of autocast."""
    return torch.autocast(device.type, enabled=False) if is_autocast(device) else nullcontext()


def check_features(x: Tensor, features: int) -> None:
    if x.ndim == 0 or x.shape[-1] != features:
        raise ValueError(f"x has shape {tuple(x.shape)}. Expected (..., {features}).")


def check_intervals(x: Tensor, dt: Tensor) -> None:
    if dt.ndim and not _shared(dt.shape, x.shape[:-1]):
        raise ValueError(
            f"dt has shape {tuple(dt.shape)} but x has shape {tuple(x.shape)}. Pass a scalar or a "
            f"dt of shape {tuple(x.shape[:-1])}, with a size of 1 on any axis that it is shared "
            "along."
        )


def check_times(x: Tensor, t: Tensor) -> None:
    if x.ndim < 2 or not is_batch_of_times(x, t) or t.shape[-1] != x.shape[-2]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} but t has shape {tuple(t.shape)}. Expected (batch, "
            "time, features) with (batch, time) or (time,). Pass x[..., None] for a single "
            "feature, and x.transpose(0, 1) for a trajectory from torchdyn, which is time first."
        )
    if not x.shape[-2]:
        raise ValueError(f"x has shape {tuple(x.shape)}. Pass at least one time, masked or not.")


def check_mask(x: Tensor, mask: Tensor | None, *, per_feature: bool = False) -> None:
    shapes = [tuple(x.shape[:-1]), tuple(x.shape)][: 1 + per_feature]
    if mask is not None and (mask.dtype != torch.bool or tuple(mask.shape) not in shapes):
        raise ValueError(
            f"mask is {mask.dtype} of shape {tuple(mask.shape)} but x has shape {tuple(x.shape)}. "
            f"Pass a boolean mask of shape {' or '.join(map(str, shapes))}, True where observed."
        )


def is_batch_of_times(x: Tensor, t: Tensor) -> bool:
    """Whether `t` is one row for all the sequences of `x`, or has a row for each."""
    return t.ndim == 1 or (t.ndim > 1 and _shared(t.shape[:-1], x.shape[:-2]))


def _shared(shape: Sequence[int], full: Sequence[int]) -> bool:
    sizes = zip(shape, full, strict=False)
    return len(shape) == len(full) and not any(a != 1 and a != b for a, b in sizes)
