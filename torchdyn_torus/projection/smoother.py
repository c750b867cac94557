"""The likelihood of recordings under a field, with their true states eliminated.

The state at each node is an unknown. It is seen through measurement noise of variance V, and is
the solver's step from the node before up to process noise of variance Q. Linearised about some
states, the defects e of the steps between the measured states are Gaussian:

    e = d + C (y − x),    S = Q + C V Cᵀ,    (C u)ₖ = Aₖ uₖ − uₖ₊₁

where d holds the defects at x and Aₖ is the Jacobian of step k. S is block tridiagonal, so the
likelihood and the smoothed states cost time linear in the nodes, and no orbit is followed step by
step. Q = 0 is shooting over whole recordings, and a large Q is a fit of single steps.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor
from torch.nn.functional import pad

from ..fields import Field
from .trajectories import Trajectories

# The variance of both noises at first, and their least. All are in squared spreads, and that of
# the process noise is per radian.
FIRST_VARIANCE = 1e-3
LEAST_NOISE = 1e-6
LEAST_PROCESS = 1e-20
# A value that was not measured is tied to its last estimate with this share of a sample's weight.
UNSEEN = 1e-4
# Samples beyond this many standard deviations pull less the further off they are.
ROBUST = 4.0
# Random vectors that estimate the traces in the variances' update.
PROBES = 8


@dataclass(frozen=True)
class Smoother:
    """One linearisation, at given levels of noise.

    Attributes:
        states: x, (nodes, state).
        middles: Where in each step the solver reads the field most, (steps, state).
        defects: d, (steps, state).
        flows: A, (steps, state, state).
        gains: How each step's end moves with the velocity at its middle, shaped like A.
        weights: Each value's inverse variance, over that of its channel's `noise`.
        noise, process: The variances of each channel.
    """

    data: Trajectories
    states: Tensor
    middles: Tensor
    defects: Tensor
    flows: Tensor
    gains: Tensor
    weights: Tensor
    noise: Tensor
    process: Tensor

    @classmethod
    def first(cls, field: Field, data: Trajectories) -> "Smoother":
        """About the measured states."""
        x = data.nodes.values
        variance = torch.full_like(x[0], FIRST_VARIANCE)
        return cls(data, x, *_linearise(field, data, x), data.nodes.weights, variance, variance)

    def about(self, field: Field, states: Tensor) -> "Smoother":
        """The same noise, for the field as it now is and about other states."""
        linear = _linearise(field, self.data, states)
        return Smoother(self.data, states, *linear, self.weights, self.noise, self.process)

    @cached_property
    def innovations(self) -> Tensor:
        """L⁻¹e, where S = LLᵀ. They are white where the field and the noise are right."""
        offsets, left = self._measured - self.states, self.data.left
        return self.whiten(self.defects + _times(self.flows, offsets[left]) - offsets[left + 1])

    @property
    def misfit(self) -> float:
        """χ², which is infinite where the field returns NaN."""
        return float(self.innovations.square().sum().nan_to_num(math.inf, math.inf))

    @property
    def deviance(self) -> float:
        """−2 times the log likelihood, up to a constant."""
        return self.misfit + 2 * float(np.log(self._factor[0]).sum())

    @property
    def deterministic(self) -> bool:
        """Whether the process noise of the longest stretch is lost in the error of its mean."""
        stretches = self.data.nodes.stretch_index
        duration = stretches[self.data.left].bincount(self.data.gaps[:, 0]).max()
        return not self.process.max() * duration > self.noise.mean() / stretches.bincount().max()

    def whiten(self, values: Tensor, transposed: bool = False) -> Tensor:
        """L⁻¹ or L⁻ᵀ of values (..., steps, state)."""
        columns = values.reshape(-1, self.defects.numel()).numpy().T
        solved = lapack.dtbtrs(self._factor, columns, "L", "T" if transposed else "N")[0]
        return torch.from_numpy(solved.T).reshape(values.shape)

    def smoothed(self, innovations: Tensor) -> Tensor:
        """The most likely states, if a change of the field would leave these innovations."""
        return self._measured - self._variances * self._spread(self.whiten(innovations, True))

    def with_likelier_noise(self, most_process: float) -> "Smoother":
        """One Fellner–Schall update: each variance times its part of χ² over the expected part."""
        draws = torch.randn(PROBES, *self.defects.shape, generator=torch.Generator().manual_seed(0))
        multipliers = self.whiten(torch.cat([self.innovations[None], draws]), True)
        pulls, seen = self._spread(multipliers), self.data.nodes.weights

        def ratio(squares: Tensor) -> Tensor:
            return (squares[0].sum(0) / squares[1:].sum(1).mean(0)).nan_to_num(1, 1)

        noise = self.noise * ratio(pulls.square() * self._variances * (seen > 0))
        process = self.process * ratio(multipliers.square() * self.data.gaps)
        scores = (pulls[0] * self._variances).square() * seen / self.noise
        return replace(
            self,
            weights=seen * (ROBUST**2 / scores).clamp(max=1),
            noise=noise.clamp(min=LEAST_NOISE),
            process=process.clamp(LEAST_PROCESS, most_process),
        )

    @cached_property
    def _measured(self) -> Tensor:
        return self.data.nodes.values.where(self.data.nodes.weights > 0, self.states)

    @cached_property
    def _variances(self) -> Tensor:
        return self.noise / self.weights.clamp(min=UNSEEN)

    @cached_property
    def _factor(self) -> np.ndarray:
        """L in LAPACK's band storage, or NaN if S is not positive definite."""
        left, size = self.data.left, len(self.noise)
        carried = self.flows * self._variances[left, None]
        own = self._variances[left + 1] + self.process * self.data.gaps
        below = pad(-carried[1:] * (left.diff() == 1)[:, None, None], (0, 0, 0, 0, 0, 1))
        blocks = torch.cat([carried @ self.flows.mT + own.diag_embed(), below, 0 * below], 1)
        band = torch.stack([blocks[:, j : j + 2 * size, j] for j in range(size)], 1)
        factor, failed = lapack.dpbtrf(band.flatten(0, 1).numpy().T, lower=True)
        return factor * math.nan if failed else factor

    def _spread(self, multipliers: Tensor) -> Tensor:
        """Cᵀ: from the steps to the nodes at their ends."""
        pulls = multipliers.new_zeros(*multipliers.shape[:-2], *self.states.shape)
        pulls[..., self.data.left, :] = torch.einsum("kji,...kj->...ki", self.flows, multipliers)
        pulls[..., self.data.left + 1, :] -= multipliers
        return pulls


def _linearise(
    field: Field, data: Trajectories, x: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The middles, defects, flows and gains. The defects are exact, and the rest second order."""
    starts, gaps = x[data.left], data.gaps[..., None]
    ends = data.step(field, data.left, starts)
    middles = starts.lerp(ends, data.middle)
    slopes = gaps * data.slopes(field, data.clock(data.left, data.middle), middles)
    identity = torch.eye(x.shape[1], dtype=torch.float64).expand_as(slopes)
    if data.solver == "euler":
        return middles, ends - x[data.left + 1], identity + slopes, gaps * identity
    half = torch.matrix_exp(slopes.nan_to_num(0, 0, 0) / 2)
    return middles, ends - x[data.left + 1], half @ half, gaps * half


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors[:, None]).sum(2)
