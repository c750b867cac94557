"""Ridge regression on pairs of columns, for priors that change while the data stays."""

from collections.abc import Callable
from typing import Any

import torch
from einops import einsum
from torch import Tensor

from .tracing import is_traced


def ridge(design: Tensor, values: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """A map from the logits of each pair's prior variance, and the noise's, to the coefficients.

    `design` is (..., features or 1, samples, columns) and `values` is (..., features, samples).
    The system is among the samples or among the columns, whichever are fewer. In the second case
    the samples are read once for all priors.
    """

    def among_samples(logits: Tensor, noise: Tensor) -> Tensor:
        weighted = design * logits.softmax(-1).repeat_interleave(2, -1)[..., None, :]
        return _combine(_solve(weighted @ design.mT, noise, values), weighted)

    if design.shape[-2] <= design.shape[-1]:
        return among_samples
    gram, moments = design.mT @ design, _combine(values, design)

    def among_columns(logits: Tensor, noise: Tensor) -> Tensor:
        # Scaled by the prior's root, so that a variance may fall to zero.
        root = (logits.log_softmax(-1) / 2).exp().repeat_interleave(2, -1)
        return root * _solve(gram * root[..., None] * root[..., None, :], noise, root * moments)

    return among_columns


def _combine(weights: Tensor, rows: Tensor) -> Tensor:
    return einsum(weights, rows, "... sample, ... sample column -> ... column")


def _solve(matrix: Tensor, noise: Tensor, vector: Tensor) -> Tensor:
    """(matrix + noise · I)⁻¹ vector. It raises no error, so that a NaN propagates."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    matrix, column = matrix.addcmul(noise[..., None], identity), vector[..., None]
    if is_traced():
        return torch.cholesky_solve(column, torch.linalg.cholesky_ex(matrix).L)[..., 0]
    return _Factored.apply(matrix, torch.linalg.cholesky_ex(matrix.detach()).L, column)[..., 0]


class _Factored(torch.autograd.Function):
    """A solve whose gradient is one more solve, since that of the factoring costs far more."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, factor: Tensor, column: Tensor) -> Tensor:
        solution = torch.cholesky_solve(column, factor)
        ctx.save_for_backward(matrix, factor, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, Tensor]:
        matrix, factor, solution = ctx.saved_tensors
        by_column = _Factored.apply(matrix, factor, upstream)
        return -by_column * solution.mT, None, by_column
