"""Which runs the comparison is made of."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from . import koopman, neural, ours, sindy
from .cases import CASES, Case
from .results import Figures, Results
from .scores import miss, score

# The regulariser trains for STEPS steps. Rivals get the quarter more time that it aims to cost.
STEPS, BUDGET = 600, 750
# Each neural rival chooses its settings once, on these cases, with a seed that is not tested.
TUNING = {
    f"{name}, tuning": replace(CASES[name], noise=0.03)
    for name in ("coupled van der Pol", "warped rotors")
}
TUNING_SEED = 100
# The race is to this error. The regulariser tries these numbers of steps before its usual one.
GOAL, SHORT_RUNS = 0.1, (1, 60)
# A rival that misses it gets this much time, to bound how far behind it is.
LONGEST = 4 * BUDGET
FEW, MANY = 32, 512

REGULARISER, TORUS = "regulariser", "torus alone"
REGULARISER_ON_FEW, PLAIN_ON_MANY = f"{REGULARISER} on {FEW}", f"plain on {MANY}"
CLASSICAL = {
    "SINDy": partial(sindy.candidates, sindy.strong),
    "weak SINDy": partial(sindy.candidates, sindy.weak),
    "extended DMD": koopman.candidates,
}
RIVALS = (*neural.NEURAL, *CLASSICAL)


def is_ours(method: str) -> bool:
    return method.startswith((REGULARISER, TORUS))


def lasting(method: str, steps: int) -> str:
    """The name of a method's run with another budget than its usual one."""
    return f"{method} for {steps}"


def tuned(results: Results, method: str) -> dict[str, float]:
    """A neural rival's settings with the least error on validation recordings."""

    def trial(case: Case, settings: dict[str, float]) -> Figures:
        model, _ = neural.train(method, settings, *case.training(TUNING_SEED), TUNING_SEED, BUDGET)
        return {"error": miss(model, case.validation(TUNING_SEED))}

    def error(settings: dict[str, float]) -> float:
        runs = (
            results.obtain(
                name, f"{method} {settings}", TUNING_SEED, partial(trial, case, settings)
            )
            for name, case in TUNING.items()
        )
        return math.prod(run["error"] for run in runs)

    return min(neural.NEURAL[method][1], key=error)


def run_neural(results: Results, system: str, seed: int) -> None:
    """The usual runs, and those of the race, for which the best rival may go on to LONGEST."""
    case, obtain = CASES[system], partial(results.obtain, system, seed=seed)

    def run(method: str, budget: int, *count: int) -> Figures:
        settings = tuned(results, method)
        model, steps = neural.train(method, settings, *case.training(seed, *count), seed, budget)
        return {**score(case, model), "settings": settings, "steps": steps, "time": budget}

    def error_after(method: str, budget: int) -> float:
        name = method if budget == BUDGET else lasting(method, budget)
        return obtain(name, run=partial(run, method, budget))["error"]

    def halve_while_it_arrives(method: str, budget: int) -> None:
        while error_after(method, budget) <= GOAL:
            budget //= 2

    for method in neural.NEURAL:
        halve_while_it_arrives(method, BUDGET)
    best = min(neural.NEURAL, key=lambda method: error_after(method, BUDGET))
    if error_after(best, BUDGET) > GOAL:
        halve_while_it_arrives(best, LONGEST)
    obtain(PLAIN_ON_MANY, run=partial(run, "plain", BUDGET, MANY))


def run_classical(results: Results, system: str, seed: int) -> None:
    case = CASES[system]

    def run(candidates: Callable) -> Figures:
        t, x = case.training(seed)
        models, validation = dict(candidates(t.double(), x.double())), case.validation(seed)
        best = min(models, key=lambda name: miss(models[name], validation))
        return {**score(case, models[best]), "settings": best, "tried": len(models)}

    for method, candidates in CLASSICAL.items():
        results.obtain(system, method, seed, partial(run, candidates))


def run_ours(results: Results, system: str, seed: int) -> None:
    case, obtain = CASES[system], partial(results.obtain, system, seed=seed)
    train = partial(ours.regularised, case, seed)
    obtain(TORUS, run=partial(ours.torus_alone, case, seed))
    obtain(REGULARISER, run=partial(train, STEPS))
    obtain(REGULARISER_ON_FEW, run=partial(train, STEPS, FEW))
    for steps in SHORT_RUNS:
        if obtain(lasting(REGULARISER, steps), run=partial(train, steps))["error"] <= GOAL:
            break
