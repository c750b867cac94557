"""`find_torus`: Newton's method for f(K) = DK ω."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import NoTorusError
from ..fields import Field, Precise, precise
from ..geometry import spectral
from ..geometry.torus import Torus
from ..numerics import full_precision
from .collocation import KEPT, MAX_POINTS, Collocation, size_of
from .flowlines import Solver
from .guess import guesses
from .limit import is_limit
from .orbit import dead_end, orbits

TOLERANCE = 1e-9
MAX_STEPS = 60
# Shares of a Newton step that are tried, and the share of the residual that counts as progress.
LENGTHS = (1, 0.5, 0.25, 0.1)
PROGRESS = 0.95
# Small divisors k·ω are damped at this share of the residual times the highest frequency.
DAMPING = 0.3
# Short of the tolerance, a torus still counts if its residual is under the first figure; or under
# the second, if most of it lies in modes that the grid cannot hold, as with a ReLU field.
NEARLY = 1e-4
ROUGH = 0.03
# The normal spaces are resolved when their highest modes are this small.
RESOLVED = 1e-3
# Newton's method has left the torus that it was given when the spread changes by this factor.
STRAYED = 5.0
UNSETTLED = "the orbit settles on no cycle or torus. It may be chaotic, or still decaying"


@dataclass(frozen=True)
class Effort:
    """How hard to try: the residual to reach, the grid's points, and the orbits to guess from."""

    tolerance: float = TOLERANCE
    points: int = MAX_POINTS
    rounds: int = 4
    directions: tuple[int, ...] = (1, -1)


@full_precision()
def find_torus(
    field: Any,
    start: Torus | Tensor,
    *,
    tolerance: float = TOLERANCE,
    state_shape: Sequence[int] = (),
) -> Torus:
    """An invariant cycle or torus of an autonomous field, with the field's own frequencies.

    It may attract, repel or do both. The work is done in float64 on the CPU, on copies of any
    weights, and modes are added on each axis as they are needed.

    Args:
        field: A `NeuralODE`, a module or a function, of `x` or of `(t, x)`, on (batch, state).
        start: A torus near the one sought, or one state. From a state the orbit is followed
            forwards, and failing that backwards, for a bounded number of steps.
        tolerance: The size of f(K) − DK ω to reach, as a share of the speed. A field that is not
            smooth stops short of it, which `normal_frame` then shows in its `error`.
        state_shape: The shape in which the field takes one state, if that has several axes. The
            torus holds such states flattened.

    Raises:
        NoTorusError: If there is none to be found from this start. The message gives the reason.
    """
    if not tolerance > 0:
        raise ValueError(f"tolerance is {tolerance}. Pass a positive number.")
    if not isinstance(start, Torus):
        start = torch.as_tensor(
            start.cpu() if isinstance(start, Tensor) else start, dtype=torch.float64
        )
        start = start.flatten() if start.numel() == math.prod(state_shape) else start.squeeze()
        if start.ndim != 1 or not start.isfinite().all():
            raise ValueError(
                f"start has shape {tuple(start.shape)}. Pass a Torus, or one finite state of at "
                "least two channels."
            )
    with precise(Field(field, None, state_shape), example_of(start)) as copy:
        return search(copy, start, Effort(tolerance))


def example_of(start: Torus | Tensor) -> Tensor:
    """A few states to try a field on."""
    if isinstance(start, Torus):
        return start(torch.arange(4.0).double()[:, None].expand(-1, start.dim)).detach()
    return start.detach().cpu().double() * torch.tensor([[1.0], [1.01]])


def search(field: Precise, start: Torus | Tensor, effort: Effort) -> Torus:
    if isinstance(start, Torus):
        return _as_torus(_solve(field, start, effort), effort.tolerance)
    reasons = []
    for sign in effort.directions:
        try:
            return _as_torus(_limit(field, start, sign, effort), effort.tolerance)
        except NoTorusError as error:
            reasons.append(error)
    raise reasons[0]


def _limit(field: Precise, state: Tensor, sign: int, effort: Effort) -> Collocation:
    """The torus that the orbit of this state settles on, with time running this way."""
    for orbit in orbits(field, state, sign, effort.rounds):
        failure = dead_end(UNSETTLED)
        for guess in guesses(orbit):
            guess.wavevectors *= sign
            try:
                grid = _solve(field, guess, effort)
            except NoTorusError as error:
                failure = error
                continue
            if is_limit(grid, orbit, sign, effort.tolerance):
                return grid
    raise failure


