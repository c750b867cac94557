"""Chooses a model's Fourier modes: those beside the present ones that stand out of the noise."""

from dataclasses import replace

import torch
from scipy.special import chdtri
from torch import Tensor
from torch.nn.functional import softplus

from ..geometry import fourier
from .model import Model
from .refine import LinearFit, basis_slices, normal_equations
from .samples import Samples

# Significance level for keeping a mode: the chance that noise alone gives its amplitude.
LEVEL = 3e-3
# The χ² that noise alone gives a mode on average: one for its cosine and one for its sine.
NOISE_SCORE = 2
# Maximum rounds of adding modes, each of which can double them.
ROUNDS = 24
# Maximum number of modes in a fit, whose time grows with the square of that number.
MAX_MODES = 300
# Minimum number of samples for each mode. With fewer, the modes start to stand in for the phases.
SAMPLES_PER_MODE = 8
# How far from a present mode a new one may lie, in the 1-norm, by dimension. Symmetry empties
# every other mode, and a pulse's spectrum has wider gaps.
REACH = {1: 4, 2: 2, 3: 2}
# Minimum share of a new mode that the present ones must be unable to mimic at the samples.
DISTINCT = 0.05


def proposals(model: Model, samples: Samples, *, coloured_noise: bool = False) -> Tensor:
    """The wavevectors worth adding.

    With `coloured_noise`, smooth residuals count as noise, and not as modes that are yet to come.
    """
    candidates = promising(model, samples, LEVEL, coloured_noise=coloured_noise)[0]
    return _distinct(model, candidates, samples) if len(candidates) else candidates


def promising(
    model: Model, samples: Samples, level: float, *, coloured_noise: bool
) -> tuple[Tensor, Tensor]:
    """The modes that stand out at this level, best first, and the χ² that each channel has in them.

    At most they double the model, so that ω can keep up.
    """
    present = len(model.wavevectors)
    room = min(MAX_MODES, len(samples) // SAMPLES_PER_MODE) - present
    candidates, scores, colour = _nearby(model, samples)
    strength = _strength(scores / colour if coloured_noise else scores, level)
    order = strength.argsort(descending=True, stable=True)
    order = order[strength[order] > 1][: max(0, min(room, max(8, present)))]
    return candidates[order], scores[order]


def pruned(fit: LinearFit) -> Model:
    """The model without the modes that are within the noise. Each angle keeps its unit mode."""
    model = fit.model
    strength = _strength(_wald(fit) / _moments(model, model.wavevectors, fit.samples)[1])
    kept = (strength > 1) | model.unit_modes
    return model.keeping(kept.nonzero().flatten())


def shrunk(fit: LinearFit) -> Model:
    """The model with each channel's share of a mode scaled by its signal-to-noise ratio."""
    scores = _wald(fit)
    gains = (1 - NOISE_SCORE / scores).clamp(min=0).nan_to_num(0)
    alive = scores.amax(0) > chdtri(2, LEVEL / len(scores))
    coefficients = fit.model.coefficients.clone()
    fourier.pairs(coefficients).mul_((gains * alive)[:, None])
    return replace(fit.model, coefficients=coefficients)


def omitted_variance(model: Model, samples: Samples) -> Tensor:
    """The variance of the modes that are too faint to keep, for each channel.

    None of them stands out alone, but together they leave the residual more power than noise has.
    """
    scores, totals = _nearby(model, samples)[1], samples.weights.sum(0).clamp(min=1)
    # The sum scatters with the root of its length, so a low one does not prove that none is left.
    scatter = max(1, len(scores)) ** 0.5
    excess = scatter * softplus((scores - NOISE_SCORE).sum(0) / scatter)
    return excess * model.noise**2 / totals


def _nearby(model: Model, samples: Samples) -> tuple[Tensor, Tensor, Tensor]:
    """The modes beside the present ones, each channel's χ² in them, and the noise's colour."""
    candidates = _neighbours(model.wavevectors)
    moments, colour = _moments(model, candidates, samples)
    return candidates, 2 * moments.square().sum(1) / samples.weights.sum(0).clamp(min=1), colour


def _neighbours(wavevectors: Tensor) -> Tensor:
    dim = wavevectors.shape[1]
    steps = fourier.box([REACH[dim]] * dim)
    steps = steps[steps.abs().sum(1) <= REACH[dim]]
    near = (wavevectors[:, None] + torch.cat([steps, -steps])).flatten(0, 1)
    known = set(map(tuple, (wavevectors * fourier.leading_sign(wavevectors)[:, None]).tolist()))
    found = set(map(tuple, (near * fourier.leading_sign(near)[:, None]).tolist()))
    return torch.tensor(sorted(found - known - {(0,) * dim}), dtype=torch.long).reshape(-1, dim)


def _wald(fit: LinearFit) -> Tensor:
    """The χ² that each channel would lose without each mode, (modes, state)."""
    covariance = torch.cholesky_inverse(fit.factor)[:, 1:, 1:]
    blocks = covariance.unflatten(1, (-1, 2)).unflatten(3, (-1, 2)).diagonal(dim1=1, dim2=3)
    precision = torch.linalg.inv(blocks.permute(3, 0, 1, 2))
    amplitudes = (fourier.pairs(fit.model.coefficients) / fit.model.noise).mT[..., None]
    return (amplitudes.mT @ precision @ amplitudes)[..., 0, 0]


def _moments(model: Model, wavevectors: Tensor, samples: Samples) -> tuple[Tensor, Tensor]:
    """The residuals' products with these modes, (modes, 2, state), and their colour, (modes, 1).

    The colour is how many times more those products scatter between blocks than white noise's.
    """
    probe = model.keeping(torch.arange(0)).with_modes(wavevectors)
    moments, power = torch.zeros_like(probe.coefficients), torch.zeros_like(probe.coefficients)
    total = 0.0
    for part, theta, basis in basis_slices(model, samples, len(moments)):
        residuals = part.weights * (part.values - basis @ model.coefficients) / model.noise
        blocks = (basis if wavevectors is model.wavevectors else probe.basis(theta)).mT @ residuals
        moments += blocks.sum(0)
        power += blocks.square().sum(0)
        total += float(residuals.square().sum())
    colour = fourier.pairs(power).sum((1, 2)) / max(total, 1e-30)
    return fourier.pairs(moments), colour.clamp(min=1)[:, None]


def _strength(scores: Tensor, level: float = LEVEL) -> Tensor:
    """Each mode's χ² over its critical value, in all channels together or in the best one."""
    channels = scores.shape[1]
    together = scores.sum(1) / chdtri(2 * channels, level / 2)
    return together.maximum(scores.amax(1) / chdtri(2, level / 2 / channels))


def _distinct(model: Model, candidates: Tensor, samples: Samples) -> Tensor:
    """The candidates that the samples can tell from the present modes and from lower ones."""
    candidates = candidates[candidates.abs().sum(1).argsort(stable=True)]
    shared = replace(samples, weights=samples.weights.mean(1, keepdim=True))
    gram = normal_equations(model.with_modes(candidates), shared)[0][0]
    gram, size = gram / (gram[0, 0] / 2), len(model.coefficients)
    cross = gram[:size, size:]
    rest = gram[size:, size:] - cross.T @ torch.linalg.solve(gram[:size, :size], cross)
    accepted = []
    for number in range(len(candidates)):
        pair = slice(2 * number, 2 * number + 2)
        if torch.linalg.eigvalsh(rest[pair, pair])[0] > DISTINCT:
            rest = rest - rest[:, pair] @ torch.linalg.solve(rest[pair, pair], rest[pair])
            accepted.append(number)
    return candidates[accepted]
