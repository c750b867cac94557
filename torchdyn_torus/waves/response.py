"""The wave response A cos φ, and the sums that its Laplacian correction is made of.

The sums travel as the gradient of an extra input, the tally. So autograd itself adds them up over
exactly the positions that a `backward` passes through.

States are (positions, channels), or (positions, features) when dense. The clock is
(3, positions): Δt, 1 and 1, or zeros where a position is masked.
"""

from typing import Any, NamedTuple

import torch
from einops import einsum
from torch import Tensor

from .inputs import is_autocast, without_autocast
from .tally import Tally
from .tracing import is_batched, is_transformed, may_round_products


class Waves(NamedTuple):
    """A layer's six parameters. It has no properties, since torch 2.8 cannot compile those."""

    amplitude_x: Tensor
    amplitude_t: Tensor
    wavenumber: Tensor
    frequency: Tensor
    phase_x: Tensor
    phase_t: Tensor

    def dense(self) -> bool:
        return self.wavenumber.ndim == 2

    def amplitude(self) -> Tensor:
        return self.amplitude_x * self.amplitude_t

    def timing(self) -> Tensor:
        """ω, θ_x and θ_t, which the clock multiplies.

        The two phases are not added first: a compiler would give their gradients one buffer.
        """
        return torch.stack([self.frequency, self.phase_x, self.phase_t])

    def phase(self, states: Tensor, clock: Tensor, *, reuse: bool = False) -> Tensor:
        """φ = k s − ω Δt − θ. `reuse` saves a buffer, in a way that `vmap` cannot follow."""
        if may_round_products():
            # Products and sums keep every digit of Δt, and a compiler fuses them with what follows.
            intervals, ones, present = clock[:, :, None]
            angles = (self.frequency * intervals).addcmul(self.phase_x, ones)
            angles = angles.addcmul(self.phase_t, present).neg_()
        else:
            angles = clock.T.mm(self.timing().neg_())
        if self.dense():
            return angles + einsum(states, self.wavenumber, "p feature, wave feature -> p wave")
        return torch.addcmul(angles, states, self.wavenumber, out=angles if reuse else None)


def sums(cosine: Tensor, sine: Tensor, clock: Tensor, scratch: Tensor | None = None) -> Tensor:
    """Σ cos² φ, Σ Δt cos φ sin φ, Σ cos φ sin φ and Σ 1 over the positions, (4, channels)."""
    if torch.compiler.is_compiling():
        intervals, _, present = clock[:, :, None]
        products = cosine * sine
        terms = cosine * cosine * present, products * intervals, products * present
        return torch.stack([term.sum(0) for term in (*terms, present.expand_as(cosine))])
    timing, present = clock.split_with_sizes((2, 1))
    squares = present.mm(torch.mul(cosine, cosine, out=scratch))
    products = timing.mm(torch.mul(cosine, sine, out=scratch))
    return torch.cat([squares, products, present.sum().expand_as(squares)])


def as_written(states: Tensor, clock: Tensor, waves: Waves, tally: Tally | None = None) -> Tensor:
    """The response from ordinary operations, for compilers and function transforms."""
    angles = waves.phase(states, clock)
    cosine = angles.cos()
    response = waves.amplitude() * cosine
    if tally is None:
        return response
    return tally.tap(response, sums(cosine.detach(), angles.detach().sin(), clock.detach()))


class Fused(torch.autograd.Function):
    """The same response and its sums for eager code, where fresh memory costs the most time.

    Unless the layer is dense it takes z, and forms s = tanh z as 2σ(2z) − 1: on a CPU torch's tanh
    can take ten times as long as its sigmoid.
    """

    @staticmethod
    def forward(
        ctx: Any, z: Tensor, clock: Tensor, tally: Tensor | None, counted: bool, *waves: Tensor
    ) -> tuple[Tensor, Tensor]:
        layer, states = Waves(*waves), z
        if not layer.dense():
            states = (z + z).sigmoid_()
            torch.add(states.new_full((), -1), states, alpha=2, out=states)
        angles, amplitude = layer.phase(states, clock, reuse=True), layer.amplitude()
        cosine, response = angles.cos(), torch.empty_like(angles)
        sine = angles.sin_()
        counts = sums(cosine, sine, clock, response) if counted else angles.new_zeros(1)
        ctx.save_for_backward(cosine, sine, amplitude, counts, states, z, clock, *waves)
        ctx.set_materialize_grads(False)
        return torch.mul(cosine, amplitude, out=response), counts

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
        cosine, sine, amplitude, counts, states, z, clock, *waves = ctx.saved_tensors
        layer = Waves(*waves)
        tally = torch.detach_copy(counts) if ctx.needs_input_grad[2] else None
        by_clock: Tensor | None = None
        if upstream is None:
            return None, None, tally, None, *[None] * len(waves)
        if (
            torch.is_grad_enabled()
            or is_transformed()
            or is_batched(upstream)
            or is_autocast(states.device)
        ):
            by_states, by_clock, by_waves = _by_autograd(upstream, z, clock, layer, counts)
            return by_states, by_clock, tally, None, *by_waves

        scratch = upstream * cosine
        by_amplitude = scratch.sum(0)
        # The gradient in φ is −A times this, and A is applied after each sum over the positions.
        torch.mul(upstream, sine, out=scratch)
        by_timing = clock.mm(scratch).mul_(amplitude).unbind()
        if ctx.needs_input_grad[1]:
            timing = layer.timing() * amplitude
            by_clock = timing @ scratch.T
        slope = -amplitude
        if layer.dense():
            by_wavenumber = (scratch.T @ states) * slope[:, None]
            by_states = scratch @ (layer.wavenumber * slope[:, None])
        else:
            by_wavenumber = scratch.mul_(states).sum(0).mul_(slope)
            torch.mul(upstream, sine, out=scratch).mul_(slope.mul_(layer.wavenumber))
            by_states = torch.ops.aten.tanh_backward.grad_input(scratch, states, grad_input=scratch)
        by_amplitudes = (by_amplitude * layer.amplitude_t, by_amplitude.mul_(layer.amplitude_x))
        by_waves = (*by_amplitudes, by_wavenumber, *by_timing)
        return by_states, by_clock, tally, None, *by_waves


def _by_autograd(
    upstream: Tensor, z: Tensor, clock: Tensor, waves: Waves, counts: Tensor
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """The gradients in a form that can be differentiated again, batched or run under autocast."""

    def respond(z: Tensor, clock: Tensor, waves: Waves) -> Tensor:
        return as_written(z if waves.dense() else z.tanh(), clock, waves)

    # Through `counts`, a later derivative comes back to `Fused` and so is tallied, once.
    upstream = upstream + 0 * counts.sum().nan_to_num(0, 0, 0)
    with without_autocast(z.device):
        return torch.func.vjp(respond, z, clock, waves)[1](upstream)
