"""From the collocation loss alone to the full method, a part at a time, on two rotors.

The data are noisy values of the field near its torus. Prints a table of docs/benchmarks.md.
"""

import argparse
import copy
import math
import warnings
from statistics import median

import torch
from torch import nn

from torchdyn_torus import NoTorusError, Torus, TorusLoss, find_torus, normal_frame, project

from systems import STEP, SYSTEMS, future, orbits, spread
from training import network

SYSTEM = SYSTEMS["two rotors"]
STATES, WITHIN, NOISE, STEPS, HORIZON = 512, 0.05, 0.05, 1400, 1001
# K starts this far from the truth in each coefficient. Its frequencies are the true ones.
START_ERROR = 0.02
TRUTH = Torus.from_function(
    lambda theta: torch.stack([theta.cos(), theta.sin()], -1).flatten(1), SYSTEM.frequencies
)
LOSSES = {
    "plain": None,
    "R alone": {"normal_weight": 0},
    "R and S": {},
    "R and S, K learned": {"learn_torus": True},
}


def train(options: dict | None, seed: int) -> tuple[nn.Module, Torus]:
    net = network(4, seed=seed)
    radii = 1 + WITHIN * (2 * torch.rand(STATES, 2) - 1) / math.sqrt(2)
    x = TRUTH(math.tau * torch.rand(STATES, 2)) * radii.repeat_interleave(2, 1)
    values = SYSTEM.field(x)
    values = values + NOISE * values.std() * torch.randn_like(values)
    start = copy.deepcopy(TRUTH)
    start.coefficients += START_ERROR * torch.randn_like(start.coefficients)
    loss = TorusLoss(start, **(options or {}))
    groups = [{"params": net.parameters()}, {"params": loss.parameters(), "lr": 2e-3}]
    optimizer = torch.optim.Adam(groups, 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        ((net(x) - values).square().mean() + (0 if options is None else loss(net))).backward()
        optimizer.step()
        schedule.step()
    return net, loss.torus


@torch.no_grad()
def figures(net: nn.Module) -> list[float]:
    truth = future(SYSTEM, HORIZON)
    guess = orbits(net, truth[:, 0].float(), HORIZON, 1).double()
    misses = (guess - truth).square().mean((0, 2)) / spread(SYSTEM) ** 2
    planes, true_planes = (torch.view_as_complex(x.unflatten(-1, (2, 2))) for x in (guess, truth))
    drift = (planes * true_planes.conj()).angle().diff(dim=1)
    drift = ((drift + math.pi) % math.tau - math.pi).sum(1).abs().mean()
    states = truth[:, ::20].flatten(0, 1)
    one_step = orbits(net, states.float(), 2, 1)[:, 1] - orbits(SYSTEM.field, states, 2)[:, 1]
    try:
        top = normal_frame(net, find_torus(net, TRUTH, tolerance=1e-5)).exponents[0]
    except NoTorusError:
        top = math.nan
    distance = (planes.abs() - 1).norm(dim=-1).max()
    sizes = (misses.mean().sqrt(), misses[-1].sqrt(), drift, one_step.std() / spread(SYSTEM))
    return [float(value) for value in (*sizes, distance, top)]


def run(seed: int) -> dict[str, list[float]]:
    rows = {}
    for name, options in LOSSES.items():
        net, torus = train(options, seed)
        rows[name] = figures(net)
    for name, lock in (("then projection", False), ("then projection and lock", True)):
        project(projected := copy.deepcopy(net), torus, lock=lock, step=STEP)
        rows[name] = figures(projected)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    torch.set_num_threads(1)
    warnings.simplefilter("always")
    runs = [run(seed) for seed in range(parser.parse_args().seeds)]
    print(
        "| Method | RMSE | Final error | Phase drift | One-step error | Furthest | Top exponent |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in runs[0]:
        *sizes, tops = zip(*(rows[name] for rows in runs), strict=True)
        found = [top for top in tops if not math.isnan(top)]
        exponent = f"{median(found):+.2f}".replace("-", "−") if found else "no torus"
        exponent += f" ({len(found)} of {len(tops)})" * (0 < len(found) < len(tops))
        print(f"| {name} |", *(f"{median(column):.2g} |" for column in sizes), f"{exponent} |")
