"""A layer that solves for the amplitudes of learned waves in each sequence."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import fits, inputs, times
from .bank import Bank
from .fits import Prediction
from .ridge import Solution, ridge

# The first noise variance, as a share of the signal's. Training moves a logarithm slowly, so it
# starts amid the 0.01 to 0.15 that trained layers reach.
NOISE = 0.05
# The first exponent of a wave's power in its next prior variance: 1 takes the power as it is.
SHARPNESS = 1.0
# The share of a wave's power that at first counts for a channel one spacing away. A tone between
# two channels needs both, and without this the stronger would starve the other.
SPILL = 0.1
# Added to the noise for each sample. It bounds the condition number to what float32 can factor.
JITTER = 1e-5
# A power below this share of the variance counts as none, and so has a logarithm.
SILENCE = 1e-8


class Spectrum(NamedTuple):
    """Each feature of each sequence as offset + Σ amplitude · cos(ω (t − origin) + phase).

    Attributes:
        coefficients: Each wave's amplitude · (cos phase, sin phase), shaped (batch, features,
            channels, 2). Unlike phases they are smooth in the data, so give these to a network.
        offsets: (batch, features).
        frequencies: ω, (channels,).
        origin: The time at which the phases hold, (batch,).
    """

    coefficients: Tensor
    offsets: Tensor
    frequencies: Tensor
    origin: Tensor

    @property
    def amplitudes(self) -> Tensor:
        """(batch, features, channels)."""
        return fits.amplitudes(self.coefficients)

    @property
    def phases(self) -> Tensor:
        """(batch, features, channels), in [−π, π]."""
        return fits.phases(self.coefficients)

    def at(self, query: Tensor) -> Tensor:
        """The values at the times (batch, queries) or (queries,), as (batch, queries, features)."""
        elapsed = times.since(self.origin, query, self.frequencies)
        return fits.waves_at(elapsed, self.frequencies, self.coefficients, self.offsets)


class WaveRegression(nn.Module):
    r"""Fits waves of learned frequencies to each sequence, and evaluates them at other times.

    .. math:: \min_{c,\,m} \; \frac{1}{\sigma^2} \sum_i \Big(x_i - m - \operatorname{Re} \sum_n
        c_n e^{i \omega_n t_i}\Big)^2 + \sum_n \frac{|c_n|^2}{p_n}

    The prior variances p are learned. Each further round solves again with p reweighted by a
    learned power of the amplitudes found near each frequency, which leaves few waves. Features are
    fitted one by one, so the result follows each one's unit and origin.

    Args:
        channels: The number of waves. To fit any frequency over a time span T, it takes about
            `max_frequency` · T / 2.
        max_frequency: The frequencies start evenly spread up to this, in radians per unit of `t`.
        frequencies: Where the first channels start instead: numbers, a `Torus` or the result of
            `fit_torus`. A torus gives its frequencies and then its strongest other modes.
        rounds: How often the prior is reweighted. With 0 the layer is linear in `x`.
        device, dtype: Those of the parameters.
    """

    def __init__(
        self,
        channels: int,
        *,
        max_frequency: float | None = None,
        frequencies: Any = None,
        rounds: int = 3,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if rounds < 0:
            raise ValueError(f"rounds is {rounds}. Pass 0 or more.")
        self.channels, self.rounds = channels, rounds
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.bank = Bank(channels, max_frequency, frequencies, **factory)
        self.log_prior = nn.Parameter(torch.empty(channels, **factory))
        self.log_noise = nn.Parameter(torch.empty(rounds + 1, **factory))
        self.sharpness = nn.Parameter(torch.empty(rounds, **factory))
        self.persistence = nn.Parameter(torch.empty(rounds, **factory))
        self.log_focus = nn.Parameter(torch.empty(rounds, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start again. Nothing is random, and the layer is of use before any training."""
        nn.init.zeros_(self.bank.shift)
        nn.init.zeros_(self.log_prior)
        nn.init.constant_(self.log_noise, math.log(NOISE))
        nn.init.constant_(self.sharpness, SHARPNESS)
        nn.init.zeros_(self.persistence)
        nn.init.constant_(self.log_focus, math.log(-math.log(SPILL)))

    @property
    def frequencies(self) -> Tensor:
        """Each channel's ω."""
        return self.bank()

    def forward(self, x: Tensor, t: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map x (batch, time, features) to its fit at the query times, (batch, queries, features).

        Args:
            x: The observations. There may be any number of batch axes, or none.
            t: Their times in any order, (batch, time) or (time,).
            query: Times on the same clock, (batch, queries) or (queries,).
            mask: Boolean, (batch, time) or shaped like `x`, and True where observed. Whatever `x`
                and `t` hold elsewhere reaches no output or gradient, so `~x.isnan()` skips
                missing values. A feature with no observation gives 0.
        """
        spectrum = self.spectrum(x, t, mask)
        return spectrum.at(fits.queries(x, query)).to(self.log_prior.dtype)

    def predict(
        self, x: Tensor, t: Tensor, query: Tensor, mask: Tensor | None = None
    ) -> Prediction:
        """As `forward`, with each sequence's evidence."""
        spectrum, rounds = self._fit(x, t, mask, None)
        # The first prior knows nothing of sparsity, and the last has seen the samples. So one
        # evidence is too low and the other too high.
        with inputs.without_autocast(x.device):
            log_evidence = (rounds[0].log_evidence() + rounds[-1].log_evidence()).sum(-1) / 2
        values = spectrum.at(fits.queries(x, query))
        return Prediction(values.to(self.log_prior.dtype), log_evidence)

    def spectrum(
        self,
        x: Tensor,
        t: Tensor,
        mask: Tensor | None = None,
        *,
        origin: Tensor | float | None = None,
    ) -> Spectrum:
        """The fitted waves, which encode a sequence of any length in a fixed size.

        Args:
            x, t, mask: As in `forward`.
            origin: The time at which to give the phases, a scalar or (batch,). By default it is
                each sequence's first observed position.
        """
        return self._fit(x, t, mask, origin)[0]

    def extra_repr(self) -> str:
        return f"{self.channels}, rounds={self.rounds}"

    def _fit(
        self, x: Tensor, t: Tensor, mask: Tensor | None, origin: Tensor | float | None
    ) -> tuple[Spectrum, list[Solution]]:
        frequencies = self.frequencies
        seen = fits.observe(x, t, mask, origin, frequencies)
        with inputs.without_autocast(x.device):
            basis = fits.basis(seen.elapsed, frequencies)
            values, present = seen.values.to(basis.dtype), seen.mask.to(basis.dtype)
            count = present.sum(-1, keepdim=True).clamp(min=1)
            # Centring both sides solves for the offset, with no prior on it.
            (mean, variance), centre = fits.moments(values, present), present @ basis / count
            design = (basis[..., None, :, :] - centre[..., None, :]) * present[..., None]
            spread = fits.spread(variance)
            solve = ridge(design, (values - mean) * present / spread, count)
            rounds = self._sparse(solve, JITTER * count)
        waves = spread * rounds[-1].coefficients
        offsets = (mean[..., 0] - (waves * centre).sum(-1)).to(frequencies.dtype)
        coefficients = waves.unflatten(-1, (-1, 2)).to(frequencies.dtype)
        return Spectrum(coefficients, offsets, frequencies, seen.origin), rounds

    def _sparse(
        self, solve: Callable[[Tensor, Tensor], Solution], jitter: Tensor
    ) -> list[Solution]:
        """Solve, and solve again with the prior moved to where the last round found power."""
        positions = (self.frequencies / self.bank.spacing).to(jitter.dtype)
        distances = (positions[:, None] - positions).square()
        log_prior, noise = self.log_prior.to(jitter.dtype), self.log_noise.exp()
        boost = torch.zeros_like(log_prior)
        rounds = [solve(log_prior, noise[0] + jitter)]
        for index in range(self.rounds):
            spill = (-self.log_focus[index].exp() * distances).exp().repeat_interleave(2, 0)
            power = rounds[-1].coefficients.square() @ spill + SILENCE
            boost = self.persistence[index] * boost + self.sharpness[index] * power.log()
            rounds.append(solve(log_prior + boost, noise[index + 1] + jitter))
        return rounds
