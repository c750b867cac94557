"""A layer that finds each sequence's own period."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import candidates, fits, inputs, ridge, times
from .candidates import Priors, Samples
from .fits import Observations, Prediction
from .search import search

# The first hypotheses are each pair of these. A harmonic's variance falls as this power of its
# order: as for a waveform that jumps, and for one that is nearly a sine.
ROLL_OFFS = (2.0, 7.0)
# The spread of the radians that a drift adds at the ends of the span: about as many as the search
# can follow, and next to none.
DRIFTS = (2.0, 0.03)
# The first guess of the noise, as a share of the variance, and how many samples it is worth.
NOISE = (0.01, 1.0)
# The knots of the learned prior over the fundamental.
KNOTS = 16
# How often the mean and variance are weighted again by known errors, which frees them of outliers.
REWEIGHTINGS = 3


class Harmonics(NamedTuple):
    """Each feature of each sequence as offset + Σ amplitude · cos(h · advance(t) + phase).

    Attributes:
        coefficients: Each harmonic's amplitude · (cos phase, sin phase), shaped (batch, features,
            harmonics, 2).
        offsets: (batch, features).
        fundamental: The frequency at the middle of the span, which is its mean there, (batch,).
        drift: The fundamental's change per unit of time, (batch,).
        middle: The time from the origin to the middle of the span, (batch,).
        origin: The time at which the phases hold, (batch,).
    """

    coefficients: Tensor
    offsets: Tensor
    fundamental: Tensor
    drift: Tensor
    middle: Tensor
    origin: Tensor

    @property
    def amplitudes(self) -> Tensor:
        """(batch, features, harmonics)."""
        return fits.amplitudes(self.coefficients)

    @property
    def phases(self) -> Tensor:
        """(batch, features, harmonics), in [−π, π]."""
        return fits.phases(self.coefficients)

    @property
    def phase(self) -> Tensor:
        """Where in its cycle each sequence is: the phase of its first feature's first harmonic."""
        return self.phases[..., 0, 0]

    @property
    def waveform(self) -> Tensor:
        """The coefficients at a `phase` of 0, which no shift in time changes."""
        return _turned(self.coefficients, -self.phase)

    def advance(self, query: Tensor) -> Tensor:
        """The radians that the fundamental turns from the origin to the times, (batch, queries)."""
        elapsed = times.since(self.origin, query, self.fundamental[..., None])
        bend = self.drift[..., None] * (elapsed / 2 - self.middle[..., None])
        return elapsed * (self.fundamental[..., None] + bend)

    def at(self, query: Tensor) -> Tensor:
        """The values at the times (batch, queries) or (queries,), as (batch, queries, features)."""
        orders = candidates.orders(self.coefficients.shape[-2], self.fundamental)
        return fits.waves_at(self.advance(query), orders, self.coefficients, self.offsets)


class _Fit(NamedTuple):
    """Each sequence's finalists, with coefficients in the units of `x`.

    Their θ is that of `candidates`, for the time u = (t − origin − middle) / half_span.
    """

    phase: Tensor
    coefficients: Tensor
    log_evidence: Tensor
    middle: Tensor
    half_span: Tensor
    origin: Tensor


