"""Users' times and states, in any accepted layout, as one checked list of recordings."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .dates import Dates

# Times are refused when their rounding error passes this share of their spacing.
COARSEST_ROUNDING = 0.05


@dataclass(frozen=True)
class Recording:
    """Times (time,), and states and their errors (time, state), in float64. NaN is missing."""

    times: Tensor
    states: Tensor
    errors: Tensor


@dataclass(frozen=True)
class Layout:
    """How the user's `x` was laid out, so that answers can be laid out the same way.

    Attributes:
        state_shape: The shape of one state: () for a scalar. A `Recording` holds it flattened.
    """

    count: int
    listed: bool
    batched: bool
    state_shape: tuple[int, ...]
    dates: Dates

    def split_times(self, t: Any) -> list[Tensor]:
        """One vector of times for each recording."""
        if _is_list_of_arrays(t):
            times = [_as_times(self.dates.numbers(row)) for row in t]
        else:
            whole = _as_times(self.dates.numbers(t))
            times = list(whole) if whole.ndim > 1 else [whole.reshape(-1)] * self.count
        if len(times) != self.count or any(row.ndim != 1 for row in times):
            raise ValueError(
                f"t holds {len(times)} rows of times, but there are {self.count} recordings. Pass "
                "t as (time,) for all of them, as (batch, time), or as a list with one for each."
            )
        return times

    def join(self, rows: Tensor, lengths: list[int]) -> Tensor | list[Tensor]:
        """The states (samples, state) of recordings of these lengths, laid out like `x`."""
        states = list(rows.reshape(len(rows), *self.state_shape).split(lengths))
        if self.listed or len({len(state) for state in states}) > 1:
            return states
        return torch.stack(states) if self.batched else states[0]


def read(t: Any, x: Any, sigma: Any = None) -> tuple[list[Recording], Layout]:
    """Check and convert the arguments of `fit_torus`."""
    listed = _is_list_of_arrays(x)
    whole = None if listed else _as_tensor(x, "x")
    if whole is None:
        states = [_as_tensor(part, "x") for part in x]
    else:
        states = list(whole) if whole.ndim >= 3 else [whole]
    if not states or any(not part.ndim or not part.numel() for part in states):
        shape = [tuple(part.shape) for part in states[:3]] if whole is None else tuple(whole.shape)
        raise ValueError(
            f"x has shape {shape}. Expected (time,), (time, state), (batch, time, *state) or a "
            "list of recordings, none of them empty."
        )
    if len({part.shape[1:] for part in states}) > 1:
        raise ValueError("The recordings in x differ in channels. Fill missing ones with NaN.")
    batched = whole is not None and whole.ndim >= 3
    dates = Dates.of(list(t) if _is_list_of_arrays(t) else [t])
    layout = Layout(len(states), listed, batched, tuple(states[0].shape[1:]), dates)
    times = layout.split_times(t)
    recordings = []
    for when, state, error in zip(times, states, _errors(sigma, states, whole), strict=True):
        if len(when) != len(state):
            raise ValueError(_mismatch(len(when), state if whole is None else whole))
        state, error = state.reshape(len(when), -1), error.reshape(len(when), -1)
        recordings.append(Recording(when, state, error))
    _check_values(recordings)
    return recordings, layout


def _is_list_of_arrays(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return isinstance(value[0], list | tuple) or getattr(value[0], "ndim", 0) > 0


def _as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        if not value.is_complex():
            return value.detach().cpu().double()
    else:
        # pandas' nullable columns would otherwise come out as objects.
        columns = getattr(value, "dtypes", None)
        columns = [] if columns is None else list(columns) if np.iterable(columns) else [columns]
        if columns and all(column.kind in "biuf" for column in columns):
            value = value.to_numpy(np.float64, na_value=np.nan)
        array = np.ma.asarray(value)
        if array.dtype.kind in "biuf":
            return torch.from_numpy(np.ma.filled(array.astype(np.float64, order="C"), np.nan))
    raise ValueError(
        f"{name} must hold real numbers, or for t dates or durations. Parse text first (as with "
        "pandas.to_datetime), give complex values as two channels, and missing values as NaN."
    )


def _as_times(value: Any) -> Tensor:
    times = _as_tensor(value, "t")
    dtype = str(getattr(value, "dtype", "float64")).removeprefix("torch.")
    if dtype in ("float32", "float16", "bfloat16") and times.ndim and times.shape[-1] > 1:
        known = times.nan_to_num()
        rounding = torch.finfo(getattr(torch, dtype)).eps / 2 * known.abs().max()
        spacing = known.sort().values.diff().mean()
        if rounding > COARSEST_ROUNDING * spacing:
            raise ValueError(
                f"t is {dtype}, which rounds these times by up to {rounding:.2g} at a spacing of "
                f"{spacing:.2g}. Keep them in float64, or subtract their origin before the cast."
            )
    return times


def _errors(sigma: Any, states: list[Tensor], whole: Tensor | None) -> list[Tensor]:
    sigma = 1.0 if sigma is None else sigma
    try:
        if whole is not None:
            errors = _as_tensor(sigma, "sigma").broadcast_to(whole.shape)
            return list(errors) if whole.ndim >= 3 else [errors]
        parts = sigma if _is_list_of_arrays(sigma) else [sigma] * len(states)
        if len(parts) == len(states):
            pairs = zip(parts, states, strict=True)
            return [_as_tensor(part, "sigma").broadcast_to(state.shape) for part, state in pairs]
    except RuntimeError:
        pass
    raise ValueError(
        "sigma does not broadcast to x. Give one error for each value, for each channel, or for "
        "each sample with a last axis of 1 (sigma[..., None])."
    )


def _mismatch(times: int, x: Tensor) -> str:
    message = f"x has shape {tuple(x.shape)} but t has {times} times."
    if x.ndim >= 3 and len(x) == times:
        return (
            f"{message} Expected (batch, time, state); torchdyn returns time first, so pass "
            "x.transpose(0, 1)."
        )
    if x.ndim == 2 and x.shape[1] == times:
        return (
            f"{message} Expected (time, state): pass x.T if the rows are channels, or "
            "x[..., None] if they are recordings of one channel."
        )
    if x.ndim > 3:
        return f"{message} Expected (batch, time, *state), with time as the second axis."
    return f"{message} Each sample needs one time."


def _check_values(recordings: list[Recording]) -> None:
    times = torch.cat([recording.times for recording in recordings])
    states = torch.cat([recording.states for recording in recordings])
    errors = torch.cat([recording.errors for recording in recordings])
    if times.isinf().any() or states.isinf().any():
        raise ValueError("t or x holds an infinity. Replace it with NaN, which means missing.")
    observed = ~states.isnan() & ~times.isnan()[:, None]
    if not observed.any(0).all():
        empty = (~observed.any(0)).nonzero().flatten().tolist()
        raise ValueError(f"Channels {empty} of x hold no value at a known time. Leave them out.")
    if not (errors.isfinite() & (errors > 0))[observed].all():
        raise ValueError("sigma must be positive and finite wherever x has a value.")
