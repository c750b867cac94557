"""Invariant tori and wave layers for torchdyn and Lightning.

Names load on first use, so that each user pays only for the libraries that they need.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .errors import NoTorusError, NoTorusWarning, ProjectionWarning, SolverWarning
    from .plugins.laplacian import LaplacianCorrection
    from .plugins.monitor import NormalFrameMonitor
    from .plugins.regularizer import TorusRegularizer
    from .torus.fitting.fit import TorusFit, fit_torus
    from .torus.loss import TorusLoss
    from .torus.projecting.projection import Projection, project
    from .torus.series import Torus
    from .torus.stability.newton import find_torus
    from .torus.stability.normal import NormalFrame, normal_frame
    from .waves.comb import WaveComb
    from .waves.laplacian import apply_laplacian
    from .waves.mixture import WaveMixture
    from .waves.regression import WaveRegression
    from .waves.scan import WaveScan
    from .waves.wfb import WFB

_HOMES = {
    "NormalFrame": ".torus.stability.normal",
    "normal_frame": ".torus.stability.normal",
    "find_torus": ".torus.stability.newton",
    "TorusLoss": ".torus.loss",
    "NormalFrameMonitor": ".plugins.monitor",
    "LaplacianCorrection": ".plugins.laplacian",
    "WFB": ".waves.wfb",
    "WaveComb": ".waves.comb",
    "WaveMixture": ".waves.mixture",
    "WaveRegression": ".waves.regression",
    "WaveScan": ".waves.scan",
    "apply_laplacian": ".waves.laplacian",
    "NoTorusError": ".errors",
    "NoTorusWarning": ".errors",
    "Projection": ".torus.projecting.projection",
    "ProjectionWarning": ".errors",
    "SolverWarning": ".errors",
    "Torus": ".torus.series",
    "TorusFit": ".torus.fitting.fit",
    "TorusRegularizer": ".plugins.regularizer",
    "fit_torus": ".torus.fitting.fit",
    "project": ".torus.projecting.projection",
}

__all__ = [
    "WFB",
    "LaplacianCorrection",
    "NoTorusError",
    "NoTorusWarning",
    "NormalFrame",
    "NormalFrameMonitor",
    "Projection",
    "ProjectionWarning",
    "SolverWarning",
    "Torus",
    "TorusFit",
    "TorusLoss",
    "TorusRegularizer",
    "WaveComb",
    "WaveMixture",
    "WaveRegression",
    "WaveScan",
    "apply_laplacian",
    "find_torus",
    "fit_torus",
    "normal_frame",
    "project",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
