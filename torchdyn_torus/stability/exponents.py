"""The Lyapunov exponents of v̇ = B(θ₀ + ωt) v on the normal spaces, with no integration of f."""

import math
from collections.abc import Iterator
from itertools import count, islice

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from ..geometry import spectral
from .collocation import Collocation
from .flowlines import Lines, product, propagators

# Maximum of h‖B‖ in a Magnus step.
MAX_STEP_NORM = 0.2
# Magnus steps in a segment. The columns are made orthogonal after each segment, before the
# strongest direction can swamp the weakest.
SEGMENT = 32
# Returns to the section that are averaged at first. They are doubled until the average settles,
# within MAX_SEGMENTS segments in all.
FIRST_RETURNS = 256
MAX_SEGMENTS = 20_000
# Returns whose matrices are interpolated at a time.
BATCH = 32


def exponents(grid: Collocation, tolerance: float) -> tuple[Tensor, float]:
    """The exponents, descending, and a bound on the error of computing them from this B."""
    # The tangent exponents are zero, so the normal ones add up to the mean divergence.
    total = float(grid.jacobians.diagonal(dim1=-2, dim2=-1).sum(-1).mean())
    if grid.width == 1:
        return torch.tensor([total], dtype=torch.float64), 0.0

    lines = Lines.under(grid.normal_flow, grid.frequencies, MAX_STEP_NORM, SEGMENT)
    step, matrices = lines.period / lines.steps, lines.follow(grid.normal_flow)
    fine = _segments(propagators(matrices, step), SEGMENT)
    coarse = _segments(propagators(matrices[::2], 2 * step), SEGMENT // 2)
    # Richardson's extrapolation. What it corrects is far more than what it leaves.
    correction = (fine - coarse) / 15
    relative = torch.linalg.solve_ex(fine, correction)[0].abs().sum(-1).amax(-1)
    step_error = float(relative.mean()) / (SEGMENT * step)
    segments = lines.follow(grid.projectors, 2 * SEGMENT)[1:] @ (fine + correction)

    returns = BATCH * max(1, min(FIRST_RETURNS, MAX_SEGMENTS // len(segments)) // BATCH)
    orbit, growth = _growth(segments, lines, grid.width), np.zeros((0, grid.width))
    while True:
        growth = np.vstack([growth, *islice(orbit, (returns - len(growth)) // BATCH)])
        # The first quarter only lets the columns line up.
        values = _birkhoff_average(growth[returns // 4 :])
        change = np.abs(values - _birkhoff_average(growth[returns // 4 : returns * 5 // 8])).max()
        if change < tolerance or 2 * returns * len(segments) > MAX_SEGMENTS:
            break
        returns *= 2
    # The trace gives the exponents' sum, which checks the interpolation on the section too.
    error = step_error + 2 * change + abs(values.sum() - total)
    return torch.from_numpy(values).sort(descending=True).values, float(error)


def top_exponent(grid: Collocation, sign: int) -> float:
    """The greatest exponent in the time direction `sign`, roughly and at a Newton step's cost."""
    if grid.width == 1:
        return sign * float(exponents(grid, math.inf)[0])
    # A is far smoother than B, which a grid that only holds the torus may not resolve.
    lines = Lines.under(grid.jacobians, sign * grid.frequencies, max_step_norm=1.0)
    flows = propagators(lines.follow(sign * grid.jacobians), lines.period / lines.steps)
    monodromy = lines.follow(grid.projectors, 2 * lines.steps)[1:] @ product(flows)
    growth = np.vstack(list(islice(_growth(monodromy, lines, 1), FIRST_RETURNS // BATCH)))
    return float(_birkhoff_average(growth[FIRST_RETURNS // 4 :])[0])


def _segments(flows: Tensor, length: int) -> Tensor:
    """The products of each `length` consecutive flows."""
    return product(flows.unflatten(0, (-1, length)).transpose(0, 1))


def _growth(segments: Tensor, lines: Lines, width: int) -> Iterator[np.ndarray]:
    """The growth rate of `width` orthogonal columns in each return of one orbit, in batches."""
    dim, size = len(lines.section), segments.shape[-1]
    if dim:
        waves = spectral.spectrum(segments.movedim(0, -3), dim)
    else:
        waves = segments.to(torch.complex128)
    waves, shifts = waves.reshape(len(lines.rates), -1), lines.period * lines.rates
    parts = torch.cat([waves.real, -waves.imag])
    columns = np.random.default_rng(0).standard_normal((size, width))
    for first in count(0, BATCH):
        angles = torch.arange(first, first + BATCH).double()[:, None] * shifts
        matrices, diagonals = torch.cat([angles.cos(), angles.sin()], 1) @ parts, []
        for matrix in matrices.reshape(-1, size, size).numpy():
            packed, reflectors, _, _ = lapack.dgeqrf(matrix.dot(columns))
            diagonals.append(packed.diagonal())
            columns = lapack.dorgqr(packed, reflectors)[0]
        yield np.log(np.abs(diagonals) + 1e-300).reshape(BATCH, -1, width).sum(1) / lines.period


def _birkhoff_average(growth: np.ndarray) -> np.ndarray:
    """The weighted Birkhoff average, which converges faster than any power on a torus."""
    places = (np.arange(len(growth)) + 0.5) / len(growth)
    weights = np.exp(-1 / (places * (1 - places)))
    return weights @ growth / weights.sum()
