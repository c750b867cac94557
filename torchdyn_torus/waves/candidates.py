"""A comb's candidate fits to each sequence, and the step that improves and scores them.

Time is u, from −1 to 1 over a sequence's span, and each feature y has mean 0 and variance 1:

    y = m + Re Σ c_h exp(i h φ) + noise,    φ = θ₁ u + θ₂ u²

Given θ and the noise, m and c are a ridge regression. So a step projects them out, moves θ by
Gauss–Newton, and estimates the noise again. The score is Laplace's approximation of the evidence.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .ridge import System

# The longest step of θ, in radians. The fit is far from linear in the phase beyond this.
LONGEST_STEP = 1.0
# The least noise variance for each sample, in units of the dtype's epsilon. It bounds the condition
# number to what that dtype can factor.
JITTER = 100


class Samples(NamedTuple):
    """Standardised sequences. Masked positions hold zeros.

    Attributes:
        times: u, (sequences, time).
        values: y, (sequences, features, time).
        present: 1 where observed, shaped like `values`.
        errors: The known part of each value's noise variance, shaped like `values`.
        band: The least and the greatest θ₁, (sequences, 2).
    """

    times: Tensor
    values: Tensor
    present: Tensor
    errors: Tensor
    band: Tensor


class Priors(NamedTuple):
    """What a comb expects before it sees a sequence. A candidate holds one of the hypotheses.

    Attributes:
        harmonics: The variance of each part of c_h, (hypotheses, harmonics).
        drift: The variance of θ₂, (hypotheses,).
        log_weights: The log probability of each hypothesis, (hypotheses,).
        log_density: A correction to the log-uniform density of θ₁, at even knots over the band.
        noise: The typical noise variance, and how many samples that guess is worth.
    """

    harmonics: Tensor
    drift: Tensor
    log_weights: Tensor
    log_density: Tensor
    noise: Tensor


class Candidates(NamedTuple):
    """Where each candidate stands.

    Attributes:
        phase: θ, (sequences, candidates, 2).
        noise: The unknown part of each feature's noise variance, (sequences, candidates, features).
        hypothesis: An index into the priors, (sequences, candidates).
    """

    phase: Tensor
    noise: Tensor
    hypothesis: Tensor


class Step(NamedTuple):
    """The fit at some candidates, and better ones.

    Attributes:
        coefficients: m, each Re c_h and each −Im c_h, (sequences, candidates, features, columns).
        log_evidence: (sequences, candidates), with the gain that the step expects.
        improved: The candidates after the step.
    """

    coefficients: Tensor
    log_evidence: Tensor
    improved: Candidates


def basis(angles: Tensor, harmonics: int) -> Tensor:
    """1, each cos hφ and each sin hφ: from (..., time) to (..., 2 * harmonics + 1, time)."""
    multiples = angles[..., None, :] * orders(harmonics, angles)[:, None]
    return torch.cat([torch.ones_like(angles)[..., None, :], multiples.cos(), multiples.sin()], -2)


def orders(harmonics: int, like: Tensor) -> Tensor:
    return torch.arange(1, harmonics + 1, dtype=like.dtype, device=like.device)


def angles(phase: Tensor, times: Tensor) -> Tensor:
    """φ of each candidate at the times (sequences, time), as (sequences, candidates, time)."""
    times = times[..., None, :]
    return phase[..., :1].addcmul(phase[..., 1:], times) * times


def step(samples: Samples, priors: Priors, candidates: Candidates) -> Step:
    phase, noise, hypothesis = candidates
    values, present, errors = (
        part[..., None, :, :] for part in (samples.values, samples.present, samples.errors)
    )
    variances = priors.harmonics[hypothesis]
    harmonics = variances.shape[-1]
    # The offset has the variance of the data, which a short span may miss the mean by.
    variances = torch.cat([torch.ones_like(variances[..., :1]), variances, variances], -1)
    penalty = variances.reciprocal()[..., None, :]

    design = basis(angles(phase, samples.times), harmonics)
    scatter = noise[..., None] + errors
    weights = present / scatter
    weighted = design[..., None, :, :] * weights[..., None, :]
    gram = (weighted.flatten(-3, -2) @ design.mT).unflatten(-2, (-1, design.shape[-2]))
    amplitudes = System(gram, penalty)
    coefficients = amplitudes.solve(weighted @ values[..., None])[..., 0]
    residuals = values - coefficients @ design
    misfits = residuals * weights

    _, cosines, sines = coefficients.split([1, harmonics, harmonics], -1)
    order = orders(harmonics, phase)
    slopes = torch.cat([sines * order, cosines * -order], -1) @ design[..., 1:, :]
    powers = torch.stack([samples.times, samples.times.square()], -2)[..., None, None, :, :]
    jacobian = slopes[..., None, :] * powers
    shared = jacobian @ weighted.mT
    curvature = (jacobian * weights[..., None, :]) @ jacobian.mT - shared @ amplitudes.solve(
        shared.mT
    )
    drift, bend = priors.drift[hypothesis], phase[..., 1]
    pull = torch.stack([torch.zeros_like(bend), bend / drift], -1)
    gradient = (jacobian * misfits[..., None, :]).sum((-3, -1)) - pull
    damping = torch.stack([torch.full_like(drift, LONGEST_STEP**-2), drift.reciprocal()], -1)
    phases = System(curvature.sum(-3), damping)
    move = phases.solve(gradient[..., None])[..., 0]
    move = move / (move.abs().amax(-1, keepdim=True) / LONGEST_STEP).clamp(min=1)
    low, high = samples.band[..., None, :].unbind(-1)
    rate = (phase[..., 0] + move[..., 0]).clamp(low, high)
    moved = torch.stack([rate, bend + move[..., 1]], -1)

    typical, worth = priors.noise
    count = present.sum(-1)
    by_feature = (
        (residuals * misfits + present * scatter.log()).sum(-1)
        + (coefficients.square() * penalty - penalty.log()).sum(-1)
        + amplitudes.log_determinant()
        + worth * (typical / noise - (typical / noise).log() - 1)
    )
    cost = by_feature.sum(-1) + bend.square() / drift + drift.log() + phases.log_determinant()
    cost = cost - (gradient * (moved - phase)).sum(-1) - math.log(math.tau)
    log_prior = priors.log_weights[hypothesis] + _log_density(priors.log_density, rate, low, high)

    # MacKay's update: the residuals' mean square, over the freedom that the fit leaves them.
    fitted = (1 - amplitudes.inverse().diagonal(0, -2, -1) * penalty).sum(-1)
    freedom = weights.sum(-1) * noise * (1 - fitted / count.clamp(min=1))
    noise = (misfits.square().sum(-1) * noise.square() + worth * typical) / (freedom + worth)
    noise = noise + JITTER * torch.finfo(noise.dtype).eps * count
    return Step(coefficients, log_prior - cost / 2, Candidates(moved, noise, hypothesis))


def _log_density(knots: Tensor, rate: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The prior of θ₁. It is log-uniform, except below a radian, where waves all look alike."""
    position = (rate - low) / (high - low) * (len(knots) - 1)
    nearness = 1 - (position[..., None] - orders(len(knots), rate) + 1).abs()
    uniform = -rate.log1p() - (high.log1p() - low.log1p()).log()
    return uniform + (nearness.clamp(min=0) * knots).sum(-1)
