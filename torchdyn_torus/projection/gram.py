"""The Gram matrix JJᵀ of a field's Jacobian in its weights, without holding J.

Row i of J is the gradient of uᵢ·f(xᵢ). For a linear layer that row is the outer product of the
layer's output gradient gᵢ and its input aᵢ, so the layer adds (gᵢ·gⱼ)(aᵢ·aⱼ + 1) to the Gram
matrix at a cost that grows with its width and not with its number of weights. All other weights
go through `vmap(grad)`, a bounded block of rows at a time.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..fields.adapter import Field

# The numbers in one block of rows. Two blocks are held at a time: 512 MB in float32.
BLOCK = 2**26


@dataclass(frozen=True)
class Rows:
    """The field's values at some states, and the Jacobian J of one component of each."""

    values: Tensor
    gram: Tensor
    components: Tensor
    weights: list[nn.Parameter]

    def pull(self, multipliers: Tensor) -> list[Tensor]:
        """Jᵀa, shaped like the weights."""
        return _gradients(self.components, self.weights, multipliers.to(self.components))


class Kernel:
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
        values, components, calls = self._trace(states, directions)
        gram = states.new_zeros(len(states), len(states))
        outputs = [calls[layer][0][1] for layer in self.layers]
        slopes = _gradients(components, outputs, torch.ones_like(components))
        for layer, slope in zip(self.layers, slopes, strict=True):
            inputs = calls[layer][0][0] * layer.weight.requires_grad
            bias = float(layer.bias is not None and layer.bias.requires_grad)
            gram.addcmul_(slope @ slope.T, (inputs @ inputs.T).add_(bias))
        if self.others:
            self._add_others(gram, states, directions)
        return Rows(values, gram, components, list(self.field.weights.values()))

    def _trace(
        self, states: Tensor, directions: Tensor
    ) -> tuple[Tensor, Tensor, dict[nn.Module, list[tuple[Tensor, Tensor]]]]:
        calls = defaultdict(list)

        def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            calls[layer].append((inputs[0].detach() if inputs else output.new_zeros(0), output))
            return output.clone()  # An in-place activation must not overwrite the record.

        handles = [layer.register_forward_hook(record) for layer in self.layers]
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
        _, components, calls = self._trace(states, directions)
        separable = []
        for layer in self.layers:
            trained = {n: p for n, p in layer.named_parameters() if p.requires_grad}
            if len(calls[layer]) != 1 or not trained or not trained.keys() <= {"weight", "bias"}:
                continue
            inputs, output = calls[layer][0]
            if inputs.shape[:-1] != (len(states),) or not output.requires_grad:
                continue
            (slope,) = _gradients(components, [output], torch.ones_like(components))
            slope = slope * multipliers[:, None]
            short = {"weight": slope.T @ inputs, "bias": slope.sum(0)}
            exact = _gradients(components, list(trained.values()), multipliers)
            pairs = zip(trained, exact, strict=True)
            if all((short[name] - grad).norm() <= 1e-3 * grad.norm() for name, grad in pairs):
                separable.append(layer)
        return separable

    def _add_others(self, gram: Tensor, states: Tensor, directions: Tensor) -> None:
        weights = {name: self.field.weights[name].detach() for name in self.others}

        def component(weights: dict[str, Tensor], state: Tensor, direction: Tensor) -> Tensor:
            return self.field.with_weights(weights, state[None])[0] @ direction

        def jacobian(rows: slice) -> list[Tensor]:
            per_row = torch.vmap(torch.func.grad(component), (None, 0, 0))
            parts = per_row(weights, states[rows], directions[rows]).values()
            return [part.reshape(len(part), -1) for part in parts]

        size = max(1, BLOCK // sum(weight.numel() for weight in weights.values()))
        blocks = [slice(start, start + size) for start in range(0, len(states), size)]
        for number, rows in enumerate(blocks):
            left = jacobian(rows)
            for part in left:
                gram[rows, rows].addmm_(part, part.T)
            for earlier in blocks[:number]:
                cross = sum(a @ b.T for a, b in zip(left, jacobian(earlier), strict=True))
                gram[rows, earlier] += cross
                gram[earlier, rows] = gram[rows, earlier].T


def _gradients(outputs: Tensor, inputs: list, multipliers: Tensor) -> list[Tensor]:
    if not inputs or not outputs.requires_grad:
        return [torch.zeros_like(value) for value in inputs]
    with torch.enable_grad():
        return list(
            torch.autograd.grad(
                outputs, inputs, multipliers, retain_graph=True, materialize_grads=True
            )
        )
