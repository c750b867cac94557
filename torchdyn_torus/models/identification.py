"""From recordings to the attractors that a field should be given."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from ..data import overlaps
from ..data.recordings import Recording, read
from ..errors import NoTorusError
from ..fields.forcing import CLOCK, with_clock
from ..fitting.fit import TorusFit, fit_torus
from ..geometry.torus import as_frequencies
from ..numerics import full_precision
from .attractor import Attractor
from .dynamics import Dynamics
from .settling import settle
from .suitability import check_suitable, frequency_error, tube_radius

# Recordings may hold transients when they typically start this many residuals from their fit.
OFF_AT_START = 2.0
# Recordings fall into groups at gaps of this many times the usual one to a neighbour, and of this
# share of the spread at least.
GAP = 3.0
LEAST_GAP = 0.15
# The states that are compared in all, the most recordings that they are from, and the most groups.
PROBES = 4096
MAX_GROUPED = 1024
MAX_ATTRACTORS = 4
# It takes this many recordings on one torus to tell an attractor from one orbit of a family.
WITNESSES = 3


@torch.no_grad()
@full_precision()
def identify(t: Any, x: Any, forcing: float | None, options: Mapping[str, Any]) -> Dynamics:
    """What the data supports, or the reason why it is no torus. `options` are `fit_torus`'s."""
    recordings, layout = read(t, x, options["sigma"])
    try:
        if forcing is None:
            found = _attractors(recordings, None, options, (t, x))
        else:
            found = _attractors([_clocked(one, forcing) for one in recordings], forcing, options)
    except NoTorusError as error:
        found = Dynamics(reason=str(error))
    return replace(found, recordings=recordings, state_shape=layout.state_shape)


def _attractors(
    recordings: list[Recording],
    forcing: float | None,
    options: Mapping[str, Any],
    given: tuple[Any, Any] | None = None,
) -> Dynamics:
    try:
        whole = _single(recordings, forcing, options, given)
    except NoTorusError:
        if found := _by_group(recordings, forcing, options):
            return found
        raise
    if whole.fit is not None and whole.fit.outlying_recordings:
        return _by_group(recordings, forcing, options) or whole
    return whole


def as_arguments(recordings: list[Recording]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """`t`, `x` and `sigma` for `fit_torus`."""
    t, x, sigma = zip(*((part.times, part.states, part.errors) for part in recordings), strict=True)
    return list(t), list(x), list(sigma)


def _single(
    recordings: list[Recording],
    forcing: float | None,
    options: Mapping[str, Any],
    given: tuple[Any, Any] | None = None,
) -> Dynamics:
    """One attractor. `given` is the same data as the user laid it out, which the fit then keeps."""
    if given is None:
        t, x, sigma = as_arguments(recordings)
        given, options = (t, x), {**options, "sigma": sigma}
    try:
        fit = fit_torus(*given, **options)
    except NoTorusError:
        if found := _settled(recordings, forcing, options, None):
            return found
        raise
    if _has_transients(fit, recordings) and (found := _settled(recordings, forcing, options, fit)):
        return found
    check_suitable(fit)
    return Dynamics(
        [Attractor.of(fit.torus, forcing, tube_radius(fit), frequency_error(fit))], fit, fit.states
    )


def _settled(
    recordings: list[Recording],
    forcing: float | None,
    options: Mapping[str, Any],
    fit: TorusFit | None,
) -> Dynamics | None:
    with suppress(NoTorusError):
        attractor = settle(overlaps.join(recordings, options["shared_clock"])[0], forcing, fit)
        torus = attractor.torus
        if options["dim"] not in (None, torus.dim):
            return None
        if options["frequencies"] is not None:
            held = as_frequencies(options["frequencies"])
            if len(held) != torus.dim:
                return None
            torus.frequencies[torus.frequencies.argsort()] = held.sort().values
        return Dynamics([attractor])
    return None


def _has_transients(fit: TorusFit, recordings: list[Recording]) -> bool:
    firsts = torch.stack([r.states[r.times.nan_to_num(torch.inf).argmin()] for r in recordings])
    misses = (firsts - fit.torus(fit.phases)) / fit.torus.scale
    off = misses.square().nanmean(1).sqrt().nanmedian() > OFF_AT_START * fit.residual
    return bool(fit.transient or fit.departure or off)


def _clocked(recording: Recording, forcing: float) -> Recording:
    states = with_clock(recording.states, recording.times, forcing)
    errors = torch.nn.functional.pad(recording.errors, (0, CLOCK), value=1)
    return replace(recording, states=states, errors=errors)


def _by_group(
    recordings: list[Recording], forcing: float | None, options: Mapping[str, Any]
) -> Dynamics | None:
    """An attractor for each group of recordings that has one, provided that the largest has."""
    groups, found = _groups(overlaps.join(recordings, options["shared_clock"])[0]), []
    if len(groups) < 2:
        return None
    for group in groups[:MAX_ATTRACTORS]:
        if len(group) >= WITNESSES:
            with suppress(NoTorusError):
                found.append(_single(group, forcing, options))
        if not found:
            return None
    keep = torch.cat([recording.states for recording in recordings])
    return Dynamics([part.attractors[0] for part in found], found[0].fit, keep)


def _groups(recordings: list[Recording]) -> list[list[Recording]]:
    """Recordings that pass near one another, the group with most samples first."""
    whole = [(r, r.states[~r.states.isnan().any(1)]) for r in recordings]
    whole = [pair for pair in whole[:: 1 + len(whole) // MAX_GROUPED] if len(pair[1])]
    if len(whole) < 2:
        return [recordings]
    shares = torch.linspace(0, 1, min(PROBES // len(whole), 256))
    probes = torch.stack([states[(shares * (len(states) - 1)).long()] for _, states in whole])
    flat = probes.flatten(0, 1)
    flat = ((flat - flat.mean(0)) / flat.std(0)).nan_to_num(0).float() / flat.shape[1] ** 0.5
    gaps = torch.cdist(flat, flat).reshape(*probes.shape[:2], *probes.shape[:2]).amin((1, 3))
    tree = linkage(squareform(gaps.numpy(), checks=False), "single")
    usual = float(torch.from_numpy(tree[:, 2]).median()) if len(whole) > 2 * MAX_ATTRACTORS else 0
    labels = fcluster(tree, max(GAP * usual, LEAST_GAP), "distance")
    groups = [[whole[i][0] for i in (labels == label).nonzero()[0]] for label in set(labels)]
    return sorted(groups, key=lambda group: -sum(len(recording.times) for recording in group))
