"""Finished runs, kept in a file so that the comparison resumes."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Figures = dict[str, Any]


class Results:
    """One line of JSON for each system, method and seed. A later line replaces an earlier one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self.runs = {tuple(key): figures for *key, figures in map(json.loads, lines)}

    def obtain(self, system: str, method: str, seed: int, run: Callable[[], Figures]) -> Figures:
        key = (system, method, seed)
        if key not in self.runs:
            self.runs[key] = run()
            with self.path.open("a") as file:
                print(json.dumps([*key, self.runs[key]]), file=file)
            print(*key, f"{self.runs[key]['error']:.3g}", sep=", ", file=sys.stderr)
        return self.runs[key]

    def forget(self, stale: Callable[[str], bool]) -> None:
        """Drops the runs of some methods, from the file too."""
        self.runs = {key: figures for key, figures in self.runs.items() if not stale(key[1])}
        lines = (json.dumps([*key, figures]) + "\n" for key, figures in self.runs.items())
        self.path.write_text("".join(lines))

    def of(self, system: str, method: str) -> dict[int, Figures]:
        """The runs of a method on a system, by seed."""
        return {key[2]: run for key, run in self.runs.items() if key[:2] == (system, method)}
