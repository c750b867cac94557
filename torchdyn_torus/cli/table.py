"""Reads a recording from a text table."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from .dates import packed_dates, written_dates

MAX_BYTES = 500_000_000
# Lines that are searched for the first row of data.
MAX_PREAMBLE = 1000
# Tried in order on the first row of data. With any but the comma, a comma may be a decimal mark.
SEPARATORS = (";", "\t", ",", r"\s+")
MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a")
NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
DATE = (
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ].*)?"  # 2024-01-31 13:45, 31.01.2024
    r"|(\d\d?[- ])?[A-Za-z]{3,9}[- ]\d\d,? ?\d\d.*"  # 31 Jan 2024, Jan 31, 2024
    r"|\d\d?:\d\d.*"
)
# A comment, and not a spreadsheet's error value such as #N/A or #DIV/0!.
COMMENT = r"\s*#(?!N/A|[A-Z/0]+[!?])"
TIME_NAMES = ("time", "t", "date", "datetime", "timestamp")
ERROR_NAME = r"(?i)(^|[\W_])(e|err|errors?|sig|sigma|sd|std|stdev|unc|uncertainty)($|[\W_])|err$"
# Of those, the names that can mean nothing else. "e" or "sig" may well be a signal.
SURE_ERROR_NAME = r"(?i)(^|[\W_])(errors?|sigma|stdev|uncertainty)($|[\W_])|err($|[\W_])|^e_"


@dataclass(frozen=True)
class Table:
    """Times (rows,) in ascending order, and states and errors (rows, state). NaN is missing."""

    time_name: str
    names: list[str]
    times: np.ndarray
    states: np.ndarray
    errors: np.ndarray | None
    error_names: list[str]

    def __str__(self) -> str:
        errors = f" Errors: {', '.join(self.error_names)}." if self.error_names else ""
        return f"Time: {self.time_name}. State: {', '.join(self.names)}.{errors}"


def read_table(
    path: Path,
    time: str | None,
    columns: str | None,
    sigma: str | None,
    date_format: str | None = None,
) -> Table:
    """The chosen columns, each given by name in any case or by number from 1."""
    cells, heading = _cells(path)
    labels = list(cells.columns)
    named = (label for label in labels if label.casefold() in TIME_NAMES)
    clock, *extra = _chosen(time or next(named, "1"), labels, "--time")
    sigmas = _chosen(sigma, labels, "--sigma") if sigma else []
    if not sigma and not columns:
        sigmas = _error_columns(cells, clock)
    others = [place for place in range(len(labels)) if place not in (clock, *sigmas)]
    states = _chosen(columns, labels, "--columns") if columns else others
    if extra or not states or clock in states:
        raise ValueError(
            f"{path.name} has the columns {labels}. It needs one time column and at least one "
            "other; choose them with --time and --columns."
        )
    suspects = [labels[place] for place in states if re.search(ERROR_NAME, labels[place])]
    if suspects and not columns:
        raise ValueError(
            f"Column {suspects[0]!r} looks like errors. Pass it as --sigma, or list the state "
            "columns with --columns."
        )
    if not (columns or sigma) and len(states) > 1 and re.search(ERROR_NAME, heading):
        raise ValueError(
            f"The heading {heading!r} speaks of errors, but does not split into one name for each "
            "column. Give the columns by number, with --sigma or --columns."
        )
    if len(sigmas) not in (0, 1, len(states)):
        raise ValueError(f"--sigma needs one column, or one for each of the {len(states)} states.")

    times, time_name = _times(cells.iloc[:, clock], date_format)
    values = np.stack([_numbers(cells.iloc[:, place]) for place in states + sigmas], 1)
    rows = np.argsort(times, kind="stable")
    rows = rows[~np.isnan(values[rows, : len(states)]).all(1)]
    if np.isnan(times[rows]).any():
        raise ValueError(f"Line {cells.index[rows[-1]]} has values but no time. Fill or remove it.")
    values, errors = np.split(values[rows], [len(states)], axis=1)
    names, error_names = ([labels[place] for place in places] for places in (states, sigmas))
    return Table(time_name, names, times[rows], values, errors if sigmas else None, error_names)


def _error_columns(cells: pd.DataFrame, clock: int) -> list[int]:
    """Every second column, if each has an error's name and positive values. Otherwise none."""
    others = [place for place in range(cells.shape[1]) if place != clock]
    named = [place for place in others if re.search(SURE_ERROR_NAME, cells.columns[place])]
    paired = named == others[1::2] and len(others) == 2 * len(named)
    positive = paired and not any((_numbers(cells.iloc[:, place]) <= 0).any() for place in named)
    return named if positive else []