def _solve(field: Precise, start: Torus, effort: Effort) -> Collocation:
    first = Collocation.on(field, start, effort.points)
    grid = _converged(first, effort)
    if max(effort.tolerance, NEARLY) < grid.residual < ROUGH and grid.sizes != first.sizes:
        # Steps on too coarse a grid can twist the angles for good. So start again on the last one.
        with suppress(NoTorusError):
            finer = replace(first, states=spectral.resampled(first.states, grid.sizes))
            grid = min(grid, _converged(finer, effort), key=lambda option: option.residual)
    _check(grid, effort.tolerance)
    return grid


def _as_torus(grid: Collocation, tolerance: float) -> Torus:
    floor = max(grid.residual, tolerance) * 1e-4
    wavevectors, coefficients = spectral.series(grid.states, grid.dim, floor)
    signs = grid.frequencies.sign().long()
    return Torus.from_series(grid.frequencies.abs(), wavevectors * signs, coefficients @ grid.axes)


def _converged(grid: Collocation, effort: Effort) -> Collocation:
    first = grid.spread
    for _ in range(MAX_STEPS):
        if not grid.residual > effort.tolerance:
            break
        tails = spectral.tails(grid.defect, grid.dim, KEPT)
        unresolved = float(tails.max()) > 0.3 * size_of(grid.defect)
        moved = grid.refined(tails, effort.points) if unresolved else None
        moved = moved or _improved(grid)
        if moved is None and not unresolved and grid.residual < ROUGH:
            moved = _improved_when_finer(grid, tails, effort.points)
        if moved is None:
            break
        grid = moved
        if not 1 / STRAYED < grid.spread / first < STRAYED:
            fate = "shrinks to a point" if grid.spread < first else "grows without bound"
            raise NoTorusError(f"The field has no invariant torus near this one: it {fate}.")
    return grid


def _improved(grid: Collocation) -> Collocation | None:
    """The grid after a Newton step, shortened as need be, or None if no step helps."""
    if not grid.normal_flow.isfinite().all():
        return None
    # ΔK = DK ξ + v. The normal part v has an equation of its own, and then ξ̇ + Δω = q.
    defect = grid.defect[..., None]
    normal = Solver(grid.normal_flow, grid.frequencies)(grid.projectors @ defect)
    normal = grid.projectors @ normal
    q = (grid.duals @ (defect + (grid.jacobians + grid.swing.mT) @ normal))[..., 0]
    rates = spectral.wavenumbers(grid.sizes) @ grid.frequencies
    damping = DAMPING * grid.residual * float(grid.frequencies.abs().max())
    tangential = spectral.filtered(q, -1j * rates / (rates**2 + damping**2))
    change = (grid.tangents @ tangential[..., None] + normal)[..., 0]
    inner = ~spectral.beyond(grid.sizes, KEPT).any(0)
    for length in LENGTHS:
        trial = replace(
            grid,
            states=spectral.filtered(grid.states + length * change, inner),
            frequencies=grid.frequencies + length * q.flatten(0, -2).mean(0),
        )
        if size_of(trial.defect) < PROGRESS * size_of(grid.defect):
            return trial
    return None


def _improved_when_finer(grid: Collocation, tails: Tensor, points: int) -> Collocation | None:
    """A stall may come from aliasing in the linear equation, and not in R itself."""
    while finer := grid.refined(tails, points):
        if moved := _improved(finer):
            return moved
        # Only on a cycle is a far finer grid cheap.
        if grid.dim > 1 or not spectral.tails(finer.projectors, 1, KEPT) > RESOLVED:
            break
        grid = finer
    return None


def _check(grid: Collocation, tolerance: float) -> None:
    if not math.isfinite(grid.residual):
        raise NoTorusError("The field returns NaN or infinity near this torus.")
    if grid.residual > max(tolerance, NEARLY) and not _is_rough(grid):
        raise NoTorusError(
            f"The field has no invariant torus near this one: Newton's method stalls at a residual "
            f"of {grid.residual:.2g}. The torus may have broken up, or locked its phases."
        )


def _is_rough(grid: Collocation) -> bool:
    """Whether the residual comes from a field that has more detail than the grid.

    A stall where a smooth field has no torus leaves high modes in R too, but hardly any in Df.
    """

    def high_share(values: Tensor) -> float:
        return float(spectral.tails(values, grid.dim, KEPT / 2).norm() / size_of(values))

    return (
        grid.residual <= ROUGH
        and high_share(grid.defect) > 0.7
        and high_share(grid.jacobians.flatten(-2)) > 0.3 * grid.residual
    )
