"""The recurrence zᵢ = exp(λ Δtᵢ) zᵢ₋₁ + uᵢ, in linear work and logarithmic depth.

Complex numbers travel as pairs on a last axis of 2, because compilers cannot fuse complex ones.
Rates λ are (channels, 2), intervals (..., time), and inputs and waves (..., time, channels, 2).
"""

from typing import Any

import torch
from torch import Tensor

from .response import is_transformed


def accumulate(rates: Tensor, intervals: Tensor, inputs: Tensor) -> Tensor:
    """Every zᵢ, from a state of zero."""
    solve = _solve if is_transformed() else _operator
    return solve(rates, intervals, inputs)


def advance(rates: Tensor, intervals: Tensor, waves: Tensor) -> Tensor:
    """exp(λ Δt) z."""
    cosine, sine = _factors(rates, intervals)
    real, imaginary = waves.unbind(-1)
    return torch.stack([cosine * real - sine * imaginary, sine * real + cosine * imaginary], -1)


def _factors(rates: Tensor, intervals: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of exp(λ Δt)."""
    growth, frequencies = rates.T.contiguous()
    size, angles = (intervals[..., None] * growth).exp(), intervals[..., None] * frequencies
    return size * angles.cos(), size * angles.sin()


def _solve(rates: Tensor, intervals: Tensor, inputs: Tensor) -> Tensor:
    factors = torch.complex(*_factors(rates, intervals))
    return torch.view_as_real(_by_halves(factors, torch.view_as_complex(inputs.contiguous())))


def _by_halves(a: Tensor, u: Tensor) -> Tensor:
    """Solve zᵢ = aᵢ zᵢ₋₁ + uᵢ at the odd positions, two steps at a time, then fill in the even.

    Nothing is divided and no factor exceeds 1, so no length or gap can overflow it.
    """
    length = u.shape[-2]
    if length == 1:
        return u.clone()
    second = a[..., 1::2, :]
    odd = _by_halves(second * a[..., :-1:2, :], u[..., 1::2, :].addcmul(second, u[..., :-1:2, :]))
    z = odd.new_empty(*odd.shape[:-2], *u.shape[-2:])
    z[..., 0, :], z[..., 1::2, :] = u[..., 0, :], odd
    z[..., 2::2, :] = u[..., 2::2, :].addcmul(a[..., 2::2, :], odd[..., : (length - 1) // 2, :])
    return z


# As one operator, the recursion keeps no intermediate results, and one compiled graph serves every
# length. `torch.func` cannot use an operator's gradient, so it differentiates `_solve` itself.
_operator = torch.library.custom_op("torchdyn_torus::accumulate", _solve, mutates_args=())
_operator.register_fake(lambda rates, intervals, inputs: inputs.new_empty(inputs.shape))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs, output)


def _adjoint(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """The gradient g in u obeys the same recurrence, backwards in time and with λ conjugated.

    The gradient in λ Δtᵢ is then gᵢ times the conjugate of zᵢ − uᵢ.
    """
    rates, intervals, inputs, waves = ctx.saved_tensors
    conjugate = torch.stack([rates[:, 0], -rates[:, 1]], 1)
    by_inputs = _operator(conjugate, intervals.flip(-1).roll(1, -1), upstream.flip(-3)).flip(-3)
    (g, h), (real, imaginary) = by_inputs.unbind(-1), (waves - inputs).unbind(-1)
    parts = (g * real).addcmul(h, imaginary), (h * real).addcmul(g, imaginary, value=-1)
    spans = intervals.expand(g.shape[:-1]).reshape(-1)
    by_rates = torch.stack([spans @ part.reshape(-1, len(rates)) for part in parts], 1)
    by_intervals = None
    if ctx.needs_input_grad[1]:
        by_intervals = parts[0] @ rates[:, 0] + parts[1] @ rates[:, 1]
        by_intervals = by_intervals.sum_to_size(intervals.shape)
    return by_rates, by_intervals, by_inputs


_operator.register_autograd(_adjoint, setup_context=_save)
