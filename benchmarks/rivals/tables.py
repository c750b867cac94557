"""The finished runs as the Markdown tables of docs/comparison.md."""

import math
from collections.abc import Iterable, Iterator
from statistics import median

from .bound import least_error
from .cases import CASES
from .neural import NEURAL
from .results import Figures, Results
from .schedule import (
    FEW,
    GOAL,
    MANY,
    PLAIN_ON_MANY,
    REGULARISER,
    REGULARISER_ON_FEW,
    RIVALS,
    TORUS,
)
from .scores import HORIZON, top_exponent
from systems import future

METHODS = (*RIVALS, TORUS, REGULARISER)
# The targets, as the regulariser's figure over that of the best rival, the torus, plain training
# and the fastest neural rival.
OF_RIVAL, OF_TORUS, OF_PLAIN, OF_TIME = 0.5, 1.3, 1.25, 0.1


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = [name[0].upper() + name[1:] for name in header]
    lines = [f"| {' | '.join(cells)} |" for cells in (names, *rows)]
    return "\n".join([f"### {title}\n", lines[0], "|---" * len(names) + "|", *lines[1:]])


def number(value: float) -> str:
    if not math.isfinite(value):
        return "–" if math.isnan(value) else "∞"
    return (f"{value:,.0f}" if 1e4 > abs(value) >= 9.95 else f"{value:#.2g}").replace("-", "−")


def against(ratio: float, target: float) -> str:
    """A ratio, in bold where it misses its target."""
    text = f"{ratio:.2f}" if 0.1 <= ratio < 10 else number(ratio)
    return text if ratio <= target else f"**{text}**"


def figure(results: Results, system: str, method: str, name: str = "error") -> float:
    """The median over the seeds that have the figure."""
    values = (run.get(name, math.nan) for run in results.of(system, method).values())
    return median([value for value in values if not math.isnan(value)] or [math.nan])


def systems() -> Iterator[list[str]]:
    for name, case in CASES.items():
        sizes = (str(future(case.system, HORIZON).shape[-1]), str(case.dim), f"{case.noise:.0%}")
        exponent = number(top_exponent(case, case.system.field, substeps=3))
        yield [name, *sizes, exponent, "yes" if case.held_out else "no"]


def by_method(results: Results, name: str, methods: Iterable[str]) -> Iterator[list[str]]:
    for system in CASES:
        yield [system, *(number(figure(results, system, method, name)) for method in methods)]


def ratios(results: Results) -> Iterator[list[str]]:
    for system in CASES:
        errors = {method: figure(results, system, method) for method in METHODS}
        ours, best = errors[REGULARISER], min(RIVALS, key=errors.get)
        theirs = results.of(system, best)
        runs = results.of(system, REGULARISER)
        won = sum(run["error"] < theirs[seed]["error"] for seed, run in runs.items())
        yield [
            system,
            best,
            against(ours / errors[best], OF_RIVAL),
            f"{won} of {len(runs)}",
            against(ours / min(errors[method] for method in NEURAL), OF_RIVAL),
            against(ours / errors[TORUS], OF_TORUS),
            against(figure(results, system, REGULARISER, "cost"), OF_PLAIN),
        ]


def bounds(results: Results, seeds: range) -> Iterator[list[str]]:
    """Root mean squares over the seeds, since that is what the bound is for."""

    def pooled(errors: Iterable[float]) -> float:
        return math.hypot(*errors) / len(seeds) ** 0.5

    for system, case in CASES.items():
        if case.noise:
            errors = {
                method: pooled(results.of(system, method)[seed]["error"] for seed in seeds)
                for method in (REGULARISER, *RIVALS)
            }
            least = pooled(least_error(case, seed) for seed in seeds)
            over = (errors[REGULARISER], min(errors[rival] for rival in RIVALS))
            yield [system, number(least), *(f"{error / least:.2f}" for error in over)]


def data_needed(results: Results) -> Iterator[list[str]]:
    for system in CASES:
        ours, plain = (figure(results, system, way) for way in (REGULARISER_ON_FEW, PLAIN_ON_MANY))
        yield [system, number(ours), number(plain), against(ours / plain, 1)]


def attempts(results: Results, system: str, seed: int, *methods: str) -> list[Figures]:
    """The runs of some methods with any budget, the shortest first."""
    runs = (
        run
        for (name, method, its_seed), run in results.runs.items()
        if (name, its_seed) == (system, seed) and method.split(" for ")[0] in methods
    )
    return sorted(runs, key=lambda run: (run["time"], run["error"]))


def arrival(runs: list[Figures]) -> float:
    """The time of the first run to reach the goal."""
    return next((run["time"] for run in runs if run["error"] <= GOAL), math.inf)


def race(results: Results, system: str, seed: int) -> str:
    rivals = attempts(results, system, seed, *NEURAL)
    ours, theirs = arrival(attempts(results, system, seed, REGULARISER)), arrival(rivals)
    if math.isinf(ours):
        return "neither" if math.isinf(theirs) else "**lost**"
    if math.isinf(theirs):
        return f"{ours:,.0f}: under {math.ceil(100 * ours / rivals[-1]['time']) / 100:.2f}"
    return f"{ours:,.0f}: {against(ours / theirs, OF_TIME)}"


def tables(results: Results, seeds: range) -> Iterator[str]:
    header = ("system", "channels", "frequencies", "noise", "top exponent", "held out")
    yield table("Systems", header, systems())
    yield table("Forecast error", ("system", *METHODS), by_method(results, "error", METHODS))
    over = [f"over {what}" for what in ("its error", "the best neural error", "the torus's error")]
    header = ("system", "best rival", over[0], "seeds won", *over[1:], "cost")
    yield table("The regulariser against its targets", header, ratios(results))
    header = ("system", "bound", "regulariser over it", "best rival over it")
    yield table("What the noise allows", header, bounds(results, seeds))
    header = ("system", f"regulariser, {FEW} recordings", f"plain, {MANY} recordings", "ratio")
    yield table("Data needed", header, data_needed(results))
    header = ("system", *(f"seed {seed}" for seed in seeds))
    rows = ([system, *(race(results, system, seed) for seed in seeds)] for system in CASES)
    yield table(f"Time to an error of {GOAL}", header, rows)
    for title, name in (("Phase drift", "drift"), ("One-step error", "one step")):
        yield table(title, ("system", *METHODS), by_method(results, name, METHODS))
    fields = [method for method in METHODS if method not in (TORUS, "extended DMD")]
    yield table("Top exponent", ("system", *fields), by_method(results, "exponent", fields))
