"""Extended DMD by PyDMD. Hankel DMD cannot forecast from one state, so it is not run."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np
import pydmd
import torch
from torch import Tensor

from .scores import Model
from systems import STEP

# Gaussian features: how many, and their width as a share of the states' distance from their mean.
CENTRES, WIDTHS = (0, 60, 200), (0.6, 1.2)
# In samples. A long lag lowers the share of noise in each eigenvalue.
LAGS = (1, 5, 12)
# Modes that decay more slowly than one of these rates are put on the unit circle.
NEUTRAL = (0.0, 0.05, 0.2)


def dictionary(x: Tensor, count: int, width: float) -> Callable[[Tensor], Tensor]:
    """The constant, the state itself, and Gaussians around some of the states."""
    states = x.flatten(0, 1)
    order = torch.randperm(len(states), generator=torch.Generator().manual_seed(0))
    centres, length = states[order[:count]], width * states.var(0).sum().sqrt()

    def features(y: Tensor) -> Tensor:
        bumps = (-(torch.cdist(y, centres) / length).square()).exp()
        return torch.cat([torch.ones_like(y[..., :1]), y, bumps], -1)

    return features


def spectrum(lifted: Tensor, lag: int, total: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The rates of growth, the modes, and the map from features to the modes' amplitudes."""
    before, after = (part.flatten(0, 1).T.numpy() for part in (lifted[:, :-lag], lifted[:, lag:]))
    dmd = pydmd.DMD(svd_rank=-1, tlsq_rank=len(before) * total).fit(before, after)
    modes, eigenvalues = (torch.from_numpy(part.astype(complex)) for part in (dmd.modes, dmd.eigs))
    analysis = torch.linalg.pinv(modes).T
    # The advance over one sample picks the branch of the logarithm.
    amplitudes = lifted.to(modes) @ analysis
    rough = (amplitudes[:, 1:] * amplitudes[:, :-1].conj()).sum((0, 1)).angle()
    turns = ((lag * rough - eigenvalues.angle()) / (2 * np.pi)).round()
    return (eigenvalues.log() + 2j * np.pi * turns) / (lag * STEP), modes, analysis


def forecast(
    amplitudes: Callable[[Tensor], Tensor],
    rates: Tensor,
    modes: Tensor,
    start: Tensor,
    samples: int,
) -> Tensor:
    growth = (STEP * torch.arange(samples, dtype=torch.float64)[:, None] * rates).exp()
    return (growth @ (amplitudes(start)[..., None] * modes[1 : 1 + start.shape[-1]].T)).real


def candidates(t: Tensor, x: Tensor) -> Iterator[tuple[str, Model]]:
    """A model for each setting."""
    for count, width, lag, total in product(CENTRES, WIDTHS, LAGS, (False, True)):
        if count == 0 and width != WIDTHS[0]:
            continue
        features = dictionary(x, count, width)
        rates, modes, analysis = spectrum(features(x), lag, total)

        def amplitudes(y: Tensor, features=features, analysis=analysis) -> Tensor:
            return features(y).to(analysis) @ analysis

        for neutral in NEUTRAL:
            kept = torch.where(rates.real > -neutral, 1j * rates.imag, rates)
            name = f"{count} centres, width {width}, lag {lag}, {total=}, neutral {neutral}"
            yield name, Model(partial(forecast, amplitudes, kept, modes))
