"""Decides whether the best torus found really describes the data, and says why not."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor

from ..errors import NoTorusError
from ..geometry.torus import MAX_DIM
from . import features
from .locate import locate
from .model import Model
from .outliers import inliers
from .samples import NOISE_FLOOR, Samples
from .search import Candidate, Search

# Errors and sizes here are root mean squares, in units of each channel's spread.

# About how often noise alone may pass for an oscillation.
NOISE_LEVEL = 1e-4
# Maximum share of the held-out samples that may be set aside as outlying.
MAX_OUTLYING = 0.3
# A held-out error above NOTABLE_ERROR may be at most MAX_GROWTH times the residual of the fit. A
# forecast of a short recording starts from one noisy state, and so is allowed more.
NOTABLE_ERROR = {"short": 0.15, "long": 0.08}
MAX_GROWTH = {"short": 2.5, "long": 1.8}
# Where the motion is slow, a noisy state tells its phase poorly. So a forecast error passes if it
# is within MAX_OVER_EXPECTED times the error that the noise explains.
MAX_OVER_EXPECTED = 1.2
# The widest stretch of an angle, in radians, that the recordings may leave unvisited.
MAX_PHASE_GAP = 1.5
# The torus is compared with a baseline: kernel regression from a state to a later one. These are
# the widths of its Gaussian features, its ridge penalties, and the most pairs that it uses.
BASELINE_WIDTHS = (1.0, 3.0)
BASELINE_RIDGES = (1e-4, 1e-2)
BASELINE_PAIRS = 2000
# The baseline's horizons, as shares of half a cycle, or of half a recording if that is less.
BASELINE_LAGS = (1.0, 0.3)
# Motion off the torus counts once the baseline's mean square error is under BASELINE_SHARE of the
# torus's.
BASELINE_SHARE = 0.6
# The largest motion off a torus that is accepted, by kind of recording. A long one has shown that
# it keeps phase, so its amplitude may wander further.
MAX_DEPARTURE = {"short": 0.04, "long": 0.2}
# Half a recording leaves a torus free enough to pass for chaos. So the mean square error of a
# forecast from it may be at most MAX_EXCESS times that of independent noise, plus EXCESS_CONFIDENCE
# standard errors.
MAX_EXCESS = 1.2
EXCESS_CONFIDENCE = 3.5
# The forecast error that passes in any case: it is that of the modes left out of clean data.
NEGLIGIBLE = 0.005
# The share of a channel, or of its residual, that a line must explain for a trend to be blamed.
TREND = 0.4
# Significance level of the sign test that recordings start further from the torus than they end.
TRANSIENT_LEVEL = 1e-3


@dataclass(frozen=True)
class Evidence:
    """What the held-out data says of a torus.

    Attributes:
        error: The error of its forecasts.
        departure: The part of that error which a model of the state predicts.
    """

    error: float
    departure: float


class Selection(NamedTuple):
    """A torus that held-out data supports, and the search that it came from."""

    search: Search
    model: Model
    evidence: Evidence


def select(search: Search, candidate: Candidate, dim: int | None) -> Selection:
    """The candidate with its evidence, or a `NoTorusError` that gives the reason against it."""
    model, forecast, short = candidate.model, candidate.forecast, search.holdout.short
    embedded = model.embeds
    error = model.size(forecast.mean_squares(forecast.inlying))
    evidence = Evidence(error, _departure(search, model) if embedded else 0.0)
    reason = _rejection_reason(search, candidate, evidence)
    if reason is None and search.partial:
        reason = _rejection_reason_if_partial(search, candidate)
    elif reason is None and short and not embedded:
        reason = "the best torus crosses itself, as it does when fitted to chaos or decay."
    if reason is None and dim and (shown := _significant_angles(search, model)) < dim:
        reason = f"only {shown} of the {dim} frequencies show. Leave dim out."
    if reason is None:
        return Selection(search, model, evidence)
    if not short and _trend_share(model, search.subset) > TREND:
        reason = (
            "they have a trend, or a motion too slow to complete a cycle in them. Subtract the "
            "trend, or record for longer than the longest period."
        )
    if search.band.truncated:
        reason += (
            " The times span millions of their spacings, so only slow motion was searched for. "
            "Check for a stray time, or split the data into recordings at its long gaps."
        )
    if search.partial and not embedded and search.samples.values.any(0).sum() <= 2 * MAX_DIM:
        reason += (
            " If the system has more variables than x has channels, record for longer or add "
            "channels such as velocities."
        )
    raise NoTorusError(f"No torus describes these recordings: {reason}")


def _rejection_reason(search: Search, candidate: Candidate, evidence: Evidence) -> str | None:
    model, error, kind = candidate.model, evidence.error, search.holdout.kind
    if not model.dim or not search.beats(candidate, search.constant):
        return (
            "no oscillation forecasts the held-out data clearly better than its mean does. The "
            "data may be noise or chaos, hold too few cycles, or drift in frequency."
        )
    if search.frequencies is None and _widest_phase_gap(model, search.train) > MAX_PHASE_GAP:
        return (
            "the slowest motion is never seen to complete a cycle. Remove any trend, or record "
            "for longer than the longest period."
        )
    if not _is_significant(search, model, search.constant.model):
        return (
            "the best oscillation is no stronger than noise or a random drift would give in so "
            "few samples. Record for longer."
        )
    outlying = 1 - float(candidate.forecast.inlying.double().mean())
    if outlying > MAX_OUTLYING:
        return (
            f"{outlying:.0%} of the held-out samples lie far from the best torus. The recordings "
            "may come from several attractors; pass those of one."
        )
    if evidence.departure > MAX_DEPARTURE[kind]:
        return (
            f"the states move off the best torus in a predictable way, by {evidence.departure:.2g} "
            "of their spread. That happens with transients, chaos, decay and families of orbits. "
            "If the recordings settle on an oscillation, the regulariser can learn how they do."
        )
    unequal = model.size(_amplitude_variance(model, search.train[inliers(model, search.train)]))
    if unequal > MAX_DEPARTURE["long"]:
        return (
            f"the recordings differ in amplitude by {unequal:.2g} of their spread, as they do on "
            "a family of orbits. If their gains differ, scale each to the same size."
        )
    errors = candidate.forecast.errors
    residual, typical = model.size(model.noise**2), _typical_size(model, errors)
    worse = min(error, 2 * typical) > max(NOTABLE_ERROR[kind], MAX_GROWTH[kind] * residual)
    if worse and typical > MAX_OVER_EXPECTED * _expected_size(search, model):
        return (
            f"the best torus fits the data to {residual:.2g} of its spread, but forecasts held-out "
            f"data only to {error:.2g}. Its frequency or amplitude does not stay constant."
        )
    explained = float(model.power.sum())
    if _correlated_variance(errors, search.holdout.targets) > explained:
        return (
            "the best torus explains less of the held-out motion than it leaves. Remove any trend "
            "or slow drift; otherwise the data is probably chaotic."
        )
    return None


def _expected_size(search: Search, model: Model) -> float:
    """The typical error that noise gives a forecast from a noisy start, if there are starts."""
    if not search.holdout.short:
        return 0.0
    return _typical_size(model, search.holdout.expected_squares(model).sqrt().nan_to_num(0, 0))


def _typical_size(model: Model, errors: Tensor) -> float:
    return model.size(_trimmed_mse(errors).expand(errors.shape[1]))


def _rejection_reason_if_partial(search: Search, candidate: Candidate) -> str | None:
    """The reason, if any, against a torus that cannot be checked against single states."""
    model, forecast, targets = candidate.model, candidate.forecast, search.holdout.targets
    if search.frequencies is None and search.is_family(model):
        return (
            "two of the best frequencies are too close for recordings this short to tell them "
            "from one oscillation that decays, or that differs in size between recordings."
        )
    counted = forecast.inlying[:, None] & (targets.weights > 0).expand_as(targets.values)
    expected = search.holdout.expected_squares(model) * whiteness(model, search.train)
    excess = (forecast.errors**2 / expected).where(counted, torch.nan).nanmean(0)
    limits = MAX_EXCESS + EXCESS_CONFIDENCE * (2 / counted.sum(0)).sqrt()
    failed = (excess > limits) & (forecast.mean_squares(forecast.inlying) > NEGLIGIBLE**2)
    if failed.any():
        return (
            "forecasts of half a recording from its other half miss by "
            f"{excess[failed].max().sqrt():.2g} times what noise explains. That happens with "
            "transients, chaos, decay and families of orbits."
        )
    return None


def whiteness(model: Model, samples: Samples) -> Tensor:
    """The share of each channel's residual variance that looks like independent noise.

    The rest carries on from one sample to the next, or scales a recording's whole oscillation.
    """
    samples = samples[inliers(model, samples)]
    seen = (samples.weights > 0).expand_as(samples.values)
    residuals = model.residuals(samples) * samples.weights.sqrt()
    paired = (samples.recording_index.diff() == 0)[:, None] & seen[1:] & seen[:-1]
    jumps = (residuals.diff(dim=0).square() * paired).sum(0) / (2 * paired.sum(0))
    variance = residuals.square().sum(0) / seen.sum(0)
    white = jumps.minimum(variance - _amplitude_variance(model, samples))
    return (white / variance).nan_to_num(1).clamp(max=1)


def _amplitude_variance(model: Model, samples: Samples) -> Tensor:
    """Each channel's residual variance that is due to recordings of different amplitude."""
    roots, count = samples.weights.sqrt(), (samples.weights > 0).sum(0)
    residuals = model.residuals(samples) * roots
    waves = (model.at(model.angles(samples)) - model.coefficients[0]) * roots
    gains = samples.per_recording(waves * residuals) ** 2 / samples.per_recording(waves**2)
    total = residuals.square().sum(0)
    rest = (total - gains.nansum(0)) / (count - gains.isfinite().sum(0))
    return (total / count - rest).nan_to_num(0).clamp(min=0)


