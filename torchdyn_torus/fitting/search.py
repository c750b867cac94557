"""Builds a torus one angle at a time, for as long as its held-out forecasts improve."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from ..geometry import fourier
from ..geometry.torus import MAX_DIM
from . import lattice, modes, periodogram, seeds
from .holdout import MIN_RECORDINGS, Forecast, Holdout
from .locate import relocate
from .model import Model
from .outliers import inliers
from .refine import STEPS, LinearFit, fit_coefficients, refine
from .samples import NOISE_FLOOR, Samples
from .uncertainty import Uncertainty

# Caps on the data that the search runs on. The final refinement uses all the data.
MAX_RECORDINGS = 256
MAX_SAMPLES = 12_000
# Standard errors by which a further angle must lower the held-out mean square error.
CONFIDENCE = 2.5
# A further angle must also matter, by removing SHARE_OF_ERROR of the error that is left or
# SHARE_OF_VARIANCE of the data's whole variance: real recordings hold any number of faint lines.
SHARE_OF_ERROR = 0.5
SHARE_OF_VARIANCE = 0.01
# The factor of fall in mean square error that counts whatever its standard error. Rare pulses are
# too few to reach CONFIDENCE.
DECISIVE = 20
# The forecast error, in units of NOISE_FLOOR, under which the search ends.
EXACT = 1.5
# The least fall in the log of the held-out error for which modes go on being added.
PROGRESS = 0.01
# The residual, as a share of the spread, above which short recordings may need two more angles
# before they forecast.
UNEXPLAINED = 0.3
# The modulus of the mean of e^{ik·θ} over the recordings, above which k·θ counts as the same in all
# of them.
LOCKED = 0.7
# Standard errors by which k·ω must differ from zero for the angles to slip, and not be locked.
SLIP_CONFIDENCE = 3.5
# Any two frequencies are near some ratio such as 5:8. So a relation other than 1:n, of an order
# above SIMPLE_RATIO (that of 2:3), must forecast better, or hold so closely that its probability by
# chance is under COINCIDENCE.
SIMPLE_RATIO = 5
COINCIDENCE = 0.01
# The share of the power in one tone for each angle, under which the spectrum is a comb, as a
# pulse's is. A comb's relations are exempt from the test of COINCIDENCE.
TONAL = 0.8
# Radians that two tones in shared channels must drift apart in a recording to count as two.
SLOWEST_BEAT = 1.0
# A ratio of a torus's variance to the recordings' that no torus reaches if they cover it.
MAX_VARIANCE_RATIO = 4.0


@dataclass(frozen=True)
class Candidate:
    """A model of the training samples, and its forecast of the others."""

    model: Model
    forecast: Forecast

    @property
    def exact(self) -> bool:
        """Whether it forecasts every sample so well that nothing else could count as better."""
        return bool((self.forecast.errors.square().mean(0) < (EXACT * NOISE_FLOOR) ** 2).all())


@dataclass(frozen=True)
class Search:
    """One search for a torus.

    Attributes:
        frequencies: The frequencies to hold fixed, if any.
        subset: The recordings that the search runs on, numbered among themselves.
        strongest: The frequency of the subset's highest peak, or infinity if the recordings are too
            few to be held out whole.
        partial: Whether the channels may show only part of the state.
    """

    samples: Samples
    frequencies: Tensor | None
    subset: Samples
    band: periodogram.Band
    strongest: float
    partial: bool = False

    @classmethod
    def over(cls, samples: Samples, frequencies: Tensor | None) -> "Search":
        stride = _stride(samples)
        subset = samples[samples.recording_index % stride == 0]
        count = -(-samples.count // stride)
        subset = replace(subset, recording_index=subset.recording_index // stride, count=count)
        band, strongest = periodogram.Band.of(subset), math.inf
        if samples.count >= MIN_RECORDINGS:
            power = band.power(periodogram.prepared(subset.values, subset), subset)
            strongest = band.step * int(power.argmax())
        return cls(samples, frequencies, subset, band, strongest)

    @cached_property
    def holdout(self) -> Holdout:
        return Holdout.split(self.subset, self.strongest, self.partial)

    @cached_property
    def train(self) -> Samples:
        return self.holdout.train.thinned(MAX_SAMPLES)

    @cached_property
    def constant(self) -> Candidate:
        """The model with no angle, which any torus must beat."""
        mean = Model.constant(self.subset)
        for _ in range(2):
            mean = fit_coefficients(mean, self.train[inliers(mean, self.train)]).model
        return self._scored(mean)

    def run(self, dim: int | None) -> Candidate:
        """The best torus of this dimension, or of the dimension that the forecasts support."""
        best = latest = self.constant
        fresh = self._fresh_starts()
        # A locked angle refines the basis instead of adding to it, and takes a turn too.
        for _ in range(2 * MAX_DIM):
            if latest.model.dim == (dim or MAX_DIM) or (dim is None and best.exact):
                break
            starts = [*chain(*fresh[latest.model.dim : latest.model.dim + 1])]
            starts += seeds.spectral(latest.model, self.train, self.band, self.frequencies)
            if not starts:
                break
            grown = self._best(map(self._grow, starts))
            reduced = self._lock(grown)
            if reduced is not grown and not self.beats(reduced, latest):
                if dim is None:
                    break
                reduced = grown
            better = bool(dim) or not best.model.dim or self.beats(reduced, best)
            if not better and reduced.model.dim > best.model.dim and self._explained(best):
                break
            if dim is None and self.is_family(reduced.model):
                break
            latest = reduced
            best = latest if better else best
        return best

    def for_all_recordings(self, model: Model) -> Model:
        """A model of the search, with phases for all the recordings."""
        stride, count = _stride(self.samples), self.samples.count
        if count == 1:
            return model
        model = replace(model, phases=model.phases.repeat_interleave(stride, 0)[:count])
        recording_index = self.train.recording_index * stride
        fitted = replace(self.train, recording_index=recording_index, count=count)
        return relocate(model, self.samples, fitted)

    def finish(self, model: Model) -> tuple[LinearFit, Tensor]:
        """Fit a model with every recording's phases to all samples. Returns it and its inliers."""
        samples = self.samples
        size = len(model.wavevectors)
        for _ in range(modes.ROUNDS):
            inlying, before = samples[inliers(model, samples)], model.wavevectors
            model = self._pruned(model, inlying, 4 * STEPS)
            if not self.holdout.short and len(samples) < 2 * len(self.train):
                break
            model = model.with_modes(modes.proposals(model, inlying, coloured_noise=True))
            if len(model.wavevectors) <= size:
                break
            size = len(model.wavevectors)
            model = fit_coefficients(model, inlying).model
        if not torch.equal(model.wavevectors, before):
            model = self._pruned(model, inlying, STEPS)
        model = model if self.frequencies is not None else lattice.canonical(model)
        kept = inliers(model, samples)
        return self._refine(model, samples[kept], 4 * STEPS), kept

    def beats(self, first: Candidate, second: Candidate) -> bool:
        """Whether the first forecasts clearly better than the second."""
        gain, error = first.forecast.gain_over(second.forecast, self.holdout.blocks)
        kept = first.forecast.comparable(second.forecast)
        removed = second.forecast.mean_squares(kept) - first.forecast.mean_squares(kept)
        matters = gain > -math.log(1 - SHARE_OF_ERROR) or removed.mean() > SHARE_OF_VARIANCE
        return gain > min(CONFIDENCE * error, math.log(DECISIVE)) and bool(matters)

    def _fresh_starts(self) -> list[list[Model]]:
        """Starts of 1, 2, ... angles that owe nothing to the search so far."""
        mean = self.constant.model
        if self.partial and self.frequencies is None:
            return seeds.tones(mean, self.train, self.band)
        if self.partial or self.samples.count == 1:
            return []
        return seeds.geometric(mean, self.holdout.train, self.train, self.frequencies)

    def _explained(self, candidate: Candidate) -> bool:
        """Whether the search can end at this torus, once a further angle has not helped."""
        return self.beats(candidate, self.constant) and (
            not self.holdout.short or bool(candidate.model.noise.median() < UNEXPLAINED)
        )

    def _scored(self, model: Model) -> Candidate:
        return Candidate(model, self.holdout.forecast(model))

    def _best(self, candidates: Iterator[Candidate]) -> Candidate:
        best = next(candidates)
        while not best.exact and (other := next(candidates, None)):
            gain = other.forecast.gain_over(best.forecast, self.holdout.blocks)[0]
            # Pieces that are joined wrongly can forecast as well, on a cycle with a loop in it.
            looped = self.holdout.short and best.model.dim == 1 and not self.partial
            if gain > 0 and not (looped and best.model.embeds and not other.model.embeds):
                best = other
        return best

    def _refine(self, model: Model, samples: Samples, steps: int) -> LinearFit:
        return refine(model, samples, fixed=self.frequencies is not None, steps=steps)

    def _pruned(self, model: Model, samples: Samples, steps: int) -> Model:
        return modes.pruned(self._refine(model, samples, steps))

    def _grow(self, model: Model) -> Candidate:
        """Add modes in rounds, until none stands out or the forecast no longer gains."""
        best, stale, seen = None, 0, set()
        for _ in range(modes.ROUNDS):
            train = self.train[inliers(model, self.train)]
            model = self._pruned(model, train, STEPS)
            if self.samples.count > 1:
                model = relocate(model, self.train, self.train)
            latest, stale = self._scored(model), stale + 1
            if best is None:
                best, stale = latest, 0
            else:
                gain, error = latest.forecast.gain_over(best.forecast, self.holdout.blocks)
                best = latest if gain > -PROGRESS else best
                stale = 0 if gain > max(min(error, 10 * PROGRESS), PROGRESS) else stale
            signature = frozenset(map(tuple, model.wavevectors.tolist()))
            if stale == 2 or signature in seen:
                break
            seen.add(signature)
            model = model.with_modes(modes.proposals(model, train))
        assert best is not None
        return best

    def _lock(self, candidate: Candidate) -> Candidate:
        """The torus of one dimension less, if a relation k·ω = 0 holds and forecasts as well."""
        if self.frequencies is not None:
            return candidate
        model = candidate.model
        present = self.train.lengths > 0
        for relation in lattice.relations(model, math.pi / self.train.span):
            # Locked angles also keep the same difference in every recording.
            agreement = torch.exp(1j * (model.phases[present] @ relation.double())).mean().abs()
            if agreement > LOCKED:
                smaller = fit_coefficients(lattice.locked(model, relation), self.train).model
                reduced = self._grow(smaller)
                apart = self.beats(candidate, reduced) or self._slips(candidate, reduced, relation)
                return candidate if apart else reduced
        return candidate

    def _slips(self, free: Candidate, locked: Candidate, relation: Tensor) -> bool:
        """Whether k·ω is more likely small than zero, where no other recordings can tell."""
        if self.holdout.short:
            return False
        train = self.train[inliers(free.model, self.train)]
        fit = self._refine(free.model, train, STEPS)
        frequency_errors = Uncertainty(fit, False).frequency_errors
        slack = SLIP_CONFIDENCE * float((relation * frequency_errors).norm())
        omega, orders = fit.model.frequencies, relation[relation != 0].abs()
        gain, error = locked.forecast.gain_over(free.forecast, self.holdout.blocks)
        if (relation.double() @ omega).abs() > slack:
            return gain < 0
        # Near zero, the k·ω of orders up to n lie about 2ω/n apart.
        chance = slack * orders.sum() / omega.abs().mean()
        simple = orders.min() == 1 or orders.sum() <= SIMPLE_RATIO
        powers = fourier.pairs(fit.model.coefficients).square().sum((1, 2))
        comb = powers.topk(len(omega)).values.sum() < TONAL * powers.sum()
        return bool(not (simple or comb) and chance > COINCIDENCE and gain < CONFIDENCE * error)

    def is_family(self, model: Model) -> bool:
        """Whether an angle merely stands in for the amplitude of another.

        Two tones too close to tell apart add up to one whose size differs between recordings, or
        drifts in one. That fits any decay or family of cycles. Two real oscillators at such
        frequencies differ from it by having channels of their own.
        """
        turn = SLOWEST_BEAT if self.partial else math.pi
        close = lattice.relations(model, turn / self.train.span).abs().sum(1) <= 2
        # Such tones can also be huge, and cancel at the few phases that the recordings visit.
        inflated = model.power.sum() > MAX_VARIANCE_RATIO * self.train.values.var(0).sum()
        return bool(close.any()) and (bool(inflated) or not model.embeds)


def _stride(samples: Samples) -> int:
    """The n for which the search takes every n-th recording."""
    return -(-samples.count // MAX_RECORDINGS)
