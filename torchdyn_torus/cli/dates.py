"""Reads a column of dates. Where day and month could be either way round, it asks."""

import warnings

import pandas as pd
from pandas.tseries.api import guess_datetime_format

# Whole numbers of these lengths are dates, if every one of them reads as a date.
STAMPS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def packed_dates(cells: pd.Series) -> pd.Series | None:
    """Numbers such as 202401311345 as dates, or None if they are plain numbers."""
    pattern = STAMPS.get(len(cells.iloc[0]))
    if pattern is None or not cells.str.fullmatch(r"(1[89]|2[01])\d+").all():
        return None
    dates = _parsed(cells, pattern)
    return None if dates.isna().any() else dates


def written_dates(cells: pd.Series, pattern: str | None) -> pd.Series:
    """Dates in this `strptime` format, or in the only one that fits them all."""
    readings = [_parsed(cells, pattern or "ISO8601")]
    if pattern is None and pd.isna(readings[0].iloc[0]):
        with warnings.catch_warnings(action="ignore"):  # that the order asked for does not fit
            guesses = [guess_datetime_format(cells.iloc[0], dayfirst=day) for day in (True, False)]
        readings += [_parsed(cells, guess) for guess in guesses if guess]
    best, *others = sorted(readings, key=lambda dates: dates.isna().sum())
    if best.isna().any():
        line, text = next(iter(cells[best.isna()].items()))
        raise ValueError(
            f"Line {line} has the time {text!r}. Write times as numbers or as dates like "
            "2024-01-31 13:45, give their --date-format, or choose another column with --time."
        )
    if any(other.notna().all() and not other.equals(best) for other in others):
        raise ValueError(
            f"Dates like {cells.iloc[0]!r} may have the day or the month first. Pass "
            f"--date-format {guesses[0]!r} or --date-format {guesses[1]!r}."
        )
    return best


def _parsed(cells: pd.Series, pattern: str) -> pd.Series:
    return pd.to_datetime(cells, format=pattern, errors="coerce", utc=True)
