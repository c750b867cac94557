"""CPU time and peak memory of the public interface, at two sizes a factor of ten apart.

Prints a table of docs/comparison.md. Each job runs in a fork, so it needs Linux.
"""

import argparse
import contextlib
import io
import logging
import math
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import torch
from torch import Tensor, nn

import torchdyn_torus as package
from torchdyn_torus import Torus, plots
from torchdyn_torus.cli.app import app
from torchdyn_torus.geometry import fourier, spectral
from torchdyn_torus.stability.report import Report
from torchdyn_torus.waves import inspection

from systems import STEP, rotors
from training import Learner, loader, network, trainer

# A job is stopped after this many seconds of CPU time.
LIMIT = 120
FREQUENCIES = (1, math.sqrt(2))
NOISE = 0.02
Job = Callable[[], object]


def embedding(theta: Tensor, size: int = 4) -> Tensor:
    """Two unit circles, and further channels that are curved functions of them."""
    circles = torch.stack([theta.cos(), theta.sin()], -1).flatten(-2)
    mixing = torch.arange(4.0 * (size - 4)).square().cos().reshape(4, -1).to(theta) / 2
    mixed = circles @ mixing
    return torch.cat([circles, mixed + mixed**2 / 4], -1)


def torus(size: int = 4) -> Torus:
    return Torus.from_function(partial(embedding, size=size), FREQUENCIES)


def field(x: Tensor) -> Tensor:
    """Two rotors, and further channels that follow the first."""
    return torch.cat([rotors(*FREQUENCIES)(x[..., :4]), x[..., :1] - x[..., 4:]], -1)


def clock(samples: int) -> Tensor:
    return STEP * torch.arange(samples, dtype=torch.float64)


def recordings(count: int = 64, samples: int = 21, size: int = 4) -> tuple[Tensor, Tensor]:
    t = clock(samples)
    x = embedding(math.tau * torch.rand(count, 1, 2) + t[:, None] * t.new_tensor(FREQUENCIES), size)
    return t, x + NOISE * torch.randn_like(x)


def fitting(**sizes: int) -> Job:
    t, x = recordings(**sizes)

    def job() -> package.TorusFit:
        fit = package.fit_torus(t, x)
        np.testing.assert_allclose(fit.torus.frequencies, FREQUENCIES, rtol=0.01)
        return fit

    return job


def predicting(times: int, band: float | None = None) -> Job:
    return partial(fitting(count=1, samples=1000)().predict, clock(times), band=band)


def evaluating(count: int, *functions: Callable[[Tensor], Tensor]) -> Job:
    theta = math.tau * torch.rand(count, 2, dtype=torch.float64)
    return lambda: [function(theta) for function in functions]


def tracing(count: int) -> Job:
    surface = torus(8)
    return evaluating(count, surface, surface.velocity, surface.tangents)


def locating(method: Callable[[Torus, Tensor], Tensor], states: int) -> Job:
    return partial(method, torus(), recordings(states, 1)[1][:, 0])


def forecasting(times: int) -> Job:
    return partial(torus().forecast, recordings(16, 1)[1][:, 0], clock(times))


def network_of(parameters: int) -> nn.Module:
    return network(4, width=round(math.sqrt(parameters)))


def projecting(net: nn.Module, size: int = 4) -> Job:
    target = torus(size)

    def job() -> None:
        if not package.project(net, target).succeeded:
            raise RuntimeError("the projection failed")

    return job


def penalising(parameters: int) -> Job:
    loss, net = package.TorusLoss(torus()), network_of(parameters)
    return lambda: loss(net).backward()


def resonating(modes: int) -> Job:
    side = round(math.sqrt(2 * modes))
    states = embedding(fourier.grid([side, side])).unflatten(0, (side, side))
    every_mode = spectral.series(states, 2, floor=-1)
    return package.TorusLoss(Torus.from_series(torch.tensor(FREQUENCIES), *every_mode)).resonances


def finding(size: int) -> Job:
    return partial(package.find_torus, field, torch.full((size,), 0.5))


def framing(size: int) -> Job:
    return partial(package.normal_frame, field, finding(size)())


def reading_a_frame(size: int = 4, count: int = 100) -> Job:
    """The first use of a frame computes it."""
    normal = framing(size)()
    return evaluating(count, normal.frame, normal.rates)


def training(callback: Callable, net: nn.Module, **sizes: int) -> Job:
    """Twenty steps, so that most of the time is the callback's."""
    t, x = (part.float() for part in recordings(**sizes))
    return lambda: trainer(callback(t, x), max_steps=20).fit(Learner(t, net), loader(x))


