"""Has a network's outer layers work in the data's own units, while its weights are moved.

The least change of weights is a good one only where states and velocities are of size 1. So each
layer that reads the state gets its input standardised, each layer that gives the velocity gets its
output scaled, and their weights take the inverse. The scalings are folded back into the weights at
the end, so the network keeps its form.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ..fields import Field, gradients
from .gram import Gram

# Scales are rounded to powers of this, and centres to that many scales. Folding a scale is then
# exact, and data whose size is about 1 is left as it is.
BASE = 8.0
# A layer's weights suit a rescaled channel if their standardised size is in this range. Otherwise
# its units are saturated or idle, and the weights are brought to a size of 1.
LEAST, MOST = 1 / 8, 4.0


@contextmanager
def standard_units(field: Field, states: Tensor, speeds: Tensor) -> Iterator[None]:
    """In which the field's weights are those for these states, and these typical velocities."""
    gram = Gram(field, states)
    noise = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    _, components, calls = gram.trace(states, field.native(noise) / speeds)
    ends = {layer: calls[layer][0] for layer in gram.layers}
    inputs = [x for x, _ in ends.values() if x.requires_grad]
    with ExitStack() as stack:
        for layer, (x, y) in ends.items():
            if not all(weight.requires_grad for weight in layer.parameters()):
                continue
            if not x.requires_grad:
                stack.enter_context(_standard_input(layer, x))
            feeds = (gradients(later, [y], torch.ones_like(later))[0].any() for later in inputs)
            if layer.out_features <= states.shape[1] and not any(feeds):
                (slopes,) = gradients(components, [y], torch.ones_like(components))
                stack.enter_context(_scaled_output(layer, _rounded(1 / _size(slopes))))
        yield


@contextmanager
def _standard_input(layer: nn.Linear, inputs: Tensor) -> Iterator[None]:
    weight, mean = layer.weight, inputs.mean(0) * (layer.bias is not None)
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias
    varies = (inputs != inputs[0]).any(0)
    scale = _rounded(_size(inputs - mean) * varies)
    center = (mean / (BASE * scale)).round() * BASE * scale
    if (scale == 1).all() and not center.any():
        yield
        return
    if _size(bias + weight @ center) < MOST:
        bias.add_(weight @ center)
    weight *= scale
    sizes = _size(weight) * len(scale) ** 0.5
    unsuited = (scale != 1) & (sizes > 0) & ((sizes > MOST) | (sizes.max() < LEAST))
    weight /= sizes.where(unsuited, 1)
    try:
        with layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] - center) / scale):
            yield
    finally:
        weight /= scale
        bias.sub_(weight @ center)


@contextmanager
def _scaled_output(layer: nn.Linear, scale: Tensor) -> Iterator[None]:
    if (scale == 1).all():
        yield
        return
    sizes = layer.weight.norm(dim=1) / scale
    _scale_rows(layer, 1 / (scale * sizes.where((scale != 1) & (sizes > MOST), 1)))
    try:
        with layer.register_forward_hook(lambda _, __, output: output * scale):
            yield
    finally:
        _scale_rows(layer, scale)


def _scale_rows(layer: nn.Linear, factors: Tensor) -> None:
    layer.weight.mul_(factors[:, None])
    if layer.bias is not None:
        layer.bias.mul_(factors)


def _size(values: Tensor) -> Tensor:
    return values.square().mean(0).sqrt()


def _rounded(scales: Tensor) -> Tensor:
    """The nearest powers of `BASE`, and 1 for what is zero or not finite."""
    return BASE ** (scales.log() / math.log(BASE)).nan_to_num(0, 0, 0).round()
