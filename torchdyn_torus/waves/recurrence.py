"""The recurrence zᵢ = exp(λ Δtᵢ) zᵢ₋₁ + uᵢ, in linear work and logarithmic depth.

Complex numbers travel as pairs on a last axis of 2, because compilers cannot fuse complex ones.
Rates λ are (channels, 2), intervals (..., time), and inputs and waves (..., time, channels, 2).

Each function is one operator with its gradient in closed form. So it keeps no intermediate
results, and one compiled graph serves every length. `torch.func` cannot use an operator's
gradient, and differentiates the function itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .tracing import is_transformed

Function = Callable[[Tensor, Tensor, Tensor], Tensor]
Gradients = tuple[Tensor, Tensor | None, Tensor]


def accumulate(rates: Tensor, intervals: Tensor, inputs: Tensor) -> Tensor:
    """Every zᵢ, from a state of zero."""
    plain = is_transformed(rates, intervals, inputs)
    return (_accumulate if plain else _ACCUMULATE)(rates, intervals, inputs)


def advance(rates: Tensor, intervals: Tensor, waves: Tensor) -> Tensor:
    """exp(λ Δt) z at each position by itself."""
    plain = is_transformed(rates, intervals, waves)
    return (_advance if plain else _ADVANCE)(rates, intervals, waves)


def _accumulate(rates: Tensor, intervals: Tensor, inputs: Tensor) -> Tensor:
    u = torch.view_as_complex(inputs.contiguous())
    return torch.view_as_real(_by_halves(_factors(rates, intervals), u))


def _advance(rates: Tensor, intervals: Tensor, waves: Tensor) -> Tensor:
    z = torch.view_as_complex(waves.contiguous())
    return torch.view_as_real(z * _factors(rates, intervals))


def _factors(rates: Tensor, intervals: Tensor) -> Tensor:
    """exp(λ Δt), from real functions, which torch vectorises."""
    growth, frequencies = rates.T.contiguous()
    size, angles = (intervals[..., None] * growth).exp_(), intervals[..., None] * frequencies
    return torch.complex(angles.cos().mul_(size), angles.sin().mul_(size))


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


def _accumulate_backward(ctx: Any, upstream: Tensor) -> Gradients:
    """The gradient in u obeys the same recurrence, backwards in time and with λ conjugated."""
    rates, intervals, inputs, waves = ctx.saved_tensors
    backwards = intervals.flip(-1).roll(1, -1), upstream.flip(-3)
    by_inputs = _ACCUMULATE(_conjugate(rates), *backwards).flip(-3)
    return *_by_exponent(rates, intervals, waves - inputs, by_inputs), by_inputs


def _advance_backward(ctx: Any, upstream: Tensor) -> Gradients:
    rates, intervals, _, advanced = ctx.saved_tensors
    by_waves = _ADVANCE(_conjugate(rates), intervals, upstream)
    return *_by_exponent(rates, intervals, advanced, upstream), by_waves


def _by_exponent(
    rates: Tensor, intervals: Tensor, term: Tensor, by_term: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The gradients in λ and Δt of a term exp(λ Δt) z. In λ Δt it is `by_term` · conj(`term`)."""
    (g, h), (real, imaginary) = by_term.unbind(-1), term.unbind(-1)
    parts = (g * real).addcmul(h, imaginary), (h * real).addcmul(g, imaginary, value=-1)
    spans = intervals.expand(g.shape[:-1]).reshape(-1)
    by_rates = torch.stack([spans @ part.reshape(-1, len(rates)) for part in parts], 1)
    if not intervals.requires_grad:
        return by_rates, None
    return by_rates, (parts[0] @ rates[:, 0] + parts[1] @ rates[:, 1]).sum_to_size(intervals.shape)


def _conjugate(rates: Tensor) -> Tensor:
    return torch.stack([rates[:, 0], -rates[:, 1]], 1)


def _operator(name: str, function: Function, backward: Callable[..., Gradients]) -> Function:
    def save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    operator = torch.library.custom_op(f"torchdyn_torus::{name}", function, mutates_args=())
    operator.register_fake(lambda rates, intervals, pairs: pairs.new_empty(pairs.shape))
    operator.register_autograd(backward, setup_context=save)
    return operator


_ACCUMULATE = _operator("accumulate", _accumulate, _accumulate_backward)
_ADVANCE = _operator("advance", _advance, _advance_backward)
