"""Linear equations v̇ = B(θ) v + g(θ) along the flow on a torus.

Flow lines start on the section where one angle is 0 and return to it, moved by a fixed shift. So
fourth-order Magnus steps carry the equation along all of them at once, and what is left to solve
lives on the section alone.
"""

import math
from dataclasses import dataclass

import torch
from scipy.sparse.linalg import LinearOperator, gmres
from torch import Tensor

from ..geometry import spectral

# Unknowns on the section up to which one dense solve beats GMRES, and GMRES's iterations.
DENSE = 600
KRYLOV = 150
# Maximum turn in a step, in radians, of the grid's corner mode. Hardly anything is that fast.
MAX_TURN = 4.0
# The diagonal shift that keeps the equation solvable where a normal direction is neutral.
SHIFT = 1e-9
# The most numbers in the matrices along all the lines: 400 MB.
MAX_NUMBERS = 50_000_000
# Numbers that are worked on at a time. Larger temporaries are fresh memory, which is slow.
PIECE = 2**19


@dataclass(frozen=True)
class Lines:
    """The flow lines from a section. Values along them are shaped (nodes, *section, ...).

    Attributes:
        sizes: The grid of the torus.
        axis: The angle that is 0 on the section: the one with the finest grid.
        frequencies: ω, with the sign of time that the lines run in.
        steps: The Magnus steps of one return.
    """

    sizes: tuple[int, ...]
    axis: int
    frequencies: Tensor
    steps: int

    @classmethod
    def under(
        cls, matrices: Tensor, frequencies: Tensor, max_step_norm: float, multiple: int = 1
    ) -> "Lines":
        """Lines whose steps h keep h‖B‖ under `max_step_norm` and resolve the grid's modes."""
        sizes = tuple(matrices.shape[: len(frequencies)])
        axis = max(range(len(sizes)), key=sizes.__getitem__)
        period = math.tau / abs(float(frequencies[axis]))
        some = matrices.flatten(0, -3)
        size = float(torch.linalg.matrix_norm(some[:: len(some) // 61 | 1], 2).max())
        fastest = float(frequencies.abs() @ torch.tensor(sizes).double()) / 2
        steps = period * max(size / max_step_norm, fastest / MAX_TURN)
        affordable = MAX_NUMBERS * sizes[axis] / (2 * matrices.numel())
        steps = max(sizes[axis], min(steps, affordable))
        return cls(sizes, axis, frequencies, multiple * math.ceil(steps / multiple))

    @property
    def period(self) -> float:
        return math.tau / abs(float(self.frequencies[self.axis]))

    @property
    def section(self) -> tuple[int, ...]:
        return self.sizes[: self.axis] + self.sizes[self.axis + 1 :]

    @property
    def rates(self) -> Tensor:
        """k·ω of each mode of the section, flattened."""
        if not self.section:
            return self.frequencies.new_zeros(1)
        others = torch.cat([self.frequencies[: self.axis], self.frequencies[self.axis + 1 :]])
        return (spectral.wavenumbers(self.section) @ others).flatten()

    def follow(self, values: Tensor, every: int = 1) -> Tensor:
        """A function on the grid, read along the lines each `every` half steps, with both ends."""
        nodes = torch.arange(0, 2 * self.steps + 1, every)
        places = (nodes if self.frequencies[self.axis] > 0 else -nodes) % (2 * self.steps)
        times = nodes.double() * (self.period / (2 * self.steps))
        values = values.movedim(self.axis, 0)
        followed = values.new_empty(len(nodes), *values.shape[1:])
        pieces = math.ceil(2 * self.steps * values[0].numel() / PIECE)
        parts = (whole.flatten(len(self.sizes)).chunk(pieces, -1) for whole in (values, followed))
        for source, target in zip(*parts, strict=True):
            target.copy_(self.moved(spectral.resampled(source, [2 * self.steps])[places], times))
        return followed

    def gather(self, values: Tensor) -> Tensor:
        """The function on the grid that has these values at the start of each step."""
        values = self.moved(values, -self.period / self.steps * torch.arange(self.steps).double())
        values = values if self.frequencies[self.axis] > 0 else values.flip(0).roll(1, 0)
        return spectral.resampled(values, [self.sizes[self.axis]]).movedim(0, self.axis)

    def moved(self, values: Tensor, times: Tensor) -> Tensor:
        """Functions on the section, (len(times), *section, ...), each read its time later."""
        if not self.section:
            return values
        axes = tuple(range(1, 1 + len(self.section)))
        turns = torch.exp(1j * times[:, None] * self.rates).unflatten(1, self.section)
        turns = turns[..., : self.section[-1] // 2 + 1]
        turns = turns.reshape(*turns.shape, *[1] * (values.ndim - turns.ndim))
        waves = torch.fft.rfftn(values, dim=axes) * turns
        return torch.fft.irfftn(waves, self.section, dim=axes)


def propagators(matrices: Tensor, step: float) -> Tensor:
    """The flow of v̇ = Bv over each step, from B at the half steps."""
    flows, piece = torch.empty_like(matrices[1::2]), math.ceil(PIECE / matrices[0].numel())
    parts = (
        whole.split(piece) for whole in (matrices[:-1:2], matrices[1::2], matrices[2::2], flows)
    )
    for start, middle, end, flow in zip(*parts, strict=True):
        exponent = (start + end).add_(middle, alpha=4).mul_(step / 6)
        exponent.add_(end @ start - start @ end, alpha=step**2 / 12)
        # The (2, 2) Padé approximant is of fourth order too, and stable however stiff B is.
        even = exponent @ exponent / 12 + torch.eye(matrices.shape[-1])
        flow.copy_(torch.linalg.solve_ex(even - exponent / 2, even + exponent / 2)[0])
    return flows


def product(flows: Tensor) -> Tensor:
    """The flow over all the steps along the first axis, multiplied in pairs."""
    if len(flows) == 1:
        return flows[0]
    paired = product(flows[1::2] @ flows[:-1:2])
    return flows[-1] @ paired if len(flows) % 2 else paired


class Solver:
    """Solves v̇ = Bv + g for the v that is a function on the torus. B must be hyperbolic."""

    def __init__(self, matrices: Tensor, frequencies: Tensor) -> None:
        # Run time the way in which B contracts on average, so that errors die out along a line.
        self.sign = -1 if matrices.diagonal(dim1=-2, dim2=-1).mean() > 0 else 1
        self.lines = Lines.under(matrices, self.sign * frequencies, max_step_norm=1.0)
        self.step = self.lines.period / self.lines.steps
        self.matrices = self.lines.follow(self.sign * matrices)
        self.flows = propagators(self.matrices, self.step)
        self.monodromy = product(self.flows)

    def __call__(self, forcing: Tensor) -> Tensor:
        """The solution v for the forcing g, both shaped (*sizes, size, columns)."""
        forcing = self.lines.follow(self.sign * forcing)
        # Simpson's rule for ∫ Φ(h, s) g(s) ds, with Φ(h, h/2) from a cubic between its ends.
        start, middle, end = forcing[:-1:2], forcing[1::2], forcing[2::2]
        step, matrices = self.step, self.matrices
        early = start + 2 * middle - step / 2 * matrices[:-1:2] @ middle
        late = end + 2 * middle + step / 2 * matrices[2::2] @ middle
        increments = step / 6 * (self.flows @ early + late)
        origin = self._fixed_point(self._sweep(torch.zeros_like(increments[0]), increments)[-1])
        return self.lines.gather(torch.stack(self._sweep(origin, increments)[:-1]))

    def _sweep(self, start: Tensor, increments: Tensor) -> list[Tensor]:
        path = [start]
        for flow, increment in zip(self.flows, increments, strict=True):
            path.append(flow @ path[-1] + increment)
        return path

    def _fixed_point(self, drift: Tensor) -> Tensor:
        """The v on the section that a return maps to itself: v(φ + shift) = Φ v(φ) + drift."""
        back = drift.new_tensor([-self.lines.period])

        def returned(values: Tensor) -> Tensor:
            return self.lines.moved(values[None], back)[0]

        def gap(values: Tensor) -> Tensor:
            return (1 + SHIFT) * values - returned(self.monodromy @ values)

        target, unknowns = returned(drift), drift[..., 0].numel()
        if unknowns <= DENSE:
            matrix = gap(torch.eye(unknowns).double().reshape(*drift.shape[:-1], unknowns))
            solved = torch.linalg.solve_ex(
                matrix.reshape(unknowns, -1), target.reshape(unknowns, -1)
            )
            return solved[0].reshape(drift.shape)
        operator = LinearOperator(
            (drift.numel(),) * 2,
            lambda flat: gap(torch.tensor(flat).reshape(drift.shape)).flatten().numpy(),
            dtype=float,
        )
        flat, _ = gmres(operator, target.flatten().numpy(), rtol=1e-6, restart=KRYLOV, maxiter=1)
        return torch.from_numpy(flat).reshape(drift.shape)