def regularising(count: int) -> Job:
    return training(package.TorusRegularizer, network(4), count=count)


def monitoring(parameters: int) -> Job:
    projecting(net := network_of(parameters))()
    return training(lambda *_: package.NormalFrameMonitor(torus()), net)


def waving(samples: int) -> Job:
    layer = package.WFB(4, 96, laplacian_weight=0.1)
    x, dt = torch.randn(samples, 4), torch.rand(samples)
    return lambda: (layer(x, dt).square().mean().backward(), package.apply_laplacian(layer))


class WaveField(nn.Module):
    """The sum of so many wave layers, each with a correction."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(package.WFB(4, 4, laplacian_weight=0.1) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        return sum(layer(x, 1.0) for layer in self.layers) / len(self.layers)


def correcting(layers: int) -> Job:
    """Recordings of two samples, so that each layer runs as seldom as it can."""
    return training(lambda *_: package.LaplacianCorrection(), WaveField(layers), samples=2)


def tabulating(channels: int) -> Job:
    return partial(inspection.parameters, package.WFB(4, channels))


def correlating(samples: int) -> Job:
    x, dt = torch.randn(samples, 4), torch.rand(samples)
    return partial(inspection.correlations, package.WFB(4, 96), x, dt, x.norm(dim=1))


def changing_intervals(samples: int) -> Job:
    layer, x = package.WFB(4, 96), torch.randn(samples, 4)
    return partial(inspection.interval_effects, lambda dt: layer(x, dt).std(), torch.rand(samples))


def scanning(length: int) -> Job:
    layer = package.WaveScan(4, 32, max_frequency=3)
    x, t = torch.randn(8, length, 4), torch.rand(8, length).cumsum(1)
    return lambda: layer(x, t).square().mean().backward()


def streaming(length: int) -> Job:
    layer, x = package.WaveScan(4, 32, max_frequency=3), torch.randn(length, 8, 4)

    @torch.no_grad()
    def job() -> None:
        state = None
        for observed in x:
            _, state = layer.step(observed, STEP, state)

    return job


def regressing(length: int) -> Job:
    layer = package.WaveRegression(32, max_frequency=3)
    x, t = torch.randn(8, length, 4), torch.rand(8, length).cumsum(1)
    return lambda: layer(x, t, t).square().mean().backward()


def encoding(length: int) -> Job:
    layer = package.WaveRegression(32, max_frequency=3)
    x, t = torch.randn(8, length, 4), torch.rand(8, length).cumsum(1)
    return lambda: layer.spectrum(x, t).at(t).square().mean().backward()


def drawing(*drawings: Callable[[], plots.Axes]) -> Job:
    return lambda: [(plots.plt.figure(), draw().figure.canvas.draw()) for draw in drawings]


def plotting(samples: int) -> Job:
    t, x = recordings(1, samples)
    return drawing(
        partial(plots.torus, torus(), x[0]),
        partial(plots.spectrum, torus()),
        partial(plots.phase_drift, torus(), t, x[0]),
        partial(plots.forecasts, t, x[0, :, 0], {"guess": x[0, :, 1]}),
        partial(plots.forecast_errors, t, x, {"guess": -x}),
    )


def plotting_a_band(samples: int) -> Job:
    t, x = recordings(1, samples)
    return drawing(partial(plots.band, t, x[0, :, 0] - NOISE, x[0, :, 0] + NOISE))


def plotting_exponents(reports: int) -> Job:
    history = [Report(step, "attracting", exponents=-torch.rand(2)) for step in range(reports)]
    return drawing(partial(plots.exponents, history))


def plotting_waves(channels: int) -> Job:
    return drawing(partial(plots.wave_parameters, package.WFB(4, channels)))


def command(*arguments: object) -> Job:
    def job() -> None:
        if app([*map(str, arguments), "--output", "results"], standalone_mode=False):
            raise RuntimeError("the command failed")

    return job


def fitting_a_file(rows: int) -> Job:
    t, x = recordings(1, rows)
    np.savetxt("table.csv", torch.column_stack([t, x[0]]), "%.4f", ",", header="t,a,b,c,d")
    return command("fit", "table.csv", "--steps", 20)


# What is timed, what is counted, the larger count, and the job for a count.
JOBS: list[tuple[str, str, int, Callable[[int], Job]]] = [
    ("`fit_torus`", "samples", 10**6, lambda n: fitting(count=1, samples=n)),
    ("`fit_torus`", "recordings", 10**4, lambda n: fitting(count=n)),
    ("`fit_torus`", "channels", 256, lambda n: fitting(size=n)),
    ("`TorusFit.predict`", "times", 10**6, predicting),
    ("`TorusFit.predict` with a band", "times", 10**6, partial(predicting, band=0.95)),
    ("`Torus.from_function`", "channels", 256, lambda n: partial(torus, n)),
    ("`Torus`, its `velocity` and `tangents`", "phases", 10**6, tracing),
    ("`Torus.phase`", "states", 10**5, partial(locating, Torus.phase)),
    ("`Torus.distance`", "states", 10**5, partial(locating, Torus.distance)),
    ("`Torus.forecast`", "times", 10**5, forecasting),
    ("`project`", "parameters", 10**6, lambda n: projecting(network_of(n))),
    ("`project`", "channels", 64, lambda n: projecting(network(n, width=128), n)),
    ("`TorusLoss` and its gradient", "parameters", 10**6, penalising),
    ("`TorusLoss.resonances`", "modes", 1000, resonating),
    ("`find_torus` from a state", "channels", 64, finding),
    ("`normal_frame`", "channels", 64, framing),
    ("`NormalFrame.frame` and `rates`", "channels", 64, reading_a_frame),
    ("`NormalFrame.frame` and `rates`", "phases", 10**6, lambda n: reading_a_frame(count=n)),
    ("20 steps with `TorusRegularizer`", "recordings", 640, regularising),
    ("20 steps with `NormalFrameMonitor`", "parameters", 40_000, monitoring),
    ("20 steps with `LaplacianCorrection`", "layers", 100, correcting),
    ("`WFB` and `apply_laplacian`", "samples", 10**5, waving),
    ("`inspection.parameters`", "channels", 10**4, tabulating),
    ("`inspection.correlations`", "samples", 10**5, correlating),
    ("`inspection.interval_effects`", "samples", 10**5, changing_intervals),
    ("`WaveScan`", "times", 10**4, scanning),
    ("`WaveScan.step`", "times", 10**4, streaming),
    ("`WaveRegression`", "times", 10**4, regressing),
    ("`WaveRegression.spectrum` and `Spectrum.at`", "times", 10**4, encoding),
    ("five plots", "samples", 10**5, plotting),
    ("`plots.band`", "samples", 10**5, plotting_a_band),
    ("`plots.exponents`", "reports", 10**4, plotting_exponents),
    ("`plots.wave_parameters`", "channels", 10**4, plotting_waves),
    ("`torchdyn-torus fit --steps 20`", "rows", 10**5, fitting_a_file),
    ("`torchdyn-torus demo`", "steps", 200, lambda n: command("demo", "--steps", n)),
]


def peak() -> float:
    """This process's greatest resident memory, in GB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure(build: Callable[[int], Job], count: int, report: Callable[[str], None]) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (LIMIT, LIMIT))
    torch.manual_seed(0)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            job, began = build(count), time.process_time()
            job()
        report(f"{time.process_time() - began:.3g} s, {peak():.2f} GB")
    except Exception as error:  # A failure is a result too.
        print(repr(error), file=sys.stderr)
        report(f"fails with `{type(error).__name__}`")


def in_a_fork(build: Callable[[int], Job], count: int) -> str:
    context = multiprocessing.get_context("fork")
    reports = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        child = context.Process(target=measure, args=(build, count, reports.put))
        child.start()
        child.join()
    return f"killed, or over {LIMIT} s" if reports.empty() else reports.get()


def help_seconds() -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    script = Path(sys.executable).with_name("torchdyn-torus")
    subprocess.run([script, "--help"], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="run the jobs with any of these in their name"
    )
    only = parser.parse_args().only
    torch.set_num_threads(1)
    matplotlib.use("Agg")
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    # So that no job pays for the imports.
    regularising(64)()
    print(f"`--help` takes {help_seconds():.2f} s. An idle job: {in_a_fork(lambda _: list, 0)}.\n")
    print("| Job | Full size | At a tenth | At full size |\n" + "|---" * 4 + "|", flush=True)
    for name, unit, count, build in JOBS:
        if any(text in name for text in only):
            cells = (in_a_fork(build, size) for size in (count // 10, count))
            print(f"| {name} | {count:,} {unit} | {' | '.join(cells)} |", flush=True)