def transient(model: Model, samples: Samples) -> float:
    """How much further from the torus the recordings typically start than they end."""
    squares = model.residuals(samples).square().mean(1)
    third = 3 * samples.positions // samples.lengths[samples.recording_index]
    early, late = (
        samples.per_recording(squares * part) / samples.per_recording(part.double())
        for part in (third == 0, third == 2)
    )
    excess = (early - late)[~late.isnan()]
    chance = stats.binom.sf(int((excess > 0).sum()) - 1, len(excess), 0.5)
    return math.sqrt(max(0.0, float(excess.median()))) if chance < TRANSIENT_LEVEL else 0.0


def _trend_share(model: Model, samples: Samples) -> float:
    """The greatest share of a channel, or of its residual, that a line through time explains."""
    seen = (samples.weights > 0).expand_as(samples.values)
    times = samples.times[:, None].where(seen, torch.nan)
    signals = torch.stack([samples.values, model.residuals(samples)]).where(seen, torch.nan)
    times, signals = (part - part.nanmean(-2, keepdim=True) for part in (times, signals))
    shares = (times * signals).nansum(1) ** 2 / (times**2).nansum(0) / (signals**2).nansum(1)
    return float(shares.nan_to_num(0).max())


def _significant_angles(search: Search, model: Model) -> int:
    """How many of the angles stand out of the noise that the others leave."""
    if model.dim == 1 or search.frequencies is not None:
        return model.dim
    others = (model.keeping((axis == 0).nonzero().flatten()) for axis in model.wavevectors.T)
    return sum(_is_significant(search, model, null) for null in others)


