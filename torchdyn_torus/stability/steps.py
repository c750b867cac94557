"""A solver's step map on a torus, written as a flow so that the same linear algebra serves both."""

import torch
from torch import Tensor

from ..errors import NoTorusError
from ..geometry import spectral

# Terms taken of the logarithm's series.
TERMS = 8
# The size of the last term above which the logarithm's series has not converged.
UNCONVERGED = 0.01


def shifted(values: Tensor, frequencies: Tensor, time: float) -> Tensor:
    """A function on a grid, read `time` later along the flow."""
    rates = spectral.wavenumbers(values.shape[: len(frequencies)]) @ frequencies
    return spectral.filtered(values, torch.exp(1j * time * rates))


def generator(steps: Tensor, frequencies: Tensor, size: float) -> Tensor:
    """The A(θ) whose flow from θ − ωh/2 to θ + ωh/2 is each of these matrices, to fourth order."""
    identity = torch.eye(steps.shape[-1])
    # log M = 2 artanh C, where C is the Cayley transform of M.
    cayley = power = total = torch.linalg.solve_ex(steps + identity, steps - identity)[0]
    square = cayley @ cayley
    for order in range(3, 2 * TERMS, 2):
        power = power @ square
        total = total + power / order
    if power.abs().max() > UNCONVERGED * 2 * TERMS:
        raise NoTorusError("The solver's steps are too coarse for the field's fastest rates.")
    # log M / h is the mean of A over the step, plus a commutator. Magnus's formula undoes both.
    mean = 2 * total / size
    start, end = (shifted(mean, frequencies, side * size / 2) for side in (-1, 1))
    return mean - (start - 2 * mean + end) / 6 - size / 12 * (end @ start - start @ end)
