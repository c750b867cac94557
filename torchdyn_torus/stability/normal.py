"""`normal_frame`: how a field acts on the directions off its torus."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import NoTorusError
from ..fields import Field, Precise, precise
from ..geometry import spectral
from ..geometry.frames import normal_basis
from ..geometry.torus import Torus
from ..numerics import full_precision
from .collocation import KEPT, Collocation, size_of
from .exponents import exponents
from .flowlines import Solver
from .newton import ROUGH, Effort, example_of

# The grid is refined until it costs the exponents no more than this many times the residual.
SLACK = 100
# The same for N, whose derivative must be right too; and the rounds that solve for its shear.
FRAME_TAIL = 1e-9
SHEAR_ROUNDS = 12


@dataclass(frozen=True, repr=False, eq=False)
class NormalFrame:
    """The linearised field off a torus: Df(K) N = DN ω + N Λ.

    Attributes:
        exponents: The transverse Lyapunov exponents, one for each normal direction, descending.
        error: An estimate of their error. It covers the torus's own residual, which is what
            would move the tangent exponents from zero, and each approximation made here.
    """

    exponents: Tensor
    error: float
    _grid: Collocation

    @property
    def status(self) -> str:
        """Either "attracting" or "repelling", or "neutral" where the error hides which."""
        top = float(self.exponents[0])
        return "neutral" if abs(top) <= self.error else "attracting" if top < 0 else "repelling"

    @property
    def residual(self) -> float:
        """The size of f(K) − DK ω, as a share of the speed."""
        return self._grid.residual

    @property
    def attracting(self) -> bool:
        return self.status == "attracting"

    def frame(self, theta: Tensor) -> Tensor:
        """N(θ), shaped (..., state, state − dim). The flow maps its span to itself."""
        return self._series[0](theta).unflatten(-1, (-1, len(self.exponents)))

    def rates(self, theta: Tensor) -> Tensor:
        """Λ(θ), shaped (..., state − dim, state − dim)."""
        return self._series[1](theta).unflatten(-1, (-1, len(self.exponents)))

    def __repr__(self) -> str:
        values = ", ".join(f"{value:.6g}" for value in self.exponents.tolist())
        return f"NormalFrame: {self.status}, with exponents [{values}] ± {self.error:.1g}"

    @cached_property
    def _series(self) -> tuple[Torus, Torus]:
        if self.exponents.abs().min() <= self.error:
            raise NoTorusError(
                "A normal direction is neutral to within the error, so the flow does not set it "
                "apart from the tangents, and no invariant frame exists."
            )
        # The first call may come from inside `torch.func` or autocast, and a thread escapes both.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(_as_series, self._grid).result()


@full_precision()
def normal_frame(field: Any, torus: Torus, *, state_shape: Sequence[int] = ()) -> NormalFrame:
    """The transverse exponents of a field's invariant torus, and its invariant normal frame.

    They come from the field's Jacobians on a grid over the torus, in float64 on the CPU.

    Args:
        field: A `NeuralODE`, a module or a function, of `x` or of `(t, x)`, on (batch, state).
        torus: An invariant torus of that field, as `find_torus` returns.
        state_shape: The shape in which the field takes one state, if that has several axes.

    Raises:
        NoTorusError: If the torus is far from invariant, so that it has no exponents.
    """
    with precise(Field(field, None, state_shape), example_of(torus)) as copy:
        return measure(copy, torus, Effort())


def measure(field: Precise, torus: Torus, effort: Effort) -> NormalFrame:
    grid = Collocation.on(field, torus, effort.points)
    if not grid.residual <= 2 * ROUGH:
        raise NoTorusError(
            f"The torus is not invariant under this field: its residual is {grid.residual:.2g} of "
            "the speed. Pass find_torus(field, torus)."
        )
    rate = grid.speed / len(grid.axes) ** 0.5
    wanted = SLACK * max(grid.residual, effort.tolerance) * rate
    while True:
        tails = spectral.tails(grid.jacobians, grid.dim, KEPT)
        if grid.width > 1:
            # What the grid misses of B oscillates fast, and so moves the exponents at second order.
            tails = tails.maximum(spectral.tails(grid.normal_flow, grid.dim, KEPT).square() / rate)
        finer = grid.refined(tails, effort.points) if tails.max() > wanted else None
        if finer is None:
            break
        grid = finer
    # This also fixes the last grid's residual, while the field is still the one measured.
    if not (tails.sum() + grid.residual).isfinite():
        raise NoTorusError("The field or its Jacobian is NaN or infinite on this torus.")
    values, error = exponents(grid, wanted)
    # On an invariant torus A DK = D(DK ω), and so the tangent exponents are zero.
    strain = (grid.jacobians @ grid.tangents - grid.turning) @ grid.duals
    error += size_of(strain.flatten(-2)) + float(tails.max()) + 1e-12 * rate
    return NormalFrame(values, error, grid)


def _as_series(grid: Collocation) -> tuple[Torus, Torus]:
    """N and Λ, with their entries as the channels of two series."""
    frame, rates = _invariant_frame(grid)
    modes, coefficients = spectral.series(frame, grid.dim, 1e-4 * FRAME_TAIL)
    coefficients = (grid.axes.T @ coefficients.unflatten(1, frame.shape[-2:])).flatten(1)
    rest = spectral.series(rates, grid.dim, 1e-4 * FRAME_TAIL * grid.speed)
    omega = grid.frequencies
    return Torus.from_series(omega, modes, coefficients), Torus.from_series(omega, *rest)


def _invariant_frame(measured: Collocation) -> tuple[Tensor, Tensor]:
    """N and Λ on a grid that is fine enough for them."""
    grid, jacobians = measured, measured.jacobians
    while True:
        frame, rates = _frame_on(grid, jacobians)
        tails = spectral.tails(frame, grid.dim, KEPT)
        finer = grid.refined(tails) if tails.max() > max(FRAME_TAIL, measured.residual) else None
        if finer is None:
            return frame, rates
        # The field may have changed since, so its Jacobians are interpolated.
        grid, jacobians = finer, spectral.resampled(measured.jacobians, finer.sizes)


def _frame_on(grid: Collocation, jacobians: Tensor) -> tuple[Tensor, Tensor]:
    """N = N₀ + DK C, where N₀ is orthonormal and Ċ = DK⁺(A N₀ − Ṅ₀) − CΛ."""
    basis = normal_basis(grid.tangents)
    motion = jacobians @ basis - spectral.along(basis, grid.frequencies)
    rates, forcing = basis.mT @ motion, (grid.duals @ motion).mT
    solver, shear = Solver(-rates.mT, grid.frequencies), torch.zeros_like(forcing)
    left = forcing
    for _ in range(SHEAR_ROUNDS):
        trial = shear + solver(left)
        rest = forcing - rates.mT @ trial - spectral.along(trial, grid.frequencies)
        if not rest.norm() < left.norm() / 2:
            break
        shear, left = trial, rest
    return basis + grid.tangents @ shear.mT, rates