def _is_significant(search: Search, model: Model, null: Model) -> bool:
    """A likelihood-ratio test against a null model with fewer angles.

    The noise may be white, or first-order autoregressive.
    """
    train = search.train[inliers(model, search.train)]
    following = train.recording_index.diff() == 0

    def innovations(option: Model) -> Tensor:
        residuals = option.residuals(train) * train.weights.sqrt()
        before, after = residuals[:-1][following], residuals[1:][following]
        slope = (before * after).sum(0) / before.square().sum(0)
        autocorrelation = slope.nan_to_num(0).clamp(min=0)
        return (after - autocorrelation * before).square().mean(0) + NOISE_FLOOR**2

    ratios = innovations(null) / innovations(model)
    evidence = float(following.sum() * ratios.log().sum()) / 2
    # Each free number gains about a half by chance, and each frequency is the best of many.
    angles = model.dim - int(null.wavevectors.any(0).sum())
    free = model.coefficients.numel() - null.coefficients[1:].numel()
    free += angles * (int((train.lengths > 0).sum()) - 1)
    return evidence > free / 2 + angles * math.log(search.band.size) - math.log(NOISE_LEVEL)


def _widest_phase_gap(model: Model, samples: Samples) -> float:
    """The widest stretch of any angle that no recording passes through."""
    theta = model.angles(samples)
    ends = samples.lengths.cumsum(0)[samples.lengths > 0]
    first, last = theta[samples.positions == 0], theta[ends - 1]
    starts, order = (first.minimum(last) % math.tau).sort(0)
    stops = starts + (last - first).abs().gather(0, order)
    reached = torch.cat([stops.amax(0, keepdim=True) - math.tau, stops[:-1]]).cummax(0).values
    return float((starts - reached).max())


