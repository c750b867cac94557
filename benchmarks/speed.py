"""The wave layers' speed against the plain way of doing the same job, on one thread.

Prints the tables of docs/waves.md and docs/sequences.md.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from torchdyn_torus import WFB, WaveComb, WaveRegression, WaveScan, apply_laplacian

Step = Callable[[], object]
compiled = partial(torch.compile, fullgraph=True, dynamic=False)

FEATURES, CHANNELS = 4, 96
SELECTED = ("amplitude_t", "frequency", "phase_t")
# The steps take turns this often, so that a busy machine slows them alike.
TURNS = 9
# A turn repeats its step for about this many seconds.
TURN = 0.05
IMPORT = """
import time, torch
began = time.process_time()
from torchdyn_torus import {}
print(time.process_time() - began)
"""


def seconds(step: Step, repeats: int = 1) -> float:
    began = time.process_time()
    for _ in range(repeats):
        step()
    return (time.process_time() - began) / repeats


def race(*steps: Step) -> Tensor:
    """Each step's CPU time in each turn, (steps, turns), after a first call that may compile."""
    for step in steps:
        step()
    repeats = [1 + int(TURN / seconds(step)) for step in steps]
    return torch.tensor([list(map(seconds, steps, repeats)) for _ in range(TURNS)]).T


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


def duration(times: Tensor) -> str:
    return f"{1e3 * times.median():.3g} ms"


def gain(theirs: Tensor, ours: Tensor) -> str:
    return f"{(theirs / ours).median():.1f}×"


def train(model: Callable[..., Tensor], *inputs: Tensor) -> None:
    output = model(*inputs)
    output.backward(output.detach())


def formula(layer: WFB, states: Tensor, dt: Tensor, detached: bool = False) -> Tensor:
    """The response as the paper writes it. `detached` leaves a gradient to the selected alone."""
    others = states, layer.wavenumber, layer.amplitude_x, layer.phase_x
    s, k, amplitude_x, phase_x = (value.detach() if detached else value for value in others)
    phase = k * s - layer.frequency * dt[..., None] - phase_x - layer.phase_t
    return amplitude_x * layer.amplitude_t * phase.cos()


def penalty(layer: WFB, waves: Tensor) -> Tensor:
    laplacian = layer.wavenumber.detach() ** 2 * waves
    return layer.laplacian_weight / 2 * laplacian.square().sum(-1).mean()


def in_two_passes(layer: WFB, state: nn.Module, x: Tensor, dt: Tensor) -> None:
    """The correction from a second pass of autograd, which suits eager code."""
    waves, selected = formula(layer, state(x), dt), [getattr(layer, name) for name in SELECTED]
    terms = torch.autograd.grad(penalty(layer, waves), selected, retain_graph=True)
    waves.backward(waves.detach())
    for weight, term in zip(selected, terms, strict=True):
        weight.grad += term


@compiled
def response_and_penalty(layer: WFB, state: nn.Module, x: Tensor, dt: Tensor) -> list[Tensor]:
    states = state(x)
    return [formula(layer, states, dt), penalty(layer, formula(layer, states, dt, detached=True))]


def in_one_pass(layer: WFB, state: nn.Module, x: Tensor, dt: Tensor) -> None:
    """The correction from the same pass as the task's gradient, which suits a compiler."""
    waves, term = response_and_penalty(layer, state, x, dt)
    torch.autograd.backward([waves, term], [waves.detach(), None])


def in_closed_form(layer: nn.Module, x: Tensor, dt: Tensor) -> None:
    train(layer, x, dt)
    apply_laplacian(layer)


def wfb() -> None:
    header("Positions", "Eager", "Gain on the formula", "Compiled", "Gain on the compiled formula")
    for positions in (100, 3000, 50_000):
        layer = WFB(FEATURES, CHANNELS, laplacian_weight=1e-4)
        x, dt = torch.randn(positions, FEATURES), torch.rand(positions)
        state = nn.Sequential(nn.Linear(FEATURES, CHANNELS), nn.LayerNorm(CHANNELS), nn.Tanh())
        cells = []
        for plain, model in ((in_two_passes, layer), (in_one_pass, compiled(layer))):
            steps = partial(plain, layer, state, x, dt), partial(in_closed_form, model, x, dt)
            theirs, ours = race(*steps)
            cells += duration(ours), gain(theirs, ours)
        row(f"{positions:,}", *cells)


def scan() -> None:
    header("Batch", "State size", "`nn.GRU`", "`WaveScan`", "Gain", "Gain with a mask")
    for batch, size in ((1, 64), (16, 64), (128, 64), (128, 16), (16, 256)):
        x, t = torch.randn(batch, 1000, FEATURES), torch.rand(batch, 1000).cumsum(1)
        gru = nn.GRU(FEATURES, size, batch_first=True)
        layer = WaveScan(FEATURES, size // 2, max_frequency=3.0)
        theirs, ours, masked = race(
            partial(train, lambda gru, x: gru(x)[0], gru, x),
            partial(train, layer, x, t),
            partial(train, layer, x, t, x[..., 0] < 1),
        )
        row(batch, size, duration(theirs), duration(ours), gain(theirs, ours), gain(theirs, masked))


def lengths() -> None:
    header("Length", "`WaveScan`", "`WaveRegression`", "`WaveComb`")
    scan = WaveScan(1, 32, max_frequency=3.0)
    fits = WaveRegression(32, max_frequency=3.0), WaveComb(4, max_frequency=3.0)
    for length in (1000, 10_000, 100_000):
        x, t = torch.randn(1, length, 1), torch.rand(1, length).cumsum(1)
        times = race(
            partial(train, scan, x, t), *(partial(train, f, x, t, t[:, -10:]) for f in fits)
        )
        row(f"{length:,}", *map(duration, times))


def imports() -> None:
    header("Name", "Import time after torch's")
    for name in ("WFB", "WaveScan", "WaveRegression", "WaveMixture"):
        command = [sys.executable, "-c", IMPORT.format(name)]
        row(
            f"`{name}`",
            f"{median(float(subprocess.check_output(command)) for _ in range(3)):.3f} s",
        )


if __name__ == "__main__":
    tables = {table.__name__: table for table in (wfb, scan, lengths, imports)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    torch.set_num_threads(1)
    for name in parser.parse_args().only:
        tables[name]()
