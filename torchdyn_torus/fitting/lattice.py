"""Changes of basis among a torus's angles. Any integer basis describes the same motion."""

from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor

from ..geometry import fourier
from .model import Model

# The number of strongest modes among which a basis is sought.
BASIS_CANDIDATES = 12
# The highest order of a relation k·ω = 0 that is looked for, by dimension. With higher orders, some
# relation would hold by chance.
RELATION_ORDER = {2: 12, 3: 6, 4: 4}


def canonical(model: Model) -> Model:
    """The basis whose unit modes carry the most variance, with ω positive and ascending."""
    power = fourier.pairs(model.coefficients).square().sum((1, 2))
    strongest = power.argsort(descending=True, stable=True)[:BASIS_CANDIDATES].tolist()
    choices = sorted(combinations(strongest, model.dim), key=lambda c: -power[list(c)].sum())
    for choice in choices:
        basis = model.wavevectors[list(choice)].double()
        if basis.det().abs() > 0.5:
            expressed = model.wavevectors.double() @ basis.inverse()
            if torch.allclose(expressed, expressed.round()):
                model = _rebased(model, basis)
                break
    flips = torch.where(model.frequencies < 0, -1.0, 1.0).double().diag()
    return _rebased(model, flips[model.frequencies.abs().argsort()])


def relations(model: Model, tolerance: float) -> Tensor:
    """The k of low order for which |k·ω| is under the tolerance, lowest order first."""
    if model.dim < 2:
        return model.wavevectors[:0]
    order = RELATION_ORDER[model.dim]
    candidates = fourier.box([order] * model.dim)
    candidates = candidates[candidates.abs().sum(1) <= order + 1]
    return candidates[(candidates.double() @ model.frequencies).abs() < tolerance]


def locked(model: Model, relation: Tensor) -> Model:
    """The model with one angle fewer, as it is if k·θ is constant. It needs refitting."""
    # Euclid's algorithm on k, mirrored in a change of basis, makes k·θ the first angle.
    basis, rest = torch.eye(model.dim, dtype=torch.long), relation.clone()
    while rest.count_nonzero() > 1:
        small, large = (i for i in rest.abs().argsort().tolist()[-2:])
        quotient = rest[large] // rest[small]
        rest[large] -= quotient * rest[small]
        basis[small] += quotient * basis[large]
    rebased = _rebased(model, basis[rest.abs().argsort(descending=True)].double())
    wavevectors = torch.cat([rebased.wavevectors[:, 1:], torch.eye(model.dim - 1).long()])
    wavevectors = wavevectors * fourier.leading_sign(wavevectors)[:, None]
    smaller = replace(
        rebased.keeping(torch.arange(0)),
        frequencies=rebased.frequencies[1:],
        phases=rebased.phases[:, 1:],
        wavevectors=wavevectors[:0],
    )
    return smaller.with_modes(wavevectors[wavevectors.any(1)].unique(dim=0))


def _rebased(model: Model, basis: Tensor) -> Model:
    """The same series in the angles θ' = Bθ."""
    wavevectors = (model.wavevectors.double() @ basis.inverse()).round().long()
    signs = fourier.leading_sign(wavevectors)[:, None]
    coefficients = model.coefficients.clone()
    fourier.pairs(coefficients)[:, 1] *= signs
    frequencies, phases = basis @ model.frequencies, model.phases @ basis.T
    return Model(frequencies, phases, wavevectors * signs, coefficients, model.noise)
