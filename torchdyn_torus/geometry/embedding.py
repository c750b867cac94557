"""Whether a torus lies in its state space without meeting itself, as a field needs it to."""

import torch
from scipy.spatial import KDTree

from . import fourier
from .torus import LOOKUP_POINTS, Torus

# Two parts of a torus meet when they come within this share of its spread, at phases at least
# this many radians apart, and move in ways that differ by this share of its typical speed.
CONTACT = 0.01
APART = 0.5
DISAGREEMENT = 0.1
# Nearby points among which another part of the torus is sought, and how many pairs are followed.
NEIGHBOURS = 24
SUSPECTS = 256


@torch.no_grad()
def obstruction(torus: Torus) -> str | None:
    """Why no field on the torus's channels can hold it and what to do, or None if one can."""
    dim, size = torus.dim, torus.state_size
    if size > dim and not _meets_itself(torus):
        return None
    shape = "A cycle" if dim == 1 else f"A torus of {dim} frequencies"
    return (
        f"{shape} passes through the same state with different velocities in "
        f"{'this one channel' if size == 1 else f'these {size} channels'}, so no vector field on "
        "them can follow it. Add channels that tell those moments apart, such as velocities or "
        f"delayed copies x(t − τ); {2 * dim + 1} channels are nearly always enough."
    )


def _meets_itself(torus: Torus) -> bool:
    theta = fourier.scatter(LOOKUP_POINTS[torus.dim], torus.dim).to(torus.coefficients)
    unit = torus.unit
    if not unit.all():
        return True
    states = torus(theta)
    points = (states / unit).cpu().numpy()
    gaps, nearby = (torch.as_tensor(a) for a in KDTree(points).query(points, NEIGHBOURS))
    far = fourier.wrap(theta[nearby] - theta[:, None]).norm(dim=-1).cpu() > APART
    gaps, choice = gaps.where(far, torch.inf).min(1)
    suspects = gaps.argsort()[: min(SUSPECTS, int(gaps.isfinite().sum()))]
    if not len(suspects):
        return False
    # Slide each pair together. Where the torus is merely slow, both end at the same phase.
    first, second = theta[suspects], theta[nearby[suspects, choice[suspects]]]
    for _ in range(2):
        second = torus.phase(torus(first), near=second)
        first = torus.phase(torus(second), near=first)
    touching = ((torus(first) - torus(second)) / unit).norm(dim=1) < CONTACT
    clash = ((torus.velocity(first) - torus.velocity(second)) / unit).norm(dim=1) / torus.speed
    apart = fourier.wrap(first - second).norm(dim=1) > APART
    return bool((touching & apart & (clash > DISAGREEMENT)).any())
