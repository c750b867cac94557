"""Long forecasts with and without the regulariser. Prints the table in docs/benchmarks.md."""

import argparse
import logging
import time
import warnings
from statistics import median

import torch

from torchdyn_torus import TorusRegularizer

from systems import STEP, SYSTEMS, System, forecast_error, future, record, spread
from training import Learner, loader, network, trainer

STEPS = 600
HORIZON = 1001


def run(system: System, seed: int) -> tuple[float, float, float, float]:
    """The errors of the plain model, the regularised one and the torus, and the time ratio."""
    t, x = record(system, seed=seed)
    errors, seconds = [], []
    for regularised in (False, True):
        model = Learner(t, network(x.shape[-1], seed=seed), STEPS)
        began = time.perf_counter()
        callbacks = [TorusRegularizer(t, x)] if regularised else []
        trainer(*callbacks, max_steps=STEPS).fit(model, loader(x))
        seconds.append(time.perf_counter() - began)
        errors.append(forecast_error(system, model.net, HORIZON))
    truth, torus = future(system, HORIZON), callbacks[0].torus
    guess = torus.forecast(truth[:, 0], STEP * torch.arange(HORIZON)) if torus else torch.nan
    alone = float((guess - truth).square().mean().sqrt()) / spread(system)
    return errors[0], errors[1], alone, seconds[1] / seconds[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    print("| System | Plain | Regularised | Torus alone | Seeds won | Time over plain |")
    print("|---|---|---|---|---|---|")
    for name, system in SYSTEMS.items():
        runs = [run(system, seed) for seed in seeds]
        plain, ours, alone, cost = map(median, zip(*runs, strict=True))
        won = f"{sum(row[1] < row[0] for row in runs)} of {len(runs)}"
        print(
            f"| {name} | {plain:.3f} | {ours:.3f} | {alone:.3f} | {won} | {cost:.2f} |", flush=True
        )