def _cells(path: Path) -> tuple[pd.DataFrame, str]:
    """The table's cells as text, indexed by line number, with points for decimal marks.

    With them comes the line above the data, if it could not be read as their names.
    """
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path.name} is over {MAX_BYTES // 10**6} MB. Pass a part of it.")
    try:
        lines = path.read_text(encoding="utf-8-sig").replace("−", "-").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    start, separator = _first_row(lines, path)
    body = {
        number: line
        for number, line in enumerate(lines[start:], start + 1)
        if line.strip(" \t,;") and not re.match(COMMENT, line)
    }
    width = len(_split(lines[start], separator))
    *_, upper, lower = ["", "", *(line for line in lines[:start] if line.strip(" \t,;"))]
    names = _names(upper, lower, separator, width)
    text = io.StringIO("\n".join(body.values()))
    try:
        cells = pd.read_csv(
            text, sep=separator, header=None, dtype=str, na_filter=False, skipinitialspace=True
        )
    except pd.errors.ParserError:
        longer = (n for n, line in body.items() if len(_split(line, separator)) > width)
        raise ValueError(
            f"Line {next(longer, start + 1)} of {path.name} does not split into the {width} cells "
            "of the first row. Mend or remove it."
        ) from None
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index = pd.Index(list(body))
    cells.columns = pd.Index([name or str(place + 1) for place, name in enumerate(names)])
    if separator == r"\s+" and (short := (cells == "").any(axis=1)).any():
        raise ValueError(
            f"Line {short.idxmax()} has too few cells, and spaces cannot show which is empty. "
            "Write NaN for a missing value."
        )
    cells = cells.loc[:, (cells != "").any().to_numpy()]
    cells = cells if separator == "," else _decimal_points(cells, separator)
    return cells, "" if any(names) else lower.strip()


def _names(upper: str, lower: str, separator: str, width: int) -> list[str]:
    """The cells of the header, which a row of units may follow."""
    names, higher = _split(lower.lstrip("# "), separator), _split(upper, separator)
    if len(names) != width:
        return [""] * width
    is_header = len(higher) == width and all(higher) and not re.match(COMMENT, upper)
    return higher if is_header else names


def _is_value(cell: str) -> bool:
    return bool(re.fullmatch(f"{NUMBER}|{DATE}", cell))


def _split(line: str, separator: str) -> list[str]:
    delimiter = " " if separator == r"\s+" else separator
    line = " ".join(line.split()) if delimiter == " " else line
    return [c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _first_row(lines: list[str], path: Path) -> tuple[int, str]:
    """Where the first row that is mostly numbers or dates lies, and what separates its cells."""
    for number, line in enumerate(lines[:MAX_PREAMBLE]):
        for separator in () if re.match(COMMENT, line) else SEPARATORS:
            cells = [cell for cell in _split(line, separator) if cell.lower() not in MISSING]
            values = sum(map(_is_value, cells))
            if values >= 2 and 2 * values > len(cells):
                # Rows just above it with a time or a value are data too, however damaged.
                width = len(_split(line, separator))
                while number and not re.match(COMMENT, lines[number - 1]):
                    above = _split(lines[number - 1], separator)
                    if len(above) != width or not any(map(_is_value, above)):
                        break
                    number -= 1
                return number, separator
    raise ValueError(
        f"{path.name} has no row of numbers. It needs a time and at least one value on each line, "
        "separated by commas, semicolons, tabs or spaces."
    )


def _decimal_points(cells: pd.DataFrame, separator: str) -> pd.DataFrame:
    flat = pd.Series(cells.to_numpy().ravel(), dtype=str)
    commas = flat[flat.str.contains(",") & flat.str.fullmatch(NUMBER)]
    if commas.empty:
        return cells
    points = flat.str.fullmatch(r"[-+]?\d*\.\d+").any()
    if points or (separator != ";" and commas.str.fullmatch(r"[-+]?[1-9]\d?\d?,\d{3}").all()):
        raise ValueError(
            f"The comma in {commas.iloc[0]!r} may group thousands or mark decimals. Save the "
            "numbers without grouping, and with one kind of decimal mark."
        )
    return cells.apply(lambda column: column.str.replace(",", "."))


def _chosen(choice: str, labels: list[str], option: str) -> list[int]:
    folded = [label.casefold() for label in labels]
    places = []
    for word in [choice] if choice.casefold() in folded else map(str.strip, choice.split(",")):
        if labels.count(word) == 1:
            places.append(labels.index(word))
        elif folded.count(word.casefold()) == 1:
            places.append(folded.index(word.casefold()))
        elif word.isdigit() and 1 <= int(word) <= len(labels):
            places.append(int(word) - 1)
        else:
            raise ValueError(f"{option} {word!r} does not name or number one of {labels}.")
    return places


def _numbers(column: pd.Series) -> np.ndarray:
    missing = column.str.lower().isin(MISSING)
    numbers = pd.to_numeric(column.mask(missing), errors="coerce").to_numpy(float)
    if (wrong := ~np.isfinite(numbers) & ~missing).any():
        line, text = next(iter(column[wrong].items()))
        raise ValueError(
            f"Line {line} has {text!r} in column {column.name!r}, which is not a finite "
            "number. Mend it, or choose other columns with --time and --columns."
        )
    return numbers


def _times(column: pd.Series, date_format: str | None) -> tuple[np.ndarray, str]:
    """Times as numbers, and what to call them. Dates become days since the first."""
    filled = column[~column.str.lower().isin(MISSING)]
    if date_format is None and re.fullmatch(NUMBER, filled.iloc[0]):
        dates = packed_dates(filled)
        if dates is None:
            return _numbers(column), str(column.name)
    else:
        dates = written_dates(filled, date_format)
    days = ((dates - dates.min()) / pd.Timedelta(days=1)).reindex(column.index)
    return days.to_numpy(float), f"days since {dates.min():%Y-%m-%d %H:%M}"
