"""The Gram matrix JJᵀ of a field's Jacobian in its weights, without holding J.

Row i of J is the gradient of uᵢ·f(xᵢ). For a linear layer that row is the outer product of the
layer's output gradient gᵢ and its input aᵢ, so the layer adds (gᵢ·gⱼ)(aᵢ·aⱼ + 1) to the Gram
matrix at a cost that grows with its width and not with its number of weights. The rows of all
other weights come from autograd, a bounded block at a time.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..fields import Field, gradients

# The numbers in one block of rows. Three blocks are held at a time: 384 MB in float32.
BLOCK = 2**25
# The rows that one batched backward pass gives. Its work grows with the square of their number.
CHUNK = 16


@dataclass(frozen=True)
class Rows:
    """The field's values at some states, and the Jacobian J of one component of each."""

    values: Tensor
    gram: Tensor
    components: Tensor
    weights: list[nn.Parameter]

    def pull(self, multipliers: Tensor) -> list[Tensor]:
        """Jᵀa, shaped like the weights."""
        return gradients(self.components, self.weights, multipliers.to(self.components))


class Gram:
    """Linearises one field. The example states show which layers have the short form."""

    def __init__(self, field: Field, examples: Tensor) -> None:
        self.field = field
        self.layers = [module for module in field.module.modules() if type(module) is nn.Linear]
        under_vmap = field.forcing is not None and not field.broadcasts_time
        self.layers = [] if under_vmap else self._separable(examples)
        short = {id(weight) for layer in self.layers for weight in layer.parameters()}
        self.others = [name for name, weight in field.weights.items() if id(weight) not in short]

    def rows(self, states: Tensor, directions: Tensor) -> Rows:
        """Linearise the component of the field along each direction, at each state."""
        values, components, calls = self.trace(states, directions)
        gram = states.new_zeros(len(states), len(states))
        outputs = [calls[layer][0][1] for layer in self.layers]
        slopes = gradients(components, outputs, torch.ones_like(components))
        for layer, slope in zip(self.layers, slopes, strict=True):
            inputs = calls[layer][0][0].detach() * layer.weight.requires_grad
            bias = float(layer.bias is not None and layer.bias.requires_grad)
            gram.addcmul_(slope @ slope.T, (inputs @ inputs.T).add_(bias))
        if self.others:
            self._add_others(gram, states, directions)
        return Rows(values, gram, components, list(self.field.weights.values()))

    def trace(
        self, states: Tensor, directions: Tensor
    ) -> tuple[Tensor, Tensor, dict[nn.Module, list[tuple[Tensor, Tensor]]]]:
        """The values, their components, and each layer's own input and output in each call."""
        calls = defaultdict(list)

        def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            calls[layer].append((inputs[0] if inputs else output.new_zeros(0), output))
            return output.clone()  # An in-place activation must not overwrite the record.

        handles = [layer.register_forward_hook(record, prepend=True) for layer in self.layers]
        try:
            with torch.enable_grad():
                values = self.field(states)
                return values.detach(), (values * directions).sum(1), calls
        finally:
            for handle in handles:
                handle.remove()

    def _separable(self, states: Tensor) -> list[nn.Linear]:
        """The layers for which the outer products give autograd's gradient.

        That leaves out any whose weights are shared, reparametrised or used outside the layer.
        """
        generator = torch.Generator().manual_seed(0)
        directions = torch.randn(states.shape, generator=generator).to(states)
        multipliers = torch.randn(len(states), generator=generator).to(states)
        _, components, calls = self.trace(states, directions)
        separable = []
        for layer in self.layers:
            trained = {n: p for n, p in layer.named_parameters() if p.requires_grad}
            if len(calls[layer]) != 1 or not trained or not trained.keys() <= {"weight", "bias"}:
                continue
            inputs, output = calls[layer][0]
            if inputs.shape[:-1] != (len(states),) or not output.requires_grad:
                continue
            (slope,) = gradients(components, [output], torch.ones_like(components))
            slope = slope * multipliers[:, None]
            short = {"weight": slope.T @ inputs.detach(), "bias": slope.sum(0)}
            exact = gradients(components, list(trained.values()), multipliers)
            pairs = zip(trained, exact, strict=True)
            if all((short[name] - grad).norm() <= 1e-3 * grad.norm() for name, grad in pairs):
                separable.append(layer)
        return separable

    def _add_others(self, gram: Tensor, states: Tensor, directions: Tensor) -> None:
        weights = [self.field.weights[name] for name in self.others]

        @torch.enable_grad()
        def chunk(states: Tensor, directions: Tensor) -> list[Tensor]:
            # `torch.func.grad` would be cheaper, but refuses a field that calls autograd itself.
            components = (self.field(states) * directions).sum(1)
            picks = torch.eye(len(states)).to(states)
            options: dict[str, Any] = {"is_grads_batched": True, "allow_unused": True}
            parts = torch.autograd.grad(components, weights, picks, **options)
            return [part.reshape(len(part), -1) for part in parts if part is not None]

        def jacobian(rows: slice) -> list[Tensor]:
            chunks = map(chunk, states[rows].split(CHUNK), directions[rows].split(CHUNK))
            return [torch.cat(parts) for parts in zip(*chunks, strict=True)]

        size = max(1, BLOCK // sum(weight.numel() for weight in weights))
        blocks = [slice(start, start + size) for start in range(0, len(states), size)]
        for number, rows in enumerate(blocks):
            left = jacobian(rows)
            for part in left:
                gram[rows, rows].addmm_(part, part.T)
            for earlier in blocks[:number]:
                cross = sum(a @ b.T for a, b in zip(left, jacobian(earlier), strict=True))
                gram[rows, earlier] += cross
                gram[earlier, rows] = gram[rows, earlier].T
