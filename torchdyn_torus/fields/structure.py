"""Tells a plain network from a field that knows something of its system.

A plain network knows nothing beside the data, so a rate of attraction may be imposed on it. Known
terms, learnable constants and a conserved or descended energy are a better guess than any rate.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .adapter import Field, gradients, linearised
from .forcing import CLOCK

LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
CONTAINERS = (nn.ParameterList, nn.ParameterDict)
# A term counts as absent under this share of the terms beside it, which allows for rounding.
NEGLIGIBLE = 1e-3
# Eigenvalues of a chain such as ẋ = v move by the square root of a rounding error.
TURNING = NEGLIGIBLE**0.5


def structure(field: Field, states: Tensor) -> str | None:
    """What the field has that a plain network lacks, seen at these states, or None.

    Kinematics such as ẋ = v, fixed scalings and a linear skip or leak leave a network plain.
    """
    states, start = field.native(states), field.copy_weights()
    with field.borrowed(grad=True):
        with _Spy() as spy:
            field(states)
        if spy.differentiated:
            return "the gradient of an energy"
        try:
            _randomise(field)
            return _form(field, states)
        except RuntimeError:  # A plain network takes any weights. An inverse or a root may not.
            return "terms that hold only for some weights"
        finally:
            field.load_weights(start)


def constants(field: Field) -> list[Tensor]:
    """The trainable parameters that are no part of a network."""
    modules = list(field.module.modules())
    # Without torch's own layers, bare matrices are a network that was written by hand.
    layered = any(isinstance(module, LAYERS) for module in modules)
    return [
        weight
        for module in modules
        if isinstance(module, CONTAINERS) or not _is_torchs(module)
        for name, weight in module.named_parameters(recurse=False)
        if weight.requires_grad and (layered or weight.ndim < 2) and "bias" not in name
    ]


def _is_torchs(module: nn.Module) -> bool:
    return isinstance(module, LAYERS) or type(module).__module__.startswith("torch.nn")


def _form(field: Field, states: Tensor) -> str | None:
    size = states.shape[1] - CLOCK * (field.forcing is not None)
    unit = states[:, :size].std(0)
    unit = unit.where(unit > 0, 1)

    def jacobians(graph: bool = False) -> Tensor:
        return linearised(field, states, graph=graph)[1][:, :size, :size] * unit / unit[:, None]

    whole = jacobians()
    with _without_networks(field):
        known = jacobians(graph=True)
        effects = gradients(known, constants(field), torch.rand(known.shape).to(known))
    known = known.detach().nan_to_num(0, 0, 0)
    if any(effect.nan_to_num().any() for effect in effects):
        return "learnable constants"
    if (known - known[0]).abs().max() > NEGLIGIBLE * known.abs().max():
        return "known nonlinear terms"
    if torch.linalg.eigvals(known[0].cpu()).imag.abs().max() > TURNING * known.abs().max().cpu():
        return "a known oscillation"
    if sum(weight.ndim > 1 for weight in field.module.parameters()) < 2:
        return "learnable coefficients and no hidden layer"
    learned = whole - known
    diagonals = learned.diagonal(0, 1, 2)
    if learned.any() and diagonals.sum(1).norm() <= NEGLIGIBLE * diagonals.norm():
        return "a divergence that no weight can change"
    return None


@torch.no_grad()
def _randomise(field: Field) -> None:
    """Draw the weights anew, so that what is seen holds for all of them and not just for these."""
    torch.default_generator.manual_seed(0)
    for weight in field.weights.values():
        draw = torch.randn(weight.shape).to(weight)
        weight.copy_(draw / weight[0].numel() ** 0.5 if weight.ndim > 1 else 1 + draw / 8)


@contextmanager
def _without_networks(field: Field) -> Iterator[None]:
    """Have each trainable layer give a constant, and zero the networks' other matrices."""
    with ExitStack() as hooks, torch.no_grad():
        for module in field.module.modules():
            if isinstance(module, LAYERS) and any(p.requires_grad for p in module.parameters()):
                hooks.enter_context(module.register_forward_hook(_constant))
        known = set(constants(field))
        for weight in field.weights.values():
            if weight.ndim > 1 and weight not in known:
                weight.zero_()
        with torch.enable_grad():
            yield


def _constant(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return torch.full_like(output, 0.5)


class _Spy(TorchFunctionMode):
    """Notes whether autograd is called."""

    differentiated = False

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.differentiated |= func is torch.autograd.grad
        return func(*args, **(kwargs or {}))
