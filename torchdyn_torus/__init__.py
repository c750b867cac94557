"""Invariant tori and wave layers for torchdyn and Lightning.

Names load on first use, so that each user pays only for the libraries that they need.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .errors import NoTorusError, NoTorusWarning, ProjectionWarning, SolverWarning
    from .fitting.fit import TorusFit, fit_torus
    from .fitting.result import Band
    from .geometry.torus import Torus
    from .plugins.laplacian import LaplacianCorrection
    from .plugins.monitor import NormalFrameMonitor
    from .plugins.regularizer import TorusRegularizer
    from .projection.projector import project
    from .projection.report import Projection
    from .stability.newton import find_torus
    from .stability.normal import NormalFrame, normal_frame
    from .stability.report import Report
    from .training.loss import TorusLoss
    from .training.regularizer import Regularizer, regularize
    from .waves.comb import WaveComb
    from .waves.laplacian import apply_laplacian
    from .waves.mixture import WaveMixture
    from .waves.regression import WaveRegression
    from .waves.scan import WaveScan
    from .waves.wfb import WFB

_HOMES = {
    "Regularizer": ".training.regularizer",
    "regularize": ".training.regularizer",
    "Band": ".fitting.result",
    "Report": ".stability.report",
    "NormalFrame": ".stability.normal",
    "normal_frame": ".stability.normal",
    "find_torus": ".stability.newton",
    "TorusLoss": ".training.loss",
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
    "Projection": ".projection.report",
    "ProjectionWarning": ".errors",
    "SolverWarning": ".errors",
    "Torus": ".geometry.torus",
    "TorusFit": ".fitting.fit",
    "TorusRegularizer": ".plugins.regularizer",
    "fit_torus": ".fitting.fit",
    "project": ".projection.projector",
}

__all__ = [
    "WFB",
    "Band",
    "LaplacianCorrection",
    "NoTorusError",
    "NoTorusWarning",
    "NormalFrame",
    "NormalFrameMonitor",
    "Projection",
    "ProjectionWarning",
    "Regularizer",
    "Report",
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
    "regularize",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
