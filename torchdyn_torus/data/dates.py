"""Dates and durations as numbers of days."""

from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Dates:
    """What kind of times a fit was given.

    Attributes:
        kind: "numbers", "durations", "dates" or "dates with a time zone".
        origin: For dates, the `pandas.Timestamp` from which days are counted.
    """

    kind: str = "numbers"
    origin: Any = None

    @classmethod
    def of(cls, rows: list[Any]) -> "Dates":
        """What these rows of times are. Dates are counted from the earliest."""
        indexes = [_as_index(row) for row in rows]
        kind = _kind(indexes[0])
        if not kind.startswith("dates"):
            return cls(kind)
        known = (index for index in indexes if _kind(index) == kind and index.notna().any())
        return cls(kind, min((index.min() for index in known), default=None))

    @property
    def unit(self) -> str | None:
        return None if self.kind == "numbers" else "day"

    def numbers(self, t: Any) -> Any:
        """`t` in days if it is of this kind, and as it is if it holds numbers."""
        index = _as_index(t)
        if index is None:
            return t
        if _kind(index) != self.kind:
            raise ValueError(
                f"t holds {_kind(index)}, but the recordings' times are {self.kind}. Pass times of "
                "one kind."
            )
        elapsed = index - self.origin if self.origin is not None else index
        return np.array(elapsed / np.timedelta64(1, "D")).reshape(np.shape(t))


def _as_index(t: Any) -> Any:
    """Dates or durations as a flat pandas index, and None for anything else."""
    if getattr(getattr(t, "dtype", None), "kind", "M") in "biufc" or hasattr(t, "requires_grad"):
        return None
    flat = t if getattr(t, "ndim", 0) == 1 else np.ravel(t)
    first = next(iter(flat), None)
    is_period = hasattr(first, "to_timestamp")
    if not (is_period or isinstance(first, date | timedelta | np.datetime64 | np.timedelta64)):
        return None
    import pandas as pd  # a third of a second, which times that are numbers need not pay

    if isinstance(first, timedelta | np.timedelta64):
        return pd.TimedeltaIndex(flat)
    return pd.PeriodIndex(flat).to_timestamp() if is_period else pd.DatetimeIndex(flat)


def _kind(index: Any) -> str:
    if index is None:
        return "numbers"
    if index.dtype.kind == "m":
        return "durations"
    return "dates" if index.tz is None else "dates with a time zone"
