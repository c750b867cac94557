"""The time to every transverse exponent within 1e-3, against lyapynov.

Prints a table of docs/comparison.md.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import lyapynov
import numpy as np
import torch
from rivals.scores import leading_exponents
from torch import Tensor, nn

from torchdyn_torus import NoTorusError, Torus, find_torus, fit_torus, normal_frame, project

from systems import COUPLED, SYSTEMS, Field, record, settled
from training import network

ACCURACY = 1e-3
# Each side is given its best setting, and lyapynov is stopped with hindsight.
STEP_SIZES, MOST_STEPS = (0.2, 0.1, 0.05, 0.02), 320_000
TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-6)
REPEATS = 3

# A field and its Jacobian in NumPy, of (x, t), which is lyapynov's fastest input.
Pair = tuple[Callable, Callable]


def van_der_pol() -> Pair:
    return (
        lambda x, _: np.array([x[1], (1 - x[0] ** 2) * x[1] - x[0]]),
        lambda x, _: np.array([[0, 1], [-2 * x[0] * x[1] - 1, 1 - x[0] ** 2]]),
    )


def coupled() -> Pair:
    def field(x: np.ndarray, _: float) -> np.ndarray:
        a, u, b, v = x.tolist()
        forces = (1 - a * a) * u / 2 - 1.5 * a + b / 2, (1 - b * b) * v / 2 - 3.4422 * b + a / 2
        return np.array([u, forces[0], v, forces[1]])

    def jacobian(x: np.ndarray, _: float) -> np.ndarray:
        a, u, b, v = x.tolist()
        rows = [-a * u - 1.5, (1 - a * a) / 2, 0.5, 0], [0.5, 0, -b * v - 3.4422, (1 - b * b) / 2]
        return np.array([[0, 1, 0, 0], rows[0], [0, 0, 0, 1], rows[1]])

    return field, jacobian


def in_numpy(net: nn.Sequential) -> Pair:
    first, b1, second, b2, last, b3 = (weight.detach().numpy() for weight in net.parameters())

    def jacobian(x: np.ndarray, _: float) -> np.ndarray:
        inner = np.tanh(first @ x + b1)
        outer = np.tanh(second @ inner + b2)
        return ((last * (1 - outer**2)) @ second * (1 - inner**2)) @ first

    return lambda x, _: last @ np.tanh(second @ np.tanh(first @ x + b1) + b2) + b3, jacobian


def cases() -> Iterator[tuple[str, Field, Pair, Torus, Tensor]]:
    """Each with a nearby torus, which is fitted to noisy recordings, and a state on its own."""
    cycle = SYSTEMS["van der Pol"]
    near = fit_torus(*record(cycle)).torus
    yield "van der Pol", cycle.field, van_der_pol(), near, settled(cycle, 1, 0)[0]
    near, state = fit_torus(*record(COUPLED)).torus, settled(COUPLED, 1, 0)[0]
    yield "coupled van der Pol", COUPLED.field, coupled(), near, state
    project(net := network(4), near)
    yield "a network projected on it", net.double(), in_numpy(net), near, state


def timed(job: Callable[[], object]) -> float:
    def once() -> float:
        began = time.process_time()
        job()
        return time.process_time() - began

    return min(once() for _ in range(REPEATS))


def their_job(pair: Pair, state: Tensor, truth: Tensor) -> partial:
    """The shortest run from which on lyapynov's estimates stay accurate."""

    def run(size: float, steps: int, keep: bool = False) -> tuple:
        system = lyapynov.ContinuousDS(state.numpy(), 0, *pair, size)
        return lyapynov.LCE(system, len(state), 0, steps, keep)

    needed, best = MOST_STEPS // 2, None
    for size in STEP_SIZES:
        history = np.sort(run(size, 2 * needed, keep=True)[1])[:, : len(truth)]
        wrong = ~(np.abs(history - truth.sort().values.numpy()).max(1) <= ACCURACY)
        if (steps := np.flatnonzero(wrong)[-1] + 2) < needed:
            needed, best = steps, size
    if best is None:
        raise RuntimeError(f"lyapynov needs over {needed} steps. Raise MOST_STEPS.")
    return partial(run, best, needed)


def our_seconds(field: Field, start: Torus | Tensor, truth: Tensor) -> float:
    """At the loosest tolerance that is accurate enough. Infinite if none is."""

    def run(tolerance: float) -> Tensor:
        return normal_frame(field, find_torus(field, start, tolerance=tolerance)).exponents

    for tolerance in TOLERANCES:
        try:
            exponents = run(tolerance)
        except NoTorusError:
            continue
        if exponents.shape == truth.shape and (exponents - truth).abs().max() <= ACCURACY:
            return timed(partial(run, tolerance))
    return math.inf


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Field | lyapynov | From a nearby `Torus` | From one state |\n" + "|---" * 4 + "|")
    for name, field, pair, near, state in cases():
        spectrum = leading_exponents(field, state[None], len(state), samples=6000, substeps=2)
        truth = spectrum.sort(descending=True).values[near.dim :]
        job = their_job(pair, state, truth)
        ours = [our_seconds(field, start, truth) for start in (near, state)]
        theirs, (size, steps) = timed(job), job.args
        cells = (f"{seconds:.2g} s ({theirs / seconds:.0f}×)" for seconds in ours)
        print(f"| {name} | {theirs:.2g} s ({steps:,} steps of {size}) | {' | '.join(cells)} |")
