"""Pedestrian tracks, cut into windows of irregular observations and regular targets."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

OBSERVED, PREDICTED = 8, 12
# Seconds between frames, and the mean of the geometric gaps between observations, in frames.
FRAME, MEAN_GAP = 0.4, 2.0
# Agents for training and validation. The rest are the test.
SHARES = (0.7, 0.15)


@dataclass(frozen=True)
class Windows:
    """Positions (windows, 8, 2), the seconds before each (windows, 8), targets (windows, 12, 2)."""

    past: Tensor
    dt: Tensor
    future: Tensor

    @property
    def velocity(self) -> Tensor:
        return _rate(self.past, self.dt)

    @property
    def motion(self) -> Tensor:
        """Position, velocity and acceleration."""
        return torch.cat([self.past, self.velocity, _rate(self.velocity, self.dt)], -1)

    @property
    def constant_velocity(self) -> Tensor:
        return self.velocity[:, -1:] * FRAME * torch.arange(1, PREDICTED + 1)[:, None]


def _rate(values: Tensor, dt: Tensor) -> Tensor:
    rates = values.diff(dim=1) / dt[:, 1:, None]
    return torch.cat([rates[:, :1], rates], 1)


def eth_ucy(folder: Path) -> list[np.ndarray]:
    """Each agent's positions in metres."""
    tracks = []
    for path in sorted((folder / "eth_ucy").glob("*.txt")):
        table = pd.read_csv(path, sep=r"\s+", names=["frame", "agent", "x", "y"])
        tracks += [rows[["x", "y"]].to_numpy() for _, rows in table.groupby("agent")]
    return tracks


def jaad(folder: Path) -> list[np.ndarray]:
    """Box centres in pixels at every twelfth frame, for each track's longest unbroken run."""
    table = pd.read_csv(folder / "jaad_tracks.csv.gz").query("frame % 12 == 0")
    table = table.assign(x=(table.xtl + table.xbr) / 2, y=(table.ytl + table.ybr) / 2)
    tracks = []
    for _, rows in table.sort_values("frame").groupby(["video", "track"]):
        runs = (rows.frame.diff() != 12).cumsum()
        tracks.append(rows.loc[runs == runs.mode()[0], ["x", "y"]].to_numpy())
    return tracks


def split(tracks: list[np.ndarray]) -> list[Windows]:
    """Training, validation and test windows. No agent is in two of them."""
    rng = np.random.default_rng(0)
    cuts = (np.cumsum(SHARES) * len(tracks)).astype(int)
    parts = np.split(rng.permutation(len(tracks)), cuts)
    return [_windows([tracks[number] for number in part], rng) for part in parts]


def _windows(tracks: list[np.ndarray], rng: np.random.Generator) -> Windows:
    """One window for each frame with enough history, relative to its last position and heading."""
    paths, intervals = [], []
    for track in tracks:
        for last in range(OBSERVED - 1, len(track) - PREDICTED):
            gaps = np.append(0, rng.geometric(1 / MEAN_GAP, OBSERVED - 1))
            if gaps.sum() <= last:
                seen = last - gaps.sum() + gaps.cumsum()
                paths.append(track[np.append(seen, last + 1 + np.arange(PREDICTED))] - track[last])
                intervals.append(FRAME * gaps)
    path = torch.view_as_complex(torch.tensor(np.stack(paths), dtype=torch.float32))
    heading = (-path[:, OBSERVED - 2, None]).angle()
    path = torch.view_as_real(path * torch.exp(-1j * heading))
    dt = torch.tensor(np.stack(intervals), dtype=torch.float32)
    return Windows(path[:, :OBSERVED], dt, path[:, OBSERVED:])
