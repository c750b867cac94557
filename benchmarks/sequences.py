"""Predict a later value from noisy samples at random times. Prints a table of docs/sequences.md.

Every model trains for the CPU time that the GRU takes for `STEPS` steps.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from torchdyn_torus import WaveMixture, WaveRegression, WaveScan

SAMPLES, SPAN, AHEAD, NOISE = 32, 12.0, 2.0, 0.1
CHANNELS, MAX_FREQUENCY, WIDTH = 32, 5.0, 96
STEPS, BATCH, RATES, SEEDS = 1200, 48, (3e-3, 1e-2, 3e-2, 1e-1), 3
VALIDATION_SEED, TEST_SEED = 100, 101

Signal = Callable[[Tensor], Tensor]


def uniform(t: Tensor, low: float = 0.0, high: float = math.tau) -> Tensor:
    """One number for each sequence."""
    return low + (high - low) * torch.rand(len(t), 1)


def torus(t: Tensor) -> Tensor:
    a, b = 1.1 * t + uniform(t), 2.9 * t + uniform(t)
    return a.cos() + 0.7 * b.cos() + 0.4 * (a + b).sin() + 0.3 * (2 * a).cos()


def sawtooth(t: Tensor) -> Tensor:
    angle = uniform(t, 0.7, 1.6) * t + uniform(t)
    return sum(1.2 / k * (k * angle).sin() for k in (1, 2, 3))


def chirp(t: Tensor) -> Tensor:
    return 1.4 * (uniform(t, 1.5, 2.5) * t + uniform(t, -0.05, 0.05) * t * t + uniform(t)).cos()


def walk(t: Tensor) -> Tensor:
    return 0.3 * (t.diff(prepend=t[:, :1]).sqrt() * torch.randn_like(t)).cumsum(1)


def wobble(t: Tensor) -> Tensor:
    """A rounded square wave on a drawn level, whose phase is a random walk about a steady one."""
    angle = uniform(t, 0.9, 2.2) * t + uniform(t) + 0.4 * walk(t)
    return uniform(t, 0.7, 1.3) * (2.5 * angle.sin()).tanh() + uniform(t, -0.5, 0.5)


def ringing(t: Tensor) -> Tensor:
    """A struck oscillator of drawn frequency and damping."""
    return 2 * (-uniform(t, 0.02, 0.15) * t).exp() * (uniform(t, 1, 4) * t + uniform(t)).cos()


# No default of the layers was chosen on the last two.
SIGNALS = {
    torus: "a 2-torus of fixed frequencies",
    sawtooth: "a sawtooth of drawn period",
    chirp: "a tone whose frequency drifts",
    walk: "a random walk",
    wobble: "a square wave whose phase wanders",
    ringing: "a damped tone of drawn frequency",
}


def draw(signal: Signal, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Samples, their times, a later time and the clean value there."""
    t = (SPAN * torch.rand(count, SAMPLES)).sort().values
    query = t[:, -1:] + uniform(t, 0, AHEAD)
    clean, target = signal(torch.cat([t, query], 1))[..., None].split(SAMPLES, 1)
    return clean + NOISE * torch.randn_like(clean), t, query, target


def decoder(features: int) -> nn.Module:
    hidden = nn.Linear(features, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 1))


class Gated(nn.Module):
    """A GRU that is told each interval and the time left. Its decoder sees the last of those."""

    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(3, 2 * CHANNELS, batch_first=True)
        self.decoder = decoder(2 * CHANNELS + 1)

    def forward(self, x: Tensor, t: Tensor, query: Tensor) -> Tensor:
        gaps, left = t.diff(prepend=t[:, :1]) * SAMPLES / SPAN - 1, query - t
        states = self.gru(torch.stack([x[..., 0], gaps, 4 * left / SPAN - 2], -1))[0]
        return self.decoder(torch.cat([states[:, -1:], left[:, -1:, None]], -1))


class Scan(nn.Module):
    """The query is one more position, which is masked."""

    def __init__(self) -> None:
        super().__init__()
        self.scan = WaveScan(1, CHANNELS, max_frequency=MAX_FREQUENCY)
        self.decoder = decoder(2 * CHANNELS)

    def forward(self, x: Tensor, t: Tensor, query: Tensor) -> Tensor:
        x = nn.functional.pad(x, (0, 0, 0, 1), value=math.nan)
        return self.decoder(self.scan(x, torch.cat([t, query], 1), ~x[..., 0].isnan())[:, -1:])


MODELS = {
    "GRU": Gated,
    "`WaveScan`": Scan,
    "`WaveRegression`": partial(WaveRegression, CHANNELS, max_frequency=MAX_FREQUENCY),
    "`WaveMixture`": partial(WaveMixture, max_frequency=MAX_FREQUENCY),
}


def descend(model: nn.Module, optimizer: torch.optim.Optimizer, signal: Signal) -> None:
    *inputs, target = draw(signal, BATCH)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(*inputs), target).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def steps_in_equal_time(signal: Signal) -> dict[str, int]:
    """Each model's steps in the GRU's time. They take turns, so a busy machine slows them alike."""
    models = [make() for make in MODELS.values()]
    optimizers = [torch.optim.Adam(model.parameters(), fused=True) for model in models]

    def seconds(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
        began = time.process_time()
        for _ in range(5):
            descend(model, optimizer, signal)
        return time.process_time() - began

    turns = torch.tensor([list(map(seconds, models, optimizers)) for _ in range(9)])
    steps = STEPS * (turns[:, :1] / turns).median(0).values
    return dict(zip(MODELS, steps.int().tolist(), strict=True))


def train(name: str, signal: Signal, steps: int, rate: float, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = MODELS[name]()
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        descend(model, optimizer, signal)
        schedule.step()
    return model


@torch.no_grad()
def error(model: Callable[..., Tensor], signal: Signal, seed: int = TEST_SEED) -> float:
    torch.manual_seed(seed)
    *inputs, target = draw(signal, 4000)
    return nn.functional.mse_loss(model(*inputs), target).sqrt().item()


def score(name: str, signal: Signal, steps: int) -> float:
    """The median test error, at the learning rate that validates best on the first seed."""
    first = {rate: train(name, signal, steps, rate, 0) for rate in RATES}
    rate = min(RATES, key=lambda rate: error(first[rate], signal, VALIDATION_SEED))
    models = [first[rate], *(train(name, signal, steps, rate, seed) for seed in range(1, SEEDS))]
    return median(error(model, signal) for model in models)


if __name__ == "__main__":
    signals = {signal.__name__: signal for signal in SIGNALS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=signals, default=signals)
    chosen = [signals[name] for name in parser.parse_args().only]
    torch.set_num_threads(1)
    steps = steps_in_equal_time(chosen[0])
    print("Steps:", ", ".join(f"{name} {count}" for name, count in steps.items()), end="\n\n")
    print(f"| Signal | The last sample | {' | '.join(MODELS)} | Untrained | Over the GRU |")
    print("|---" * (len(MODELS) + 4) + "|")
    for signal in chosen:
        last = error(lambda x, t, query: x[:, -1:], signal)
        trained = [score(name, signal, steps[name]) for name in MODELS]
        untrained = error(MODELS["`WaveMixture`"](), signal)
        cells = " | ".join(f"{value:.3f}" for value in (last, *trained, untrained))
        print(f"| {SIGNALS[signal]} | {cells} | {trained[-1] / trained[0]:.2f} |", flush=True)
