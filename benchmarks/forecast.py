"""Long forecasts with and without the regulariser. Prints a table of docs/benchmarks.md."""

import argparse
import logging
import time
import warnings
from statistics import median

import torch

from torchdyn_torus import TorusRegularizer, fit_torus

from systems import STEP, SYSTEMS, System, forecast_error, future, record, spread
from training import Learner, loader, network, trainer

STEPS = 600
HORIZON = 1001


# The callback's default, and its two other ways.
VARIANTS = {"Projection": {}, "Loss alone": {"loss": {}, "project": False}, "Both": {"loss": {}}}


def train(system: System, seed: int, options: dict | None) -> tuple[float, float]:
    """The forecast error and the seconds of one training, with the callback unless no options."""
    t, x = record(system, seed=seed)
    model = Learner(t, network(x.shape[-1], seed=seed), STEPS)
    began = time.perf_counter()
    callbacks = [] if options is None else [TorusRegularizer(t, x, **options)]
    trainer(*callbacks, max_steps=STEPS).fit(model, loader(x))
    seconds = time.perf_counter() - began
    return forecast_error(system, model.net, HORIZON), seconds


def torus_alone(system: System, seed: int) -> float:
    truth, torus = future(system, HORIZON), fit_torus(*record(system, seed=seed)).torus
    guess = torus.forecast(truth[:, 0], STEP * torch.arange(HORIZON))
    return float((guess - truth).square().mean().sqrt()) / spread(system)


def row(system: System, seeds: range) -> list[str]:
    # A seed's runs follow one another, so that a drift in the machine's speed cancels.
    ways = (None, *VARIANTS.values())
    plain, *variants = zip(*([train(system, s, way) for way in ways] for s in seeds), strict=True)
    cells = [f"{median(error for error, _ in plain):.3f}"]
    for runs in variants:
        pairs = list(zip(runs, plain, strict=True))
        error = median(ours[0] for ours, _ in pairs)
        cost = median(ours[1] / theirs[1] for ours, theirs in pairs)
        lost = sum(ours[0] > theirs[0] for ours, theirs in pairs)
        cells.append(f"{error:.3f} ({cost:.2f}×)" + f", {lost} lost" * (lost > 0))
    return [*cells, f"{median(torus_alone(system, seed) for seed in seeds):.3f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    print(f"| System | Plain | {' | '.join(VARIANTS)} | Torus alone |\n" + "|---" * 6 + "|")
    for name, system in SYSTEMS.items():
        print(f"| {name} | {' | '.join(row(system, seeds))} |", flush=True)
