"""SOAP: Adam in the eigenbasis of each layer's gradients."""

import torch
from torch import Tensor

from ..fields import Field

# The share that a step keeps of the mean gradient and of its covariances, and of its mean square.
MEMORY = 0.95
LONG_MEMORY = 0.99
# The eigenvectors are found anew after this many steps.
REFRESH = 15
# A longer side of a layer keeps its axes, since its eigenvectors would take most of the time.
WIDEST = 320


class Soap:
    """Moves each weight by about a given share of its layer's first size in a step."""

    def __init__(self, field: Field) -> None:
        layers: dict[str, list[Tensor]] = {}
        for name, weight in field.weights.items():
            # A bias is one more column of its layer's matrix.
            owner = name.removesuffix("bias") + "weight"
            joins = owner in layers and layers[owner][0].shape[:1] == weight.shape
            layers.setdefault(owner if joins else name, []).append(weight)
        self.layers = [_Layer(parts) for parts in layers.values()]
        self.weights = [part for layer in self.layers for part in layer.parts]
        self.steps = 0

    def step(self, loss: Tensor, length: float, decay: float) -> None:
        """Descend the loss, and shrink the weights by the share `length * decay`."""
        gradients = iter(torch.autograd.grad(loss, self.weights, materialize_grads=True))
        for layer in self.layers:
            gradient = _matrix([next(gradients) for _ in layer.parts]).nan_to_num(0, 0, 0)
            changes = layer.change(gradient, self.steps).split(layer.columns, 1)
            for part, change in zip(layer.parts, changes, strict=True):
                part.mul_(1 - length * decay).sub_(change.reshape(part.shape), alpha=length)
        self.steps += 1


class _Layer:
    def __init__(self, parts: list[Tensor]) -> None:
        self.parts, self.columns = parts, [_matrix([part]).shape[1] for part in parts]
        matrix = _matrix(parts).detach()
        self.size = float(matrix.square().mean().sqrt()) or matrix.shape[1] ** -0.5
        self.mean, self.square = torch.zeros_like(matrix), torch.zeros_like(matrix)
        self.covariances = {
            axis: matrix.new_zeros(side, side)
            for axis, side in enumerate(matrix.shape)
            if side <= WIDEST
        }
        self.bases: dict[int, Tensor] = {}

    def change(self, gradient: Tensor, steps: int) -> Tensor:
        for axis, covariance in self.covariances.items():
            side = gradient.T if axis else gradient
            covariance.addmm_(side, side.T, beta=MEMORY)
            # The first few gradients each change the covariance wholly.
            if steps % REFRESH == 0 or steps < 4:
                self.bases[axis] = torch.linalg.eigh(covariance.cpu().double())[1].to(gradient)
        self.mean.lerp_(gradient, 1 - MEMORY)
        self.square.lerp_(self._turned(gradient).square(), 1 - LONG_MEMORY)
        scale = self.size * (1 - LONG_MEMORY ** (steps + 1)) ** 0.5
        return scale * self._turned(self._turned(self.mean) / (self.square.sqrt() + 1e-12), True)

    def _turned(self, matrix: Tensor, back: bool = False) -> Tensor:
        for axis, basis in self.bases.items():
            basis = basis.T if back else basis
            matrix = matrix @ basis if axis else basis.T @ matrix
        return matrix


def _matrix(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.reshape(len(part) if part.ndim else 1, -1) for part in parts], 1)
