"""Predict a later value from noisy samples at random times. Prints a table of docs/sequences.md."""

import math
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from torchdyn_torus import WaveRegression, WaveScan

SAMPLES, SPAN, AHEAD, NOISE = 32, 12.0, 2.0, 0.1
CHANNELS, MAX_FREQUENCY, WIDTH = 32, 5.0, 96
STEPS, BATCH, RATES, SEEDS = 1200, 48, (3e-3, 1e-2), 3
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


SIGNALS = {
    "a 2-torus of fixed frequencies": torus,
    "a sawtooth of drawn period": sawtooth,
    "a tone whose frequency drifts": chirp,
    "a random walk": walk,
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
}


def train(make: Callable[[], nn.Module], signal: Signal, rate: float, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = make()
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        *inputs, target = draw(signal, BATCH)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(*inputs), target).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def error(model: Callable[..., Tensor], signal: Signal, seed: int = TEST_SEED) -> float:
    torch.manual_seed(seed)
    *inputs, target = draw(signal, 4000)
    return nn.functional.mse_loss(model(*inputs), target).sqrt().item()


def score(make: Callable[[], nn.Module], signal: Signal) -> float:
    """The median test error, at the learning rate that validates best on the first seed."""
    first = {rate: train(make, signal, rate, 0) for rate in RATES}
    rate = min(RATES, key=lambda rate: error(first[rate], signal, VALIDATION_SEED))
    models = [first[rate], *(train(make, signal, rate, seed) for seed in range(1, SEEDS))]
    return median(error(model, signal) for model in models)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"| Signal | The last sample | {' | '.join(MODELS)} |\n" + "|---" * 5 + "|")
    for name, signal in SIGNALS.items():
        errors = [error(lambda x, t, query: x[:, -1:], signal)]
        errors += [score(make, signal) for make in MODELS.values()]
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in errors)} |", flush=True)
