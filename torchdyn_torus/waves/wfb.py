"""The wave-function layer of Yu and Kim, arXiv:2609.00503."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import inputs, response
from .tally import Tally
from .tracing import is_exporting, is_in_backward, is_transformed

RULES = ("add", "replace")
# The parameters that the Laplacian correction reaches, in the order of `response.sums`.
CORRECTED = ("amplitude_t", "frequency", "phase_t")
# Standard deviations of the first k and ω, chosen by benchmarks/pedestrians/initialisation.py.
WAVENUMBER_SCALE = 1.0
FREQUENCY_SCALE = 0.5


class _Linear(nn.Linear):
    """A linear layer whose weight gradient is xᵀg. For few features that is far faster than gᵀx."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 2:
            return super().forward(input)
        return torch.addmm(self.bias, input, self.weight.t().contiguous())


class WFB(nn.Module):
    r"""Wave channels whose phase couples a state to the time since the last observation.

    .. math:: f_n = A_{xn} A_{tn} \cos(k_n s_n - \omega_n \Delta t - \theta_{xn} - \theta_{tn}),
        \qquad s = \tanh(\operatorname{LayerNorm}(Wx + b))

    Args:
        in_features: The size of the last axis of `x`.
        channels: The size of the last axis of the output.
        dense: Use k·x, with a vector k for each channel and no projection, in place of k s.
        laplacian_weight: λ of the penalty (λ/2) Σ k⁴ f², whose gradient `LaplacianCorrection` or
            `apply_laplacian` gives to `amplitude_t`, `frequency` and `phase_t`.
        laplacian_rule: Whether to "add" that gradient to the task's, or to "replace" the task's.
        device, dtype: Those of the parameters.
    """

    def __init__(
        self,
        in_features: int,
        channels: int,
        *,
        dense: bool = False,
        laplacian_weight: float = 0.0,
        laplacian_rule: str = "add",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_settings(in_features, channels, dense, laplacian_weight, laplacian_rule)
        self.in_features, self.channels, self.dense = in_features, channels, dense
        self.laplacian_weight, self.laplacian_rule = laplacian_weight, laplacian_rule
        # `fields.Field` turns this off while the torus code evaluates the layer.
        self.tallying = True

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.state: nn.Module = nn.Identity()
        if not dense:
            linear = _Linear(in_features, channels, **factory)
            self.state = nn.Sequential(linear, nn.LayerNorm(channels, **factory), nn.Tanh())
        self.amplitude_x = nn.Parameter(torch.empty(channels, **factory))
        self.amplitude_t = nn.Parameter(torch.empty(channels, **factory))
        size = (channels, in_features) if dense else (channels,)
        self.wavenumber = nn.Parameter(torch.empty(size, **factory))
        self.frequency = nn.Parameter(torch.empty(channels, **factory))
        self.phase_x = nn.Parameter(torch.empty(channels, **factory))
        self.phase_t = nn.Parameter(torch.empty(channels, **factory))
        self.reset_parameters()
        self.tally = Tally(self.frequency)

    def reset_parameters(self) -> None:
        """Unit amplitudes, uniform phases, and normal k and ω, for `x` and `dt` of size 1."""
        nn.init.ones_(self.amplitude_x)
        nn.init.ones_(self.amplitude_t)
        fan_in = self.in_features if self.dense else 1
        nn.init.normal_(self.wavenumber, std=WAVENUMBER_SCALE / math.sqrt(fan_in))
        nn.init.normal_(self.frequency, std=FREQUENCY_SCALE)
        nn.init.uniform_(self.phase_x, -math.pi, math.pi)
        nn.init.zeros_(self.phase_t)

    def forward(self, x: Tensor, dt: Tensor | float, mask: Tensor | None = None) -> Tensor:
        """Map x (..., in_features) to (..., channels).

        Args:
            x: The states.
            dt: The time since the last observation: a scalar, or a tensor with one axis fewer
                than `x`, each of equal size or 1. It works best at a size near 1.
            mask: Boolean, with the leading shape of `x`, and True where observed. The output is 0
                elsewhere, and whatever `x` and `dt` hold there reaches no output or gradient.
        """
        # Half precision would lose the phase, so it is built in at least float32.
        dtype = self.frequency.dtype
        work = torch.promote_types(dtype, torch.float32)
        dt = torch.as_tensor(dt, dtype=work, device=x.device)
        inputs.check_features(x, self.in_features)
        inputs.check_intervals(x, dt)
        inputs.check_mask(x, mask)
        leading = x.shape[:-1]
        intervals = (dt if dt.shape == leading else dt.expand(leading)).flatten()
        ones = torch.ones_like(intervals)
        clock = torch.stack([intervals, ones, ones])
        if mask is not None:
            x, clock = x.where(mask[..., None], 0), clock.where(mask.reshape(-1), 0)
        mixed = inputs.is_autocast(x.device)
        flat = (x.to(dtype) if mixed else x).reshape(-1, self.in_features)
        with inputs.without_autocast(x.device):
            waves = self._respond(flat, clock)
        waves = waves.to(dtype).view(*leading, self.channels)
        return waves if mask is None else waves.where(mask[..., None], 0)

    def extra_repr(self) -> str:
        text = f"{self.in_features}, {self.channels}" + ", dense=True" * self.dense
        if self.laplacian_weight:
            text += f", laplacian_weight={self.laplacian_weight}"
            text += f", laplacian_rule={self.laplacian_rule!r}"
        return text

    def _respond(self, x: Tensor, clock: Tensor) -> Tensor:
        waves = response.Waves(
            self.amplitude_x,
            self.amplitude_t,
            self.wavenumber,
            self.frequency,
            self.phase_x,
            self.phase_t,
        )
        trained = any(getattr(waves, name).requires_grad for name in CORRECTED)
        counted = self.tallying and self.laplacian_weight > 0 and trained
        if waves.frequency.dtype != clock.dtype:
            waves = response.Waves(*(value.to(clock.dtype) for value in waves))
        if not torch.is_grad_enabled() or is_exporting():
            return response.as_written(self.state(x).to(clock.dtype), clock, waves)
        # `Fused` takes over the state's tanh, unless a compiler or a hook must see all of it.
        whole = torch.compiler.is_compiling() or self.state._forward_hooks
        if whole or self.dense:
            z = self.state(x)
        else:
            linear, norm, _ = self.state.children()
            z = norm(linear(x))
        transformed = is_transformed(z, clock, *waves)
        if whole or transformed:
            states = (z if whole or self.dense else z.tanh()).to(clock.dtype)
            tally = self.tally if counted and not transformed else None
            return response.as_written(states, clock, waves, tally)
        by_hand = counted and is_in_backward()
        leaf = self.tally.leaf if counted and not by_hand else None
        values, sums = response.Fused.apply(z.to(clock.dtype), clock, leaf, counted, *waves)
        if by_hand:
            values.register_hook(partial(self.tally.add, sums.detach()))
        return values

    # The tally follows the parameters when they are moved, cast, replaced or copied.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.tally = Tally(self.frequency)
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self.tally = Tally(self.frequency)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "tally"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.tally = Tally(self.frequency)


def _check_settings(in_features: int, channels: int, dense: bool, weight: float, rule: str) -> None:
    if in_features < 1 or channels < (1 if dense else 2):
        raise ValueError(
            f"WFB({in_features}, {channels}) needs at least one feature and two channels, since "
            "LayerNorm makes a single channel constant. With dense=True one channel is enough."
        )
    if rule not in RULES:
        raise ValueError(f"laplacian_rule is {rule!r}. Pass one of {RULES}.")
    if not 0 <= weight < math.inf:
        raise ValueError(f"laplacian_weight is {weight}. Pass 0 or a positive number.")
    if rule == "replace" and not weight:
        raise ValueError(
            'laplacian_rule="replace" with a weight of 0 would freeze three parameters. Pass a '
            'positive laplacian_weight, or the rule "add".'
        )
