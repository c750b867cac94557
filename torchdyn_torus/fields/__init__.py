"""Any vector field as a function of the state, with its solver's steps and its forcing."""

from .adapter import Field, Weights, gradients, linearised
from .float64 import Precise, precise
from .stepping import Stepping, is_neural_ode, runge_kutta

__all__ = [
    "Field",
    "Precise",
    "Stepping",
    "Weights",
    "gradients",
    "is_neural_ode",
    "linearised",
    "precise",
    "runge_kutta",
]
