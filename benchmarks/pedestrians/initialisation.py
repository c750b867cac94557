"""Validation ADE on ETH and UCY for the spread of the layer's first k and ω."""

import os
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from torch import nn

from . import tracks
from .models import Wave
from .recipes import QUICK, Recipe, Run

SPREADS = [(0.3, 0.5), (1, 0.1), (1, 0.5), (1, 2), (3, 0.5), (0.3, 0.1)]
SEEDS = (100, 101)


def build(wavenumber: float, frequency: float, features: int) -> Wave:
    model = Wave(features)
    nn.init.normal_(model.layer.wavenumber, std=wavenumber)
    nn.init.normal_(model.layer.frequency, std=frequency)
    return model


if __name__ == "__main__":
    torch.set_num_threads(1)
    train, validation, _ = tracks.split(tracks.eth_ucy(Path(os.environ["TORCHDYN_TORUS_DATA"])))
    print("| k | ω | Validation ADE |\n|---|---|---|")
    for spreads in SPREADS:
        runs = [Run(Recipe(partial(build, *spreads)), train, seed) for seed in SEEDS]
        error = mean(run.fit(validation, QUICK).score(validation)["ADE"] for run in runs)
        print(f"| {spreads[0]} | {spreads[1]} | {error:.4f} |", flush=True)
