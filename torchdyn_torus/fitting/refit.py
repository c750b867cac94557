"""A last fit for short recordings, whose frequencies are only as right as the torus's shape.

Each recording slides along the torus to suit that shape, so modes that are left out bias ω: a spike
that would need more of them is stretched in time instead. Here the series is taken in warped
angles, in which it is smooth, and faint modes are held by priors that are learned from the data.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..geometry import fourier, spectral
from . import modes, outliers
from .model import Model
from .refine import STEPS, LinearFit, fit_coefficients, improve, refine, with_noise
from .samples import NOISE_FLOOR, Samples
from .uncertainty import Uncertainty
from .warp import Warp

# A round is one step and new priors. Modes may join for GROWING_ROUNDS rounds, and then for as long
# as a round lowers the noise by the log ratio PROGRESS.
GROWING_ROUNDS = 3
PROGRESS = 0.02
# Rounds after the last modes have joined, for the priors to settle.
SETTLING_ROUNDS = 2
# Significance level at which a mode joins: the chance that noise alone gives its amplitude.
LEVEL = 0.2
# A mode leaves when, in every channel, the data determines less than MIN_DETERMINED of its two
# coefficients.
MIN_DETERMINED = 0.15
# The ratio of a prior's precision to the likeliest one, which would take some noise for modes.
PRECISION_FACTOR = 1.7
# Cap on a prior's precision.
MAX_PRECISION = 1e9
# The factors by which the noise and the number of modes may grow when samples that were set aside
# are taken back.
MAX_NOISE_RATIO = 1.15
MAX_MODES_RATIO = 1.5
# The grid on which the series in the plain angles is taken, by dimension.
GRID = {1: 1024, 2: 96, 3: 32}


def refit(fit: LinearFit, kept: Tensor, samples: Samples, fixed: bool) -> tuple[LinearFit, Tensor]:
    """The fit with a warp and priors, and the samples that it then rests on.

    A fit without harmonics has no shape to get wrong, and one without a residual has it right.
    """
    model = fit.model
    if model.unit_modes.all() or (model.noise <= NOISE_FLOOR).all():
        return fit, kept
    best = _warped(model, samples[kept], fixed)
    # A spike that few recordings pass through can be set aside, and the cycle closed without it.
    if model.dim == 1 and (runs := outliers.runs(kept, samples)).any():
        wider = samples[kept | runs]
        other = _warped(refine(model, wider, fixed=fixed, steps=4 * STEPS).model, wider, fixed)
        quiet = (other.noise < MAX_NOISE_RATIO * best.noise).all()
        compact = len(other.wavevectors) < MAX_MODES_RATIO * len(best.wavevectors)
        best = other if quiet and compact else best
    kept = outliers.inliers(best, samples)
    return refine(best, samples[kept], fixed=fixed, steps=STEPS), kept


def unwarped(model: Model, samples: Samples) -> Model:
    """The same torus as a series in the plain angles, of the modes above their standard error."""
    if model.warp is None:
        return model
    sizes = [GRID[model.dim]] * model.dim
    values = model.at(fourier.grid(sizes)).unflatten(0, sizes)
    errors = model.noise * (4 / samples.weights.sum(0)).sqrt()
    wavevectors, coefficients = spectral.series(values, model.dim, errors)
    return Model(model.frequencies, model.phases, wavevectors, coefficients, model.noise)


def _warped(model: Model, samples: Samples, fixed: bool) -> Model:
    power = fourier.pairs(model.coefficients / model.noise).square().mean(1) + 2 / len(samples)
    prior = torch.nn.functional.pad(1 / power.repeat_interleave(2, 0), (0, 0, 1, 0))
    warp = Warp.by_arc_length(model.tangents, model.dim)
    model = _reweighted(fit_coefficients(replace(model, warp=warp, prior=prior), samples))
    for number in range(1, modes.ROUNDS):
        before, model = model.noise, _round(_grown(model, samples), samples, fixed)
        if number >= GROWING_ROUNDS and (before / model.noise).log().mean() < PROGRESS:
            break
    for _ in range(SETTLING_ROUNDS):
        model = _round(model, samples, fixed)
    return model


def _round(model: Model, samples: Samples, fixed: bool) -> Model:
    fit = with_noise(fit_coefficients(model, samples))
    variances = Uncertainty(fit, fixed).warp_variances
    model = _reweighted(improve(fit, fixed=fixed, steps=1))
    assert model.warp
    prior = _updated_prior(model.warp.coefficients, model.warp.prior, variances)[0]
    return replace(model, warp=replace(model.warp, prior=prior))


def _updated_prior(coefficients: Tensor, prior: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """MacKay's update of each mode's prior, and how many of its two coefficients the data fixes."""
    determined = (1 - prior * variances).unflatten(0, (-1, 2)).sum(1).clamp(min=1e-3)
    power = coefficients.square().unflatten(0, (-1, 2)).sum(1)
    precision = (PRECISION_FACTOR * determined / power).clamp(max=MAX_PRECISION)
    return precision.repeat_interleave(2, 0), determined


def _reweighted(fit: LinearFit) -> Model:
    """The model with new priors, and without the modes that they hold at zero."""
    model = fit.model
    assert model.prior is not None
    variances = torch.cholesky_inverse(fit.factor).diagonal(dim1=1, dim2=2).T
    coefficients = model.coefficients[1:] / model.noise
    prior, determined = _updated_prior(coefficients, model.prior[1:], variances[1:])
    alive = ((determined.amax(1) > MIN_DETERMINED) | model.unit_modes).nonzero().flatten()
    prior = torch.cat([model.prior[:1], prior])
    return replace(model.keeping(alive), prior=prior[fourier.columns(alive)])


def _grown(model: Model, samples: Samples) -> Model:
    """The model with the promising modes, each expected at the size that the residuals show."""
    assert model.prior is not None
    wavevectors, scores = modes.promising(model, samples, LEVEL, coloured_noise=True)
    prior = samples.weights.sum(0).clamp(min=1) / scores.clamp(min=0.5)
    prior = torch.cat([model.prior, prior.repeat_interleave(2, 0)])
    return replace(model.with_modes(wavevectors), prior=prior)
