"""Ridge regression: its normal equations, and the precision that they need."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from einops import einsum
from torch import Tensor

from .tracing import is_traced, may_round_products


def widest(device: torch.device) -> torch.dtype:
    """float64, which Apple's MPS lacks."""
    return torch.float32 if device.type == "mps" else torch.float64


def precision(values: Tensor) -> torch.dtype:
    """The dtype in which to form normal equations, since rounded products can be indefinite."""
    return widest(values.device) if may_round_products() else values.dtype


class System:
    """The normal equations gram + diag(penalty), factored once.

    It raises no error, so that a NaN propagates. A matrix with no Cholesky factor gives NaN too.
    """

    def __init__(self, gram: Tensor, penalty: Tensor) -> None:
        self._identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
        self._matrix = gram.addcmul(penalty[..., None], self._identity)
        self._plain = is_traced(self._matrix)
        factor, info = torch.linalg.cholesky_ex(
            self._matrix if self._plain else self._matrix.detach()
        )
        self._factor = factor.masked_fill(info[..., None, None] != 0, torch.nan)

    def solve(self, columns: Tensor) -> Tensor:
        if self._plain or is_traced(columns):
            return torch.cholesky_solve(columns, self._factor)
        return _Solve.apply(self._matrix, self._factor, columns)

    def inverse(self) -> Tensor:
        return self.solve(self._identity.expand_as(self._matrix))

    def log_determinant(self) -> Tensor:
        if self._plain:
            return _log_determinant(self._factor)
        return _LogDeterminant.apply(self._matrix, self._factor)


class Solution(NamedTuple):
    """A ridge regression at one prior and one noise.

    Attributes:
        coefficients: (..., features, columns).
        log_evidence: Computes it, (..., features), at the likeliest common scale of the prior and
            the noise.
    """

    coefficients: Tensor
    log_evidence: Callable[[], Tensor]


def ridge(design: Tensor, values: Tensor, count: Tensor) -> Callable[[Tensor, Tensor], Solution]:
    """A map from the logits of each pair of columns' prior variance, and the noise's, to the fit.

    `design` is (..., features or 1, samples, columns) and `values` is (..., features, samples).
    All but `count` of the samples are rows of zeros. The system is among the samples or among the
    columns, whichever are fewer. In the second case the samples are read once for all priors.
    """

    def evidence(system: System, noise: Tensor, waves: Tensor) -> Tensor:
        # yᵀK⁻¹y, where K is the covariance of the samples y.
        residuals = values - einsum(design, waves, "... sample column, ... column -> ... sample")
        misfit = (values * residuals).sum(-1, keepdim=True) / noise
        scale = (misfit / count).where(misfit > 0, 1)
        cost = count * (1 + scale.log()) + (count - min(design.shape[-2:])) * noise.log()
        return (-(cost[..., 0] + system.log_determinant()) / 2).where(misfit[..., 0] != 0, 0)

    def among_samples(logits: Tensor, noise: Tensor) -> Solution:
        weighted = design * logits.softmax(-1).repeat_interleave(2, -1)[..., None, :]
        system = System(weighted @ design.mT, noise)
        waves = _combine(system.solve(values[..., None])[..., 0], weighted)
        return Solution(waves, partial(evidence, system, noise, waves))

    if design.shape[-2] <= design.shape[-1]:
        return among_samples
    gram, moments = design.mT @ design, _combine(values, design)

    def among_columns(logits: Tensor, noise: Tensor) -> Solution:
        # Scaled by the prior's root, so that a variance may fall to zero.
        root = (logits.log_softmax(-1) / 2).exp().repeat_interleave(2, -1)
        system = System(gram * root[..., None] * root[..., None, :], noise)
        waves = root * system.solve((root * moments)[..., None])[..., 0]
        return Solution(waves, partial(evidence, system, noise, waves))

    return among_columns


def _combine(weights: Tensor, rows: Tensor) -> Tensor:
    return einsum(weights, rows, "... sample, ... sample column -> ... column")


def _log_determinant(factor: Tensor) -> Tensor:
    return 2 * factor.diagonal(0, -2, -1).log().sum(-1)


class _Solve(torch.autograd.Function):
    """A solve whose gradient is one more solve, since that of the factoring costs far more."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
        solution = torch.cholesky_solve(columns, factor)
        ctx.save_for_backward(matrix, factor, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, Tensor]:
        matrix, factor, solution = ctx.saved_tensors
        by_columns = _Solve.apply(matrix, factor, upstream)
        return -by_columns @ solution.mT, None, by_columns


class _LogDeterminant(torch.autograd.Function):
    """Its gradient, the inverse, is likewise one more solve."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, factor: Tensor) -> Tensor:
        ctx.save_for_backward(matrix, factor)
        return _log_determinant(factor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        matrix, factor = ctx.saved_tensors
        identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
        return upstream[..., None, None] * _Solve.apply(matrix, factor, identity), None
