"""The factory that Lightning calls for every Trainer in the environment.

It must cost nothing in unrelated programs and never raise, so it imports only what it supplies.
"""

import os
import sys
import warnings
from importlib import import_module
from itertools import count

VARIABLE = "TORCHDYN_TORUS"
# What the variable may ask for, and each callback's public name.
CHOICES = {"regularizer": "TorusRegularizer", "monitor": "NormalFrameMonitor"}
_numbers = count(1)


def callbacks() -> list[object]:
    """The correction if `WFB` has been imported, and whatever `TORCHDYN_TORUS` lists."""
    asked = os.environ.get(VARIABLE, "").lower().replace(",", " ").split()
    if "off" in asked:
        return []
    if unknown := [word for word in asked if word not in CHOICES]:
        known = ", ".join([*CHOICES, "off"])
        warnings.warn(f"{VARIABLE} lists {unknown}, which is ignored. Use: {known}.", stacklevel=1)
    names = ["LaplacianCorrection"] * ("torchdyn_torus.waves.wfb" in sys.modules)
    names += [name for word, name in CHOICES.items() if word in asked]
    supplied = [getattr(import_module("torchdyn_torus"), name)() for name in names]
    for callback in supplied:
        callback.supplied = next(_numbers)
    return supplied
