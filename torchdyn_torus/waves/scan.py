"""A layer that carries damped waves along an irregularly sampled sequence."""

import math
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import inputs, recurrence, times
from .bank import Bank
from .tracing import is_readable, is_traced

# The first decay rates, in units of the channels' spacing. At this width neighbouring channels
# cross at half power, so together they pass every frequency.
DECAY = 0.5
# The spread of the first inputs. About ten observations in memory then give waves of size 1.
GAIN = 0.3
# On a CPU a large batch goes in blocks of this many waves. They stay in cache, which about halves
# the time.
BLOCK = 2**18


class ScanState(NamedTuple):
    """What `WaveScan.step` remembers. `ScanState(output[:, -1])` carries on from a whole sequence.

    Attributes:
        waves: The output at the last observation.
        idle: The time that masked steps have added since. −∞ before the first observation.
    """

    waves: Tensor
    idle: Tensor | float = 0.0


class WaveScan(nn.Module):
    r"""Damped waves that each observation adds to, and that turn with the time between them.

    .. math:: z_i = e^{(-\gamma + i\omega) \Delta t_i} z_{i-1} + u_i,
        \qquad u_i = W x_i + b + (V x_i + c) \log(1 + \omega_{\max} \Delta t_i)

    Δt is the time since the previous observation, and 0 at the first. Through it the layer can
    weigh an observation by the time that it stands for. The output holds the real and the
    imaginary part of each channel in turn.

    Args:
        in_features: The size of the last axis of `x`.
        channels: The number of waves.
        max_frequency: The frequencies start evenly spread up to this, in radians per unit of `t`.
        frequencies: Where the first channels start instead: numbers, a `Torus` or the result of
            `fit_torus`. A torus gives its frequencies and then its strongest other modes.
        device, dtype: Those of the parameters.
    """

    def __init__(
        self,
        in_features: int,
        channels: int,
        *,
        max_frequency: float | None = None,
        frequencies: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if in_features < 1:
            raise ValueError(f"in_features is {in_features}. Pass at least 1.")
        self.in_features, self.channels = in_features, channels
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.bank = Bank(channels, max_frequency, frequencies, **factory)
        self.log_decay = nn.Parameter(torch.empty(channels, **factory))
        # W over b, and V over c.
        self.weight = nn.Parameter(torch.empty(2, in_features + 1, 2 * channels, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start again, for `x` of size 1."""
        nn.init.zeros_(self.bank.shift)
        nn.init.constant_(self.log_decay, math.log(DECAY))
        nn.init.zeros_(self.weight)
        nn.init.normal_(self.weight[:, :-1], std=GAIN / math.sqrt(2 * self.in_features))

    @property
    def frequencies(self) -> Tensor:
        """Each channel's ω."""
        return self.bank()

    @property
    def decays(self) -> Tensor:
        """Each channel's γ. It remembers for a time of 1/γ."""
        return self.bank.spacing * self.log_decay.exp()

    def forward(self, x: Tensor, t: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map x (batch, time, in_features) to (batch, time, 2 * channels).

        Args:
            x: The observations. There may be any number of batch axes, or none.
            t: Their times, (batch, time) or (time,). They may repeat but not descend.
            mask: Boolean, (batch, time), and True where observed. Elsewhere the output is that of
                the last observation advanced to `t`, and `x` and `t` reach no other output. A
                time there that is earlier or not finite, as in padding, advances nothing.
        """
        t = torch.as_tensor(t, device=x.device)
        inputs.check_times(x, t)
        inputs.check_features(x, self.in_features)
        inputs.check_mask(x, mask)
        t = times.sample_times(t, mask, self.frequencies)
        with inputs.without_autocast(x.device):
            if is_traced() or x.ndim < 3 or not x.is_cpu:
                return self._scan(x, t, mask)
            rows = max(1, BLOCK // max(1, x.shape[1:-1].numel() * self.channels))
            if len(x) <= rows:
                return self._scan(x, t, mask)
            stamps = t.split(rows) if t.ndim > 1 and len(t) > 1 else repeat(t)
            masks = repeat(None) if mask is None else mask.split(rows)
            return torch.cat(list(map(self._scan, x.split(rows), stamps, masks)))

    def step(
        self,
        x: Tensor,
        dt: Tensor | float,
        state: ScanState | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, ScanState]:
        """Take one position. Returns the output that `forward` gives there, and the next state.

        Args:
            x: The observations, (batch, in_features).
            dt: The time since the previous step: a scalar or (batch,). The first is not used.
            state: What the previous step returned, or None to begin.
            mask: Boolean, (batch,), and True where observed.
        """
        rates = self._rates()
        dt = torch.as_tensor(dt, dtype=rates.dtype, device=x.device)
        inputs.check_features(x, self.in_features)
        inputs.check_intervals(x, dt)
        inputs.check_mask(x, mask)
        shape = (*x.shape[:-1], 2 * self.channels)
        state = ScanState(rates.new_zeros(shape), -math.inf) if state is None else state
        if not isinstance(state, ScanState) or state.waves.shape != shape:
            raise ValueError(
                f"state does not fit x of shape {tuple(x.shape)}. Pass the second result of the "
                f"previous step, None to begin, or ScanState(output) for an output shaped {shape}."
            )
        with inputs.without_autocast(x.device):
            idle = torch.as_tensor(state.idle, dtype=dt.dtype, device=x.device).expand(shape[:-1])
            elapsed = idle + (dt if mask is None else dt.where(mask | dt.isfinite(), 0))
            moving = ~idle.isneginf() if mask is None else ~idle.isneginf() & mask
            intervals = _forwards(elapsed.where(moving, 0))
            waves = state.waves.to(rates.dtype).unflatten(-1, (-1, 2))
            waves = recurrence.advance(rates, intervals, waves) + self._inputs(x, intervals, mask)
            state = ScanState(waves.flatten(-2), 0.0 if mask is None else elapsed.where(~mask, 0))
            return self._output(rates, waves, elapsed, mask), state

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.channels}"

    def _scan(self, x: Tensor, t: Tensor, mask: Tensor | None) -> Tensor:
        rates = self._rates()
        elapsed = _since_last_observation(t, mask).to(rates.dtype)
        intervals = _forwards(elapsed if mask is None else elapsed.where(mask, 0))
        waves = recurrence.accumulate(rates, intervals, self._inputs(x, intervals, mask))
        return self._output(rates, waves, elapsed, mask)

    def _rates(self) -> Tensor:
        return torch.stack([-self.decays, self.frequencies], 1)

    def _inputs(self, x: Tensor, intervals: Tensor, mask: Tensor | None) -> Tensor:
        """u. The logarithm keeps one long gap from swamping the state."""
        gaps = (intervals * self.bank.spacing * self.channels).log1p()
        affine = nn.functional.pad(x.to(gaps.dtype), (0, 1), value=1)
        if mask is not None:
            affine = affine.where(mask[..., None], 0)
        features = torch.cat([affine, affine * gaps[..., None]], -1)
        return (features @ self.weight.flatten(0, 1).to(gaps.dtype)).unflatten(-1, (-1, 2))

    def _output(self, rates: Tensor, waves: Tensor, elapsed: Tensor, mask: Tensor | None) -> Tensor:
        """A masked position holds the last observation's waves, which only its output advances."""
        if mask is not None:
            ahead = ~mask & elapsed.isfinite() & (elapsed > 0)
            waves = recurrence.advance(rates, elapsed.where(ahead, 0), waves)
        return waves.flatten(-2).to(self.weight.dtype)


def _since_last_observation(t: Tensor, mask: Tensor | None) -> Tensor:
    """The time since the last earlier observation, or 0 without one, in the precision of `t`."""
    if mask is None:
        return t.diff(prepend=t[..., :1])
    positions = torch.arange(t.shape[-1], device=t.device)
    latest = positions.where(mask, -1).cummax(-1).values
    previous = nn.functional.pad(latest, (1, 0), value=-1)[..., :-1]
    t = t.expand(mask.shape)
    return (t - t.gather(-1, previous.clamp(min=0))).where(previous >= 0, 0)


def _forwards(intervals: Tensor) -> Tensor:
    """Refuse negative intervals, over which waves would grow. Traced code gets NaN instead."""
    backwards = intervals < 0
    if not is_readable(backwards):
        return intervals.masked_fill(backwards, math.nan)
    if backwards.any():
        raise ValueError(
            f"Time runs backwards, by {-intervals[backwards].min().item():g} in one step. Sort "
            "each sequence by time, and mask any padding. To read a sequence from its end, pass "
            "x.flip(1) and -t.flip(-1)."
        )
    return intervals
