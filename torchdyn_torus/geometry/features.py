"""Gaussian features of states, on centres that are chosen among them."""

from dataclasses import dataclass

import torch
from torch import Tensor

# A centre is added while some state has this much of its prior variance left unexplained.
UNEXPLAINED = 1e-11


@dataclass(frozen=True)
class GaussianFeatures:
    """Features of standardised states, whose products approximate a Gaussian kernel."""

    centers: Tensor
    width: float
    mixing: Tensor

    @classmethod
    def over(cls, states: Tensor, width: float, most: int) -> "GaussianFeatures":
        """Centres by pivoted Cholesky: each is the state that the earlier ones explain least."""
        factor, left = states.new_zeros(most, len(states)), states.new_ones(len(states))
        pivots: list[int] = []
        while len(pivots) < most and left.max() > UNEXPLAINED:
            pivot, done = int(left.argmax()), factor[: len(pivots)]
            column = gaussian_kernel(states[pivot, None], states, width)[0] - done[:, pivot] @ done
            factor[len(pivots)] = column / left[pivot].sqrt()
            left = left - factor[len(pivots)].square()
            pivots.append(pivot)
        triangle, identity = factor[: len(pivots), pivots], torch.eye(len(pivots)).to(states)
        mixing = torch.linalg.solve_triangular(triangle, identity, upper=True)
        return cls(states[pivots], width, mixing)

    def __call__(self, states: Tensor) -> Tensor:
        return gaussian_kernel(states, self.centers, self.width) @ self.mixing


def gaussian_kernel(states: Tensor, centers: Tensor, width: float) -> Tensor:
    squares = states.square().sum(-1, keepdim=True) + centers.square().sum(-1)
    return ((states @ centers.T - squares / 2) / width**2).exp()
