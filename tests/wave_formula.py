"""The wave layer and its penalty straight from their definitions, for autograd to check against."""

import torch

SELECTED = ("amplitude_t", "frequency", "phase_t")


def formula(layer, x, dt):
    spatial = x @ layer.wavenumber.T if layer.dense else layer.wavenumber * layer.state(x)
    phase = spatial - layer.frequency * dt[..., None] - layer.phase_x - layer.phase_t
    return layer.amplitude_x * layer.amplitude_t * phase.cos()


def correction(layer, x, dt):
    """The penalty's gradient in the three selected parameters, over these positions."""
    squares = layer.wavenumber.square().reshape(layer.channels, -1).sum(1)
    penalty = layer.laplacian_weight / 2 * (squares * formula(layer, x, dt)).square().sum(-1).mean()
    weights = [getattr(layer, name) for name in SELECTED]
    return dict(zip(SELECTED, torch.autograd.grad(penalty, weights), strict=True))
