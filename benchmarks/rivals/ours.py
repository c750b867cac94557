"""The package's own rows, with every option at its default."""

import math
import time
import warnings

import torch
from torch import Tensor

from torchdyn_torus import NoTorusError, TorusRegularizer, fit_torus

from .cases import RECORDINGS, Case
from .neural import Stopwatch, as_model, step_seconds
from .results import Figures
from .scores import Model, score
from systems import STEP
from training import Learner, loader, network, trainer


def regularised(case: Case, seed: int, steps: int, count: int = RECORDINGS) -> Figures:
    """Its `time` is in plain steps, and its `cost` is over that of the training loop within it."""
    t, x = case.training(seed, count)
    unit, loop = step_seconds(t, x), Stopwatch()
    learner = Learner(t, network(x.shape[-1], seed=seed), steps)
    with warnings.catch_warnings(record=True) as caught:
        began = time.process_time()
        trainer(TorusRegularizer(t, x), loop, max_steps=steps).fit(learner, loader(x))
        seconds = time.process_time() - began
    return {
        **score(case, as_model(learner.net)),
        "time": seconds / unit,
        "cost": seconds / loop.seconds,
        "warnings": [str(w.message) for w in caught if "torus" in w.category.__module__],
    }


def torus_alone(case: Case, seed: int) -> Figures:
    try:
        torus = fit_torus(*case.training(seed)).torus
    except NoTorusError as error:
        return {"error": math.inf, "warnings": [str(error)]}

    def forecast(start: Tensor, samples: int) -> Tensor:
        return torus.forecast(start, STEP * torch.arange(samples, dtype=torch.float64))

    return score(case, Model(forecast))
