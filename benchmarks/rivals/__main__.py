"""Long forecasts by the regulariser and its rivals. Prints the tables of docs/comparison.md."""

import argparse
import logging
import warnings
from itertools import product
from pathlib import Path

import torch

from . import ours
from .cases import CASES
from .results import Results
from .schedule import TUNING_SEED, is_ours, run_classical, run_neural, run_ours
from .tables import tables

parser = argparse.ArgumentParser("python -m rivals", description=__doc__)
parser.add_argument("results", type=Path, help="the file that keeps finished runs")
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--redo-ours", action="store_true", help="forget the package's own runs")
arguments = parser.parse_args()

torch.set_num_threads(1)
logging.disable(logging.INFO)
for library in ("lightning", "pydmd", "pysindy", "scipy", "sklearn"):
    warnings.filterwarnings("ignore", module=library)

results, seeds = Results(arguments.results), range(arguments.seeds)
if arguments.redo_ours:
    results.forget(is_ours)
# So that no timed run pays for an import.
ours.regularised(CASES["three rotors"], TUNING_SEED, steps=1)
for run in (run_neural, run_classical, run_ours):
    for seed, system in product(seeds, CASES):
        run(results, system, seed)
print(*tables(results, seeds), sep="\n\n")
