"""The forecast error that the noise of the recordings leaves to any unbiased method."""

from functools import cache

import torch

from torchdyn_torus import Torus, find_torus

from .cases import Case
from .scores import HORIZON
from systems import STEP, future, record


@cache
def true_torus(case: Case) -> Torus:
    return find_torus(case.system.field, future(case.system, HORIZON)[0, 0], tolerance=1e-4)


def least_error(case: Case, seed: int) -> float:
    """The root mean square error, in spreads, of frequencies at the Cramér–Rao bound.

    The shape of the torus counts as known, so that only ω and each recording's phases are
    estimated. A method can do better only if its equations tie ω to that shape, or on more data.
    """
    torus = true_torus(case)
    t, clean = record(case.system, noise=0, seed=seed)
    tangents = torus.tangents(torus.phase(clean.double()))
    jacobian = torch.cat([tangents, tangents * t[:, None, None]], -1).flatten(1, 2)
    # Each recording's information about ω, with its own phases profiled out.
    own = torch.linalg.inv(jacobian.mT @ jacobian)[:, torus.dim :, torus.dim :]
    covariance = case.noise**2 * torch.linalg.inv(torch.linalg.inv(own).sum(0))

    ahead = torus.tangents(torus.phase(future(case.system, HORIZON)[:, ::10]))
    times = STEP * torch.arange(HORIZON)[::10, None]
    return float((times**2 * (ahead @ covariance * ahead).sum(-1)).mean().sqrt())
