"""A latent ODE that sees two mixed channels at irregular times. Prints docs/latent.md's table."""

import argparse
import logging
import math
import time
import warnings
from statistics import median

import lightning
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchdyn_torus import TorusRegularizer, WaveRegression

from systems import COUPLED, STEP, System, orbits, settled
from training import network, neural_ode, trainer

DURATION, SAMPLES, NOISE = 8.0, 32, 0.02
SOLVER_STEP = 0.25
LATENT = 4


class Recurrent(nn.Module):
    """Reads a recording backwards, so that it ends at the start."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(channels + 2, 64, batch_first=True), nn.Linear(64, size)

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        gaps = t.diff(prepend=torch.zeros_like(t[:, :1])) * (SAMPLES / DURATION)
        inputs = torch.cat([y, gaps[..., None], t[..., None] / DURATION], -1)
        return self.head(self.gru(inputs.flip(1))[1][0])


class Regressing(nn.Module):
    """Reads the waves' amplitudes and phases at the time 0."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.waves = WaveRegression(16, max_frequency=4.0)
        self.head = nn.Sequential(nn.Linear(32 * channels, 64), nn.Tanh(), nn.Linear(64, size))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.head(self.waves.spectrum(y, t, origin=0.0).coefficients.flatten(1))


ENCODERS = {"GRU": Recurrent, "WaveRegression": Regressing}


class LatentODE(lightning.LightningModule):
    def __init__(self, encoder: nn.Module, channels: int, size: int, steps: int) -> None:
        super().__init__()
        self.encoder, self.steps = encoder, steps
        self.net = network(size, seed=torch.initial_seed())
        self.node, self.decoder = neural_ode(self.net), nn.Linear(size, channels)

    def path(self, start: Tensor, duration: float) -> Tensor:
        """Latent states at every solver step from the time 0, (batch, time, latent)."""
        clock = SOLVER_STEP * torch.arange(round(duration / SOLVER_STEP) + 1)
        return self.node.trajectory(start, clock).transpose(0, 1)

    def misses(self, start: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Between steps the path is the cubic that matches its states and velocities."""
        path = self.path(start, DURATION)
        before = (t / SOLVER_STEP).long().clamp(max=path.shape[1] - 2)[..., None]
        share, slopes = t[..., None] / SOLVER_STEP - before, SOLVER_STEP * self.net(path)
        left, right = path.take_along_dim(before, 1), path.take_along_dim(before + 1, 1)
        early, late = (slopes.take_along_dim(before + i, 1) - (right - left) for i in (0, 1))
        return (
            self.decoder(left.lerp(right, share) + share * (1 - share) * early.lerp(-late, share))
            - y
        )

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        return self.misses(self.encoder(*batch), *batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def observe(
    system: System, channels: int, seed: int, count: int = 128, lengths: int = 20
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    """Noisy recordings to train on; and 32 others, with their clean future at each solver step."""
    generator = torch.Generator().manual_seed(seed)
    fine = round(lengths * DURATION / STEP) + 1
    states = orbits(system.field, settled(system, count + 32, seed), fine)
    y = states @ torch.randn(states.shape[-1], channels, generator=generator).double()
    y = (y - y.mean((0, 1))) / y.std((0, 1))
    splines = [CubicSpline(STEP * torch.arange(fine), row) for row in y]
    t = DURATION * torch.rand(len(y), SAMPLES, generator=generator).sort(1).values
    seen = torch.stack(
        [torch.from_numpy(s(row)) for s, row in zip(splines, t, strict=True)]
    ).float()
    seen += NOISE * torch.randn(seen.shape, generator=generator)
    clock = SOLVER_STEP * torch.arange(round(lengths * DURATION / SOLVER_STEP) + 1)
    future = torch.stack([torch.from_numpy(spline(clock)) for spline in splines[count:]])
    return (t[:count], seen[:count]), (t[count:], seen[count:], future)


@torch.no_grad()
def forecast_error(model: LatentODE, start: Tensor, future: Tensor) -> float:
    guess = model.decoder(model.path(start, SOLVER_STEP * (future.shape[1] - 1)))
    return float((guess - future).square().mean().sqrt().nan_to_num(math.inf))


def run(encoder: str, seed: int, regularised: bool, steps: int) -> tuple[float, float]:
    """The forecast error and the seconds of one training."""
    data, (t, y, future) = observe(COUPLED, 2, seed)
    torch.manual_seed(seed)
    model = LatentODE(ENCODERS[encoder](2, LATENT), 2, LATENT, steps)
    began = time.process_time()
    callbacks = [TorusRegularizer(*data, encode=model.encoder)] if regularised else []
    batches = DataLoader(TensorDataset(*data), 64, shuffle=True)
    trainer(*callbacks, max_steps=steps, gradient_clip_val=1.0).fit(model, batches)
    seconds = time.process_time() - began
    return forecast_error(model.eval(), model.encoder(t, y), future), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    print("| Encoder | Plain | With the callback | Training time |\n" + "|---" * 4 + "|")
    for name in ENCODERS:
        runs = [
            [run(name, seed, on, options.steps) for on in (0, 1)] for seed in range(options.seeds)
        ]
        errors = ([pair[side][0] for pair in runs] for side in (0, 1))
        cells = [f"{median(e):.3f} ({min(e):.3f} to {max(e):.3f})" for e in errors]
        cost = median(ours[1] / plain[1] for plain, ours in runs)
        print(f"| {name} | {' | '.join(cells)} | {cost:.2f}× |", flush=True)