def _correlated_variance(errors: Tensor, samples: Samples) -> float:
    """The variance that consecutive errors share, which leaves out white noise and spikes."""
    following = samples.recording_index.diff() == 0
    sums, differences = (errors[1:] + errors[:-1])[following], errors.diff(dim=0)[following]
    if not len(sums):
        return 0.0
    spread = sums.square().median(0).values - differences.square().median(0).values
    return float(spread.sum() / (4 * stats.chi2.median(1)))


def _departure(search: Search, model: Model) -> float:
    """The most by which the baseline beats the torus, each forecasting from one held-out state."""
    holdout = search.holdout
    train, held = features.complete(holdout.train), features.complete(holdout.held)
    if not len(train.gaps):
        return 0.0
    spacing = float(train.gaps.median())
    horizon = min(held.span / 2, math.pi / float(model.frequencies.abs().min()))
    steps = {max(1, round(share * horizon / spacing)) for share in BASELINE_LAGS}
    return max(_baseline_advantage(model, train, held, spacing * count) for count in steps)


def _baseline_advantage(model: Model, train: Samples, held: Samples, lag: float) -> float:
    """By how much kernel regression forecasts better than the torus, or 0 if not clearly."""
    (x, y, guess), (held_x, held_y, held_guess) = (
        _forecasts(model, part, lag) for part in (train, held)
    )
    if min(len(x), len(held_x)) < 8:
        return 0.0
    # The baseline may forecast afresh, or correct the torus.
    targets = torch.cat([y, y - guess], 1)
    torus_mse = baseline_mse = float(_trimmed_mse(held_y - held_guess))
    for width in BASELINE_WIDTHS:
        lift = features.GaussianFeatures.over(x, width)
        weights, inputs = lift(x).T @ targets / len(x), lift(held_x)
        variances = lift.mixing.square().sum(0).reciprocal()[:, None]
        for ridge in BASELINE_RIDGES:
            fresh, correction = (inputs @ (weights / (1 + ridge**2 / variances))).chunk(2, 1)
            errors = (held_y - fresh, held_y - held_guess - correction)
            baseline_mse = min(baseline_mse, *(float(_trimmed_mse(error)) for error in errors))
    return math.sqrt(torus_mse - baseline_mse) if baseline_mse < BASELINE_SHARE * torus_mse else 0.0


def _forecasts(model: Model, whole: Samples, lag: float) -> tuple[Tensor, Tensor, Tensor]:
    """States, the states a lag later, and the torus's forecast of those."""
    starts, later = features.lagged(whole, lag)
    stride = max(1, -(-len(starts) // BASELINE_PAIRS))
    starts, later = starts[torch.arange(0, len(starts), stride)], later[::stride]
    if not len(starts):
        return later, later, later
    count = len(starts)
    one_each = torch.arange(count)
    starts = replace(starts, times=0 * starts.times, recording_index=one_each, count=count)
    model = locate(replace(model, phases=later.new_zeros(count, model.dim)), starts)
    return starts.values, later, model.at(model.phases + lag * model.frequencies)


def _trimmed_mse(errors: Tensor) -> Tensor:
    """The mean square error without its worst quarter, which outliers may account for."""
    squares = errors.square().mean(1).sort().values
    return squares[: len(squares) - len(squares) // 4].mean()
