"""Starting models for the search, each with one angle more than the model before it."""

import torch
from torch import Tensor

from ..geometry import fourier
from ..geometry.torus import MAX_DIM
from . import features, koopman, modes, periodogram
from .locate import relocate
from .model import Model
from .outliers import inliers
from .refine import STEPS, fit_coefficients, refine, with_noise
from .samples import Samples

# Peaks tried for each new angle: the highest may be an alias of the true one.
PEAKS = 3
# Samples on which Koopman angles are ranked.
RANKING_SAMPLES = 3000
# The relative difference within which a Koopman angle's frequency can stand for a given one.
MATCH = 0.2
# The highest order of the modes that are taken out before the next angle is chosen.
LOW_ORDER = 3


def spectral(
    model: Model, train: Samples, band: periodogram.Band, given: Tensor | None
) -> list[Model]:
    """The model with an angle from the spectrum of its residual, if that has a peak."""
    signal = periodogram.prepared(model.residuals(train), train)
    peaks = band.peaks(signal, train, PEAKS) if given is None else [float(given[model.dim])]
    options = [model.with_angle(f, periodogram.phases_at(f, signal, train)) for f in peaks]
    if not options:
        return []
    # The options are compared on the same samples, or the one that sets most aside would win.
    train = train[torch.stack([inliers(option, train) for option in options]).any(0)]
    models = [refine(m, train, fixed=given is not None, steps=STEPS).model for m in options]
    return [min(models, key=lambda option: float(option.noise.log().sum()))]


def tones(constant: Model, train: Samples, band: periodogram.Band) -> list[list[Model]]:
    """Models of the 1, 2, ... strongest tones, each removed with a free size in every recording.

    `spectral` lets a harmonic of one angle take over another angle that is near it in frequency.
    These starts have all their angles before they have any harmonic.
    """
    signal = periodogram.prepared(constant.residuals(train), train)
    model, found = constant, []
    for _ in range(MAX_DIM):
        if not (peaks := band.peaks(signal, train, 1)):
            break
        model = model.with_angle(peaks[0], periodogram.phases_at(peaks[0], signal, train))
        signal = periodogram.without_tone(peaks[0], signal, train)
        # With one angle, `spectral` gives the same start.
        found.append([fit_coefficients(model, train).model] if model.dim > 1 else [])
    return found


def geometric(
    constant: Model, unthinned: Samples, train: Samples, given: Tensor | None
) -> list[list[Model]]:
    """Models of 1, 2, ... Koopman angles, each the one that explains most of what is left.

    Each comes bare, and with the modes that its phases support as they are. Refining good phases
    against too few modes can tear a spiky cycle open, while poor phases must be refined before
    modes take up their errors.
    """
    whole = features.without_strays(features.complete(unthinned))
    angles, whole = koopman.angles(whole), whole.thinned(RANKING_SAMPLES)
    model, found = constant, []
    for axis in range(MAX_DIM if given is None else len(given)):
        options = angles
        if given is not None:
            frequency = float(given[axis])
            options = [(frequency, p) for f, p in angles if abs(f / frequency - 1) < MATCH]
        if not options:
            break
        # Harmonics and combinations of the angles so far must not pass for new ones.
        base = with_noise(fit_coefficients(_with_low_modes(model), whole)).model
        misfits = [fit_coefficients(base.with_angle(*o), whole).squares.sum() for o in options]
        model = model.with_angle(*options[int(torch.stack(misfits).argmin())])
        bare = fit_coefficients(model, whole).model
        shaped, kept = _with_supported_modes(bare, whole)
        found.append([relocate(bare, train, whole), relocate(shaped, train, kept)])
    return found


def _with_supported_modes(model: Model, samples: Samples) -> tuple[Model, Samples]:
    for _ in range(modes.ROUNDS):
        size = len(model.wavevectors)
        model = modes.pruned(with_noise(fit_coefficients(model, samples)))
        model = model.with_modes(modes.proposals(model, samples))
        if len(model.wavevectors) <= size:
            break
        samples = samples[inliers(model, samples)]
    return fit_coefficients(model, samples).model, samples


def _with_low_modes(model: Model) -> Model:
    if not model.dim:
        return model
    low = fourier.box([LOW_ORDER] * model.dim)
    orders = low.abs().sum(1)
    return model.with_modes(low[(orders > 1) & (orders <= LOW_ORDER)])