class WaveComb(nn.Module):
    r"""Fits harmonics of a fundamental that it finds in each sequence, and evaluates them.

    .. math:: x(t) = m + \operatorname{Re} \sum_{h=1}^H c_h e^{i h \varphi(t)},
        \qquad \varphi(t) = \omega t + \dot\omega t^2 / 2

    All the features of a sequence share φ. The layer searches the whole band for ω, refines the
    best candidates, and averages their predictions by their evidence. It works untrained. Training
    fits its priors of the fundamental, the drift, the harmonics and the noise to your sequences.

    Args:
        harmonics: H. About 4 suit a smooth waveform, and narrow pulses need more.
        max_frequency: The highest fundamental, in radians per unit of `t`. Its harmonics may lie
            higher. One sequence may span up to 2²⁰ cycles of the band.
        min_frequency: The lowest fundamental.
        device, dtype: Those of the parameters.
    """

    band: Tensor

    def __init__(
        self,
        harmonics: int,
        *,
        max_frequency: float,
        min_frequency: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if harmonics < 1:
            raise ValueError(f"harmonics is {harmonics}. Pass at least 1.")
        if not 0 <= min_frequency < max_frequency < math.inf:
            raise ValueError(
                f"The band is from {min_frequency} to {max_frequency}. Pass a positive number as "
                "max_frequency, and as min_frequency a smaller one or 0."
            )
        self.harmonics = harmonics
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        hypotheses = len(ROLL_OFFS) * len(DRIFTS)
        band = [float(min_frequency), float(max_frequency)]
        self.register_buffer("band", torch.tensor(band, **factory))
        self.log_prior = nn.Parameter(torch.empty(hypotheses, harmonics, **factory))
        self.log_drift = nn.Parameter(torch.empty(hypotheses, **factory))
        self.log_weights = nn.Parameter(torch.empty(hypotheses, **factory))
        self.log_density = nn.Parameter(torch.empty(KNOTS, **factory))
        self.log_noise = nn.Parameter(torch.empty(2, **factory))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start again. Nothing is random."""
        roll_offs, drifts = torch.cartesian_prod(torch.tensor(ROLL_OFFS), torch.tensor(DRIFTS)).T
        logits = -roll_offs[:, None] * candidates.orders(self.harmonics, roll_offs).log()
        self.log_prior.copy_(logits.log_softmax(1))
        self.log_drift.copy_(2 * drifts.log())
        self.log_noise.copy_(torch.tensor(NOISE).log())
        nn.init.zeros_(self.log_weights)
        nn.init.zeros_(self.log_density)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        query: Tensor,
        mask: Tensor | None = None,
        *,
        sigma: Tensor | float | None = None,
    ) -> Tensor:
        """Map x (batch, time, features) to its fit at the query times, (batch, queries, features).

        Args:
            x, t, query, mask: As for `WaveRegression`.
            sigma: Each observation's known standard error: a scalar, (batch, time) or shaped like
                `x`. The layer adds the further noise that it finds in each feature.
        """
        return self.predict(x, t, query, mask, sigma=sigma).values

    def predict(
        self,
        x: Tensor,
        t: Tensor,
        query: Tensor,
        mask: Tensor | None = None,
        *,
        sigma: Tensor | float | None = None,
    ) -> Prediction:
        """As `forward`, with each sequence's evidence."""
        with inputs.without_autocast(x.device):
            fit = self._fit(x, t, mask, sigma, None)
            elapsed = times.since(fit.origin, fits.queries(x, query), self.band)
            scaled = (elapsed.to(fit.phase.dtype) - fit.middle) / fit.half_span
            basis = candidates.basis(candidates.angles(fit.phase, scaled), self.harmonics)
            weights = fit.log_evidence.softmax(-1)[..., None, None]
            values = (weights * fit.coefficients @ basis).sum(-3).mT
        return Prediction(values.to(self.log_prior.dtype), fit.log_evidence.logsumexp(-1))

    def fundamental(
        self,
        x: Tensor,
        t: Tensor,
        mask: Tensor | None = None,
        *,
        sigma: Tensor | float | None = None,
    ) -> Tensor:
        """Each sequence's likeliest frequency, (batch,), in radians per unit of `t`."""
        return self.spectrum(x, t, mask, sigma=sigma).fundamental

    def spectrum(
        self,
        x: Tensor,
        t: Tensor,
        mask: Tensor | None = None,
        *,
        sigma: Tensor | float | None = None,
        origin: Tensor | float | None = None,
    ) -> Harmonics:
        """The likeliest fit, which encodes a sequence of any length in a fixed size.

        Args:
            x, t, mask, sigma: As in `forward`.
            origin: The time at which to give the phases, a scalar or (batch,). By default it is
                each sequence's first observed position.
        """
        with inputs.without_autocast(x.device):
            fit = self._fit(x, t, mask, sigma, origin)
        best = fit.log_evidence.argmax(-1, keepdim=True)[..., None]
        phase = fit.phase.take_along_dim(best, -2)
        columns = fit.coefficients.take_along_dim(best[..., None], -3)[..., 0, :, :]
        offsets, cosines, sines = columns.split([1, self.harmonics, self.harmonics], -1)
        at_origin = candidates.angles(phase, -fit.middle / fit.half_span)[..., 0, 0]
        coefficients = _turned(torch.stack([cosines, -sines], -1), at_origin)
        rate, bend = phase[..., 0, :].unbind(-1)
        half_span = fit.half_span[..., 0]
        timing = rate / half_span, 2 * bend / half_span.square(), fit.middle[..., 0]
        # Over a long span a frequency needs all the digits that the times have.
        work = torch.promote_types(self.log_prior.dtype, torch.float32)
        fine = fit.origin.dtype if fit.origin.is_floating_point() else phase.dtype
        fundamental, drift, middle = (v.to(torch.promote_types(work, fine)) for v in timing)
        return Harmonics(
            coefficients.to(work), offsets[..., 0].to(work), fundamental, drift, middle, fit.origin
        )

    def extra_repr(self) -> str:
        return f"{self.harmonics}"

    def _fit(
        self,
        x: Tensor,
        t: Tensor,
        mask: Tensor | None,
        sigma: Tensor | float | None,
        origin: Tensor | float | None,
    ) -> _Fit:
        seen, dtype = fits.observe(x, t, mask, origin, self.band), ridge.widest(x.device)
        band, elapsed, observed = self.band.to(dtype), seen.elapsed.to(dtype), seen.mask.any(-2)
        earliest, latest = times.extent(elapsed, observed)
        middle, half_span = (earliest + latest) / 2, (latest - earliest) / 2
        half_span = half_span.where(half_span != 0, 1 / band[1])
        scaled = ((elapsed - middle) / half_span).where(observed, 0)

        # Contiguous, since Inductor fixes the strides of a transposed view to the first length.
        parts = seen.values, seen.mask, _variances(x, sigma, seen, dtype)
        values, present, errors = (part.to(dtype).contiguous() for part in parts)
        mean, variance = _moments(values, present, errors, 0 if sigma is None else REWEIGHTINGS)
        # A constant feature says nothing of the period.
        present, spread = present * (variance != 0), fits.spread(variance)
        batch = x.shape[:-2]
        samples = Samples(
            scaled.expand(*batch, -1),
            (values - mean) / spread * present,
            present,
            errors / spread.square(),
            (band * half_span).expand(*batch, 2),
        )

        priors = self._priors(dtype)
        found, distinct = search(samples, priors)
        found = candidates.step(samples, priors, found).improved
        columns, log_evidence, _ = candidates.step(samples, priors, found)
        offsets = nn.functional.pad(mean, (0, 2 * self.harmonics))
        columns = columns * spread[..., None, :, :] + offsets[..., None, :, :]
        log_evidence = log_evidence.where(distinct, -math.inf)
        return _Fit(found.phase, columns, log_evidence, middle, half_span, seen.origin)

    def _priors(self, dtype: torch.dtype) -> Priors:
        return Priors(
            self.log_prior.to(dtype).exp(),
            self.log_drift.to(dtype).exp(),
            self.log_weights.to(dtype).log_softmax(0),
            self.log_density.to(dtype).log_softmax(0) + math.log(KNOTS),
            self.log_noise.to(dtype).exp(),
        )


def _variances(
    x: Tensor, sigma: Tensor | float | None, seen: Observations, dtype: torch.dtype
) -> Tensor:
    """σ², shaped like the observed values."""
    sigma = torch.as_tensor(0.0 if sigma is None else sigma, dtype=dtype, device=x.device)
    if sigma.ndim and sigma.shape not in (x.shape[:-1], x.shape):
        raise ValueError(
            f"sigma has shape {tuple(sigma.shape)} but x has shape {tuple(x.shape)}. Pass a "
            f"scalar, or errors of shape {tuple(x.shape[:-1])} or {tuple(x.shape)}."
        )
    sigma = sigma if sigma.ndim == x.ndim else sigma[..., None]
    return sigma.expand(x.shape).mT.where(seen.mask, 0).square()


def _moments(values: Tensor, present: Tensor, errors: Tensor, rounds: int) -> tuple[Tensor, Tensor]:
    """The mean and variance, in which a value counts for less as its error passes their spread."""
    mean, variance = fits.moments(values, present)
    for _ in range(rounds):
        mean, variance = fits.moments(values, present / (1 + errors / fits.spread(variance) ** 2))
    return mean, variance


def _turned(coefficients: Tensor, angle: Tensor) -> Tensor:
    """The coefficients (..., features, harmonics, 2) once the fundamental has turned by `angle`."""
    turns = angle[..., None, None] * candidates.orders(coefficients.shape[-2], angle)
    (real, imaginary), cosine, sine = coefficients.unbind(-1), turns.cos(), turns.sin()
    return torch.stack([real * cosine - imaginary * sine, real * sine + imaginary * cosine], -1)
