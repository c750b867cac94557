"""Fields with physics in them, as trained and as regularised. Prints the table of refinement.md."""

import argparse
import copy
import logging
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor, nn
from torchdyn.models import HNN

from torchdyn_torus import regularize

from systems import STEP, Field, orbits
from training import Learner, loader, network, trainer

STEPS = 500
SAMPLES = 300
WINDOW = 10
NOISE = 0.02
# Forecasts of the recorded orbit and of the others, in samples.
ON, OFF = 1200, 200


class GreyBox(nn.Module):
    """Known terms with constants to learn, and a network that starts near zero."""

    def __init__(self, terms: Callable[..., list[Tensor]], guess: list[float], seed: int) -> None:
        super().__init__()
        self.terms, self.constants = terms, nn.Parameter(torch.tensor(guess))
        self.rest = network(2, 32, seed)
        nn.init.zeros_(self.rest[-1].weight), nn.init.zeros_(self.rest[-1].bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack(self.terms(*self.constants, *x.unbind(-1)), -1) + 0.1 * self.rest(x)


def brusselator(a, b, u, v):
    return [a - (b + 1) * u + u * u * v, b * u - u * u * v]


def fitzhugh(current, leak, v, w):
    return [2 * (v - v**3 / 3 - w + current), 0.5 * (v + 0.7 - leak * w)]


def pendulum(gravity, drag, angle, speed):
    return [speed, -gravity * angle.sin() - drag * speed * speed.abs()]


def linear_drag(gravity, drag, angle, speed):
    return [speed, -gravity * angle.sin() - drag * speed]


def hamiltonian(seed: int) -> nn.Module:
    return HNN(nn.Sequential(*network(2, 32, seed)[:-1], nn.Linear(32, 1)))


def exact(terms: Callable[..., list[Tensor]], *constants: float) -> Field:
    return lambda x: torch.stack(terms(*constants, *x.unbind(-1)), -1)


@dataclass(frozen=True)
class Case:
    """The system, its model by seed, and where the recorded orbits and the others start."""

    truth: Field
    model: Callable[[int], nn.Module]
    starts: list[list[float]]
    others: list[list[float]]


CASES = {
    "Brusselator": Case(
        exact(brusselator, 1, 2.6),
        lambda seed: GreyBox(brusselator, [1.3, 2.2], seed),
        [[0.5, 3.2]],
        [[1.1, 2.2], [2.5, 2.5], [0.5, 1]],
    ),
    "FitzHugh–Nagumo": Case(
        exact(fitzhugh, 0.8, 0.8),
        lambda seed: GreyBox(fitzhugh, [0.5, 0.6], seed),
        [[1.7, 0.5]],
        [[0.3, 0.5], [-2.2, 1.8], [2, -1]],
    ),
    "pendulum with the wrong law of drag": Case(
        exact(pendulum, 3, 0.03),
        lambda seed: GreyBox(linear_drag, [2.5, 0.1], seed),
        [[1.8, 0]],
        [[0.5, 0], [2.1, 0]],
    ),
    "`HNN` on three orbits of a pendulum": Case(
        exact(pendulum, 2, 0), hamiltonian, [[0.6, 0], [1.1, 0], [1.6, 0]], [[0.85, 0], [1.35, 0]]
    ),
}


def trial(case: Case, seed: int) -> list[float]:
    """The errors on and off the recorded orbits for each method, and the share of time added."""
    on = orbits(case.truth, torch.tensor(case.starts).double(), ON)
    off = orbits(case.truth, torch.tensor(case.others).double(), OFF)
    spread, net = float(on[:, :SAMPLES].flatten(0, 1).var(0).mean().sqrt()), case.model(seed)
    t, x = STEP * torch.arange(SAMPLES), on[:, :SAMPLES].float()
    x = x + NOISE * spread * torch.randn(x.shape)
    windows, began = x.unfold(1, WINDOW, 1).mT.flatten(0, 1), time.perf_counter()
    trainer(max_steps=STEPS).fit(Learner(t[:WINDOW], net, STEPS), loader(windows, shuffle=True))
    refined, imposed, trained = copy.deepcopy(net), copy.deepcopy(net), time.perf_counter()
    regularize(refined, t, x, step=STEP)
    cost = (time.perf_counter() - trained) / (trained - began)
    if not isinstance(net, HNN):
        regularize(imposed, t, x, step=STEP, rate=0.5)

    def error(model: nn.Module, truth: Tensor) -> float:
        guess = orbits(model, truth[:, 0].float(), truth.shape[1], 1).detach()
        return float((guess - truth).square().mean().sqrt()) / spread

    return [
        *(error(model, truth) for model in (net, refined, imposed) for truth in (on, off)),
        cost,
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print("| Model | As trained | Refined | Seeds lost | Added time | With `rate=0.5` |")
    print("|---" * 6 + "|")
    for name, case in CASES.items():
        trials = [trial(case, seed) for seed in seeds]
        *errors, cost = map(median, zip(*trials, strict=True))
        cells = [f"{on:.3f}, {off:.3f}" for on, off in zip(errors[::2], errors[1::2], strict=True)]
        lost = ", ".join(str(sum(one[2 + k] > one[k] for one in trials)) for k in (0, 1))
        imposed = "no projection" if cells[2] == cells[0] else cells[2]
        print(f"| {name} | {cells[0]} | {cells[1]} | {lost} | {cost:.0%} | {imposed} |", flush=True)
