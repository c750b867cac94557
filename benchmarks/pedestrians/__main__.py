"""Repeats the paper's experiment, and prints the tables in docs/wave-experiment.md."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from torchdyn_torus.waves import inspection

from . import tracks
from .models import FeedForward, Recurrent, Wave
from .recipes import PAPER, QUICK, Recipe, Run, scores

MAIN = {
    "FFN, position": Recipe(FeedForward),
    "matched FFN, position": Recipe(partial(FeedForward, width=437)),
    "matched FFN with Δt, position": Recipe(partial(FeedForward, width=436, timed=True)),
    "GRU with Δt, position": Recipe(Recurrent),
    "WFB, position": Recipe(Wave),
    "FFN, motion": Recipe(FeedForward, motion=True),
    "WFB, motion": Recipe(Wave, motion=True),
    "FFN, tuned": Recipe(FeedForward, motion=True, tuned=True),
    "WFB, tuned": Recipe(Wave, motion=True, tuned=True),
}
WEIGHTS = {"1e-5": "−1.9%", "1e-3": "+46%", "1e-1": "+235%", "1": "+333%"}
ABLATIONS = {
    "WFB, position, constant Δt": Recipe(Wave, intervals="constant"),
    "WFB, position, shuffled Δt": Recipe(Wave, intervals="shuffled"),
    "WFB, motion, constant Δt": Recipe(Wave, True, "constant"),
    "WFB, motion, shuffled Δt": Recipe(Wave, True, "shuffled"),
    **{
        f"WFB, motion, λ = {weight}": Recipe(partial(Wave, laplacian_weight=float(weight)), True)
        for weight in WEIGHTS
    },
    "WFB, motion, Laplacian only": Recipe(
        partial(Wave, laplacian_weight=1.0, laplacian_rule="replace"), True
    ),
    "WFB, motion, linear decoder": Recipe(partial(Wave, width=None), True),
}
AT_INFERENCE = {"constant": "+7.2%", "reversed": "+8.8%", "halved": "+2.0%", "doubled": "+30.9%"}
# A model, the one that it is compared with, and the paper's change in ADE.
CLAIMS = [
    ("WFB, motion", "FFN, motion", "−20.4%"),
    ("WFB, motion, constant Δt", "FFN, motion", "−12.2%"),
    ("WFB, motion, shuffled Δt", "FFN, motion", "−21.7%"),
    ("WFB, position", "FFN, position", "−10.4%"),
    ("WFB, position", "matched FFN with Δt, position", "−2.1%"),
    ("WFB, position, shuffled Δt", "WFB, position", "−3.1%"),
    ("WFB, position, constant Δt", "WFB, position", "+5.0%"),
    *((f"WFB, motion, λ = {weight}", "WFB, motion", paper) for weight, paper in WEIGHTS.items()),
    ("WFB, motion, Laplacian only", "WFB, motion", "+1,500% to +1,900%"),
    ("WFB, motion, linear decoder", "FFN, motion", "−25.7%"),
    ("WFB, motion, linear decoder", "WFB, motion", "−19.2%"),
    *(
        (f"WFB, {features}, Δt {change} at inference", f"WFB, {features}", paper)
        for features in ("motion", "position")
        for change, paper in AT_INFERENCE.items()
    ),
]


def table(header, rows) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(*("| " + " | ".join(map(str, line)) + " |" for line in lines), "", sep="\n", flush=True)


def experiment(data, recipes, budget, seeds, ablate: bool) -> None:
    train, validation, test = tracks.split(data)
    gaps = train.dt[:, 1:]
    print(f"Windows: {len(train.dt)}, {len(validation.dt)} and {len(test.dt)}.", end=" ")
    print(f"Intervals: mean {gaps.mean():.3f} s, deviation {gaps.std():.3f} s.\n")
    baseline = scores(test.constant_velocity, test.future)
    rows = [["constant velocity", 0, *(f"{value:.4g}" for value in baseline.values())]]
    ades, correlations = {}, []
    for name, recipe in recipes.items():
        print(f"training {name}", file=sys.stderr, flush=True)
        runs = [Run(recipe, train, seed).fit(validation, budget) for seed in seeds]
        results = pd.DataFrame([run.score(test) for run in runs])
        ades[name], size = results.ADE, sum(p.numel() for p in runs[0].model.parameters())
        ade, *others = (f"{value:.4g}" for value in results.mean())
        rows.append([name, f"{size:,}", f"{ade} ± {results.ADE.std():.1g}", *others])
        if ablate and name in ("WFB, motion", "WFB, position"):
            effects = pd.DataFrame([at_inference(run, test) for run in runs], index=results.index)
            ades |= {f"{name}, Δt {change} at inference": effects[change] for change in effects}
        if ablate and name == "WFB, motion":
            speed = test.velocity.norm(dim=-1).mean(1)
            correlations = [
                inspection.correlations(run.model.layer, *run.inputs(test), speed) for run in runs
            ]
    table(["Model", "Parameters", *baseline], rows)
    if ablate:
        table(["Model", "Against", "Paper", "Here"], [claim(ades, *row) for row in CLAIMS])
        spans = pd.DataFrame(correlations).agg(["min", "max"]).T
        cells = [[name, f"{low:+.2f} to {high:+.2f}"] for name, low, high in spans.itertuples()]
        table(["Parameter", "Rank correlation with speed, over the seeds"], cells)


def at_inference(run: Run, test: tracks.Windows) -> pd.Series:
    return inspection.interval_effects(lambda dt: run.score(test, dt)["ADE"], test.dt).error


def claim(ades, model: str, rival: str, paper: str) -> list[str]:
    changes = ades[model] / ades[rival] - 1
    return [model, rival, paper, f"{changes.mean():+.1%} ± {changes.sem():.1%}".replace("-", "−")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("TORCHDYN_TORUS_DATA"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--full", action="store_true", help="the paper's 100 epochs of batch 512")
    options = parser.parse_args()
    if options.data is None:
        parser.error("pass --data, or set TORCHDYN_TORUS_DATA, to the folder of recordings")
    torch.set_num_threads(1)
    settings = (PAPER if options.full else QUICK, range(options.seeds))
    print("## ETH and UCY, in metres\n")
    experiment(tracks.eth_ucy(options.data), MAIN | ABLATIONS, *settings, ablate=True)
    print("## JAAD, in pixels\n")
    experiment(tracks.jaad(options.data), MAIN, *settings, ablate=False)
