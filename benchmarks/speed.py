"""Speed against the plain way of doing the same job. Prints a table of docs/benchmarks.md."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from torchdyn_torus import WFB, apply_laplacian

CHANNELS = 96
SELECTED = ("amplitude_t", "frequency", "phase_t")


def by_definition(layer: WFB, state: nn.Module, x: Tensor, dt: Tensor) -> None:
    """The formula, with the correction from a second pass of autograd."""
    phase = layer.wavenumber * state(x) - layer.frequency * dt[..., None]
    waves = layer.amplitude_x * layer.amplitude_t * (phase - layer.phase_x - layer.phase_t).cos()
    penalty = (layer.wavenumber.detach() ** 2 * waves).square().sum(-1).mean()
    selected = [getattr(layer, name) for name in SELECTED]
    terms = torch.autograd.grad(layer.laplacian_weight / 2 * penalty, selected, retain_graph=True)
    waves.backward(waves.detach())
    for weight, term in zip(selected, terms, strict=True):
        weight.grad += term


def ours(layer: WFB, x: Tensor, dt: Tensor) -> None:
    waves = layer(x, dt)
    waves.backward(waves.detach())
    apply_laplacian(layer)


def seconds(step: Callable[[], None], repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    return time.perf_counter() - began


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Positions | Speed over the formula as written |\n|---|---|")
    for positions in (100, 3000, 50_000):
        layer, x, dt = (
            WFB(4, CHANNELS, laplacian_weight=1e-4),
            torch.randn(positions, 4),
            torch.rand(positions),
        )
        state = nn.Sequential(nn.Linear(4, CHANNELS), nn.LayerNorm(CHANNELS), nn.Tanh())
        steps = (partial(by_definition, layer, state, x, dt), partial(ours, layer, x, dt))
        times = [[seconds(step, 1 + 30_000 // positions) for step in steps] for _ in range(11)]
        print(f"| {positions:,} | {median(theirs / mine for theirs, mine in times):.1f}× |")
