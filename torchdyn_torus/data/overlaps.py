"""Joins windows that were cut from one series, so that a repeated sample counts once."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from .recordings import Recording

# Two windows join when chance would match their overlap less often than this.
COINCIDENCE = 1e-6
# Times in an overlap must agree to this share of the window's smallest spacing.
TIME_TOLERANCE = 0.05
# Matches tried for each window, longest first. Coarse values match almost anywhere.
MAX_TRIES = 16


def join(recordings: list[Recording], shared_clock: bool) -> tuple[list[Recording], Tensor, Tensor]:
    """The distinct series, the series of each recording, and the shift from its clock to theirs.

    Without a shared clock, windows are joined where they hold the same run of samples.
    """
    recordings = [_tidy(recording) for recording in recordings]
    count = len(recordings)
    roots, shifts = ([0] * count, [0.0] * count) if shared_clock else _link(recordings)
    members = defaultdict(list)
    for index, root in enumerate(roots):
        if len(recordings[index].times):
            members[root].append(index)
    series_index = torch.full((count,), -1)
    series = []
    for number, group in enumerate(members.values()):
        series_index[group] = number
        parts = [recordings[index] for index in group]
        whole = Recording(
            torch.cat([recordings[index].times + shifts[index] for index in group]),
            torch.cat([part.states for part in parts]),
            torch.cat([part.errors for part in parts]),
        )
        series.append(_without_repeats(whole, min(map(_tolerance, parts))))
    return series, series_index, torch.tensor(shifts, dtype=torch.float64)


def _take(recording: Recording, index: Tensor) -> Recording:
    return Recording(recording.times[index], recording.states[index], recording.errors[index])


def _tidy(recording: Recording) -> Recording:
    """In order of time, without the samples that hold nothing."""
    order = recording.times.argsort(stable=True)
    useful = ~recording.times.isnan() & ~recording.states.isnan().all(1)
    return _take(recording, order[useful[order]])


def _tolerance(recording: Recording) -> float:
    gaps = recording.times.diff()
    gaps = gaps[gaps > 0]
    return TIME_TOLERANCE * float(gaps.min()) if len(gaps) else 0.0


def _same(first: Tensor, second: Tensor) -> Tensor:
    return ((first == second) | (first.isnan() & second.isnan())).all(-1)


def _without_repeats(recording: Recording, tolerance: float) -> Recording:
    recording = _tidy(recording)
    moments = (recording.times.diff(prepend=recording.times[:1]) > tolerance).cumsum(0)
    if moments[-1] == len(moments) - 1:
        return recording
    # Replicates at one time differ in value, and all of them are kept.
    order = recording.states.nan_to_num().sum(1).argsort(stable=True)
    order = order[moments[order].argsort(stable=True)]
    states = recording.states[order]
    repeated = _same(states[1:], states[:-1]) & (moments[order].diff() == 0)
    return _tidy(_take(recording, torch.cat([order[:1], order[1:][~repeated]])))


def _link(recordings: list[Recording]) -> tuple[list[int], list[float]]:
    """For each window, one window of its series and the shift onto that window's clock."""
    roots, shifts = [-1] * len(recordings), [0.0] * len(recordings)
    links = defaultdict(list)
    for later, earlier, shift in _overlaps(recordings):
        links[earlier].append((later, shift))
        links[later].append((earlier, -shift))
    for root in range(len(recordings)):
        pending = [(root, 0.0)]
        while pending:
            index, shift = pending.pop()
            if roots[index] < 0:
                roots[index], shifts[index] = root, shift
                pending += [(other, shift + step) for other, step in links[index]]
    return roots, shifts


def _overlaps(recordings: list[Recording]) -> list[tuple[int, int, float]]:
    """Triples of a window, one in which it starts, and the shift from its clock to that one's."""
    if len(recordings) == 1:
        return []
    states = torch.cat([recording.states for recording in recordings])
    starts = defaultdict(list)
    for index, recording in enumerate(recordings):
        if len(recording.times):
            starts[recording.states[0].numpy().tobytes()].append(index)
    places = defaultdict(list)
    for index, recording in enumerate(recordings):
        for position, row in enumerate(recording.states.numpy()):
            if (key := row.tobytes()) in starts:
                places[key].append((position, index))
    # Each further distinct sample that agrees is as unlikely as a match between two rows.
    surprise = math.log(len(states.nan_to_num().sum(1).unique()))
    needed = math.log(len(states) * len(recordings) / COINCIDENCE)
    found = []
    for key, windows in starts.items():
        candidates = sorted(places[key])
        for index in windows:
            window = recordings[index]
            # Copies of a window join its first copy, and that one joins an earlier window.
            tries = [(0, windows[0])] * (index != windows[0])
            tries += [place for place in candidates if place[0]][:MAX_TRIES]
            for position, other in tries:
                shared = _overlap(window, recordings[other], position)
                if shared * surprise >= needed:
                    shift = recordings[other].times[position] - window.times[0]
                    found.append((index, other, float(shift)))
                    break
    return found


def _overlap(window: Recording, other: Recording, position: int) -> int:
    """How many distinct samples the window shares with the other, if it starts at `position`."""
    length = min(len(window.times), len(other.times) - position)
    shared = slice(position, position + length)
    shifts = other.times[shared] - window.times[:length]
    states = window.states[:length]
    on_time = (shifts - shifts[0]).abs().max() <= _tolerance(window)
    if not (on_time and _same(states, other.states[shared]).all()):
        return 0
    return len(states.nan_to_num().sum(1).unique())
