"""Polynomial fields by PySINDy, from estimated derivatives and in the weak form."""

import math
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import pysindy
import torch
from pysindy.utils import AxesArray
from torch import Tensor

from .scores import Model
from systems import Field

DEGREES, THRESHOLDS = (2, 3, 5, 7), (0.001, 0.03, 0.1, 0.3)
# More terms than this are not determined by the 1,344 samples.
MOST_TERMS = 500
# A state with more channels than the last of these is cut to its principal components.
RANKS = (4, 6, 8)
# What is outside those components decays at this rate, faster than any case attracts.
DECAY = 5.0
# These are fields in continuous time, so they get the finer steps that the true ones get.
SUBSTEPS = 3

# Rows of features, and the derivatives that they should explain, for each setting of a form.
Form = Callable[[np.ndarray, np.ndarray, pysindy.PolynomialLibrary], Iterator[tuple]]


def strong(t: np.ndarray, x: np.ndarray, library: pysindy.PolynomialLibrary) -> Iterator[tuple]:
    methods = {"sixth-order differences": pysindy.FiniteDifference(order=6)}
    for window, order in ((5, 3), (9, 4), (11, 3)):
        smoother = {"window_length": window, "polyorder": order, "axis": 0}
        method = pysindy.SmoothedFiniteDifference(order=4, smoother_kws=smoother)
        methods[f"smoothed over {window}"] = method
    for name, method in methods.items():
        # One-sided differences are far noisier, so the two samples at each end are left out.
        slopes = method(np.hstack(x), t)[2:-2].reshape(-1, x.shape[-1])
        states = np.asarray(method.smoothed_x_)[2:-2].reshape(-1, x.shape[-1])
        yield name, library.transform(states), slopes


def weak(t: np.ndarray, x: np.ndarray, library: pysindy.PolynomialLibrary) -> Iterator[tuple]:
    # The integrals are linear, and slow in PySINDy, so they are taken once, of unit impulses.
    impulses = AxesArray(np.eye(len(t)), {"ax_time": 0, "ax_coord": 1})
    terms = np.asarray(library.transform(np.vstack(x))).reshape(*x.shape[:2], -1)
    for half_width, power in ((0.3, 2), (0.5, 2), (0.5, 4), (0.8, 3)):
        np.random.seed(0)  # noqa: NPY002, PySINDy draws its windows from the global generator.
        integrals = pysindy.WeakPDELibrary(
            pysindy.IdentityLibrary(), spatiotemporal_grid=t, K=20, H_xt=half_width, p=power
        )
        of_values = np.asarray(integrals.fit([impulses]).transform([impulses])[0])
        of_slopes = np.asarray(integrals.convert_u_dot_integral(impulses))
        name = f"half-width {half_width}, power {power}"
        yield name, np.vstack(of_values @ terms), np.vstack(of_slopes @ x)


def polynomial(powers: np.ndarray, coefficients: np.ndarray) -> Field:
    """PySINDy's model as a function of a batch, which is far faster than its `simulate`."""
    used = coefficients.any(0)
    # Each term lists its factors, counted from 1 and padded with 0 for the constant.
    factors = torch.zeros(len(powers), powers.sum(1).max(), dtype=torch.long)
    for row, term in zip(factors, torch.from_numpy(powers), strict=True):
        row[: term.sum()] = 1 + torch.repeat_interleave(term)
    factors, weights = factors[used], torch.from_numpy(coefficients[:, used].T.copy())
    return lambda x: torch.nn.functional.pad(x, (1, 0), value=1)[..., factors].prod(-1) @ weights


def lifted(field: Field, mean: Tensor, basis: Tensor) -> Field:
    def whole(x: Tensor) -> Tensor:
        components = (x - mean) @ basis
        return (field(components) + DECAY * components) @ basis.T - DECAY * (x - mean)

    return whole


def fields(form: Form, t: Tensor, x: Tensor) -> Iterator[tuple[str, Field]]:
    size = x.shape[-1]
    for degree in (d for d in DEGREES if math.comb(size + d, d) <= MOST_TERMS):
        library = pysindy.PolynomialLibrary(degree).fit(x[0].numpy())
        problems = form(t.numpy(), x.numpy(), library)
        for (name, features, slopes), threshold in product(problems, THRESHOLDS):
            fit = pysindy.STLSQ(threshold).fit(np.asarray(features), np.asarray(slopes))
            field = polynomial(library.powers_, fit.coef_)
            yield f"degree {degree}, {name}, threshold {threshold}", field


def candidates(form: Form, t: Tensor, x: Tensor) -> Iterator[tuple[str, Model]]:
    """A model for each setting."""
    if x.shape[-1] <= RANKS[-1]:
        yield from ((name, Model.of_field(field, SUBSTEPS)) for name, field in fields(form, t, x))
        return
    mean = x.mean((0, 1))
    directions = torch.linalg.svd((x - mean).flatten(0, 1), full_matrices=False).Vh.T
    for rank in RANKS:
        basis = directions[:, :rank]
        for name, field in fields(form, t, (x - mean) @ basis):
            yield f"rank {rank}, {name}", Model.of_field(lifted(field, mean, basis), SUBSTEPS)
