"""The frequencies of one long record: against the Cramér–Rao bound, and against three peers.

Prints the tables of docs/fitting.md, on one thread. The peers are astropy, pydmd and nafflib.
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.signal import find_peaks
from threadpoolctl import threadpool_limits

from torchdyn_torus import fit_torus

# A 2-torus with five lines, strongest first, sampled at a mean spacing of 0.1.
WAVEVECTORS = np.array([[1, 0], [0, 1], [2, 0], [1, 1], [-1, 1]])
AMPLITUDES = np.array([1, 0.7, 0.3, 0.2, 0.1])
SPACING = 0.1


@dataclass(frozen=True)
class Record:
    t: np.ndarray
    x: np.ndarray
    frequencies: np.ndarray
    bound: np.ndarray

    @classmethod
    def draw(cls, seed: int, samples: int, noise: float, even: bool) -> "Record":
        rng = np.random.default_rng(seed)
        omega = rng.uniform([1.0, 1.7], [1.1, 1.9])
        t = SPACING * (np.arange(samples) if even else np.sort(rng.uniform(0, samples, samples)))
        t -= t.mean()
        angles = t[:, None] * (WAVEVECTORS @ omega) + rng.uniform(0, math.tau, len(AMPLITUDES))
        # The bound, with the mean and each line's amplitude and phase unknown too.
        slopes = t[:, None] * (AMPLITUDES * np.sin(angles)) @ WAVEVECTORS
        design = np.column_stack([slopes, np.cos(angles), np.sin(angles), np.ones(samples)])
        bound = noise * np.sqrt(np.linalg.inv(design.T @ design).diagonal()[:2])
        return cls(t, np.cos(angles) @ AMPLITUDES + noise * rng.normal(size=samples), omega, bound)

    def misses(self, lines: np.ndarray) -> np.ndarray:
        """The errors of the base frequencies over their bounds, from the strongest lines.

        A peer's lines are matched to the true ones and pooled with the best weights, for free.
        """
        wavevectors, weights = WAVEVECTORS[: len(lines)], AMPLITUDES[: len(lines)]
        true = wavevectors @ self.frequencies
        errors = lines[np.abs(lines - true[:, None]).argmin(1)] - true
        return np.linalg.lstsq(weights[:, None] * wavevectors, weights * errors)[0] / self.bound


def ours(t: np.ndarray, x: np.ndarray) -> np.ndarray:
    return fit_torus(t, x).torus.frequencies.numpy()


def lomb_scargle(t: np.ndarray, x: np.ndarray, lines: int) -> np.ndarray:
    """Prewhitening: take the residual's highest peak, polish all the lines together, and repeat."""
    from astropy.timeseries import LombScargle

    omega, rest = np.empty(0), x
    # A coarse grid, of two points a peak up to the Nyquist frequency, is enough for the polish.
    cycles = np.arange(1, len(t)) / (2 * SPACING * len(t))
    for _ in range(lines):
        periodogram = LombScargle(t, rest, fit_mean=False)
        power = periodogram.power(cycles, method="fast", assume_regular_frequency=True)
        omega = np.append(omega, math.tau * cycles[power.argmax()])
        for _ in range(3):
            angles = np.outer(omega, t)
            waves = np.stack([np.cos(angles), np.sin(angles)])
            design = waves.reshape(-1, len(t))
            amplitudes = np.linalg.solve(design @ design.T, design @ x)
            rest, (a, b) = x - amplitudes @ design, amplitudes.reshape(2, -1, 1)
            slopes = t * (b * waves[0] - a * waves[1])
            omega += np.linalg.solve(slopes @ slopes.T, slopes @ rest)
    return omega


def bop_dmd(t: np.ndarray, x: np.ndarray, lines: int) -> np.ndarray:
    """Optimised DMD without bagging, on the imaginary axis and started from the FFT's peaks."""
    from pydmd import BOPDMD

    spectrum = np.abs(np.fft.rfft(x, 4 * len(x)))
    peaks = find_peaks(spectrum, distance=400)[0]
    start = 1j * math.tau * peaks[np.argsort(-spectrum[peaks])[:lines]] / (4 * len(x) * SPACING)
    # It needs as many channels as eigenvalues. Delays that do not overlap use each sample once.
    delays = x.reshape(-1, 2 * lines)
    dmd = BOPDMD(
        svd_rank=2 * lines,
        use_proj=False,
        proj_basis=np.eye(2 * lines),
        init_alpha=np.concatenate([start, -start]),
        eig_constraints={"imag", "conjugate_pairs"},
        varpro_opts_dict={"maxiter": 4},
    )
    with warnings.catch_warnings(action="ignore"):
        return np.sort(dmd.fit(delays.T, t[:: 2 * lines]).eigs.imag)[lines:]


def naff(t: np.ndarray, x: np.ndarray, lines: int, window: int) -> np.ndarray:
    import nafflib

    _, cycles = nafflib.harmonics(x, num_harmonics=lines, window_order=window)
    return math.tau * np.abs(cycles) / SPACING


Method = Callable[[np.ndarray, np.ndarray], np.ndarray]
ANY_TIMES: dict[str, Method] = {
    "`fit_torus`": ours,
    **{f"Lomb–Scargle, {n} lines": partial(lomb_scargle, lines=n) for n in (2, 5)},
}
EVEN_TIMES: dict[str, Method] = {
    **{f"BOP-DMD, {n} lines": partial(bop_dmd, lines=n) for n in (2, 5)},
    **{
        f"nafflib, {n} lines, {name} window": partial(naff, lines=n, window=order)
        for order, name in enumerate(["no", "Hann"])
        for n in (2, 5)
    },
}


def rms(values: list[np.ndarray]) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def bounds(seeds: int) -> None:
    print("\n| Samples | Noise | Even times | Irregular times |\n|---|---|---|---|")
    for samples, noise in ((1000, 0.01), (1000, 0.3), (10_000, 0.1), (10_000, 1.0)):
        cells = []
        for even in (True, False):
            records = [Record.draw(seed, samples, noise, even) for seed in range(4 * seeds)]
            cells.append(rms([record.misses(ours(record.t, record.x)) for record in records]))
        print(f"| {samples:,} | {noise} | {cells[0]:.2f} | {cells[1]:.2f} |", flush=True)


def speed(seeds: int) -> None:
    print(
        "\n| Times | Method | Error over the bound | Time | Time over ours |\n" + "|---" * 5 + "|"
    )
    for even in (True, False):
        methods = ANY_TIMES | EVEN_TIMES if even else ANY_TIMES
        small = Record.draw(0, 4000, 0.1, even)
        for method in methods.values():
            method(small.t, small.x)  # imports and compiles
        misses, seconds = ({name: [] for name in methods} for _ in range(2))
        for seed in range(seeds):
            record = Record.draw(seed, 100_000, 0.1, even)
            for name, method in methods.items():
                began = time.process_time()
                lines = method(record.t, record.x)
                seconds[name].append(time.process_time() - began)
                misses[name].append(record.misses(lines))
        for name in methods:
            ratio = np.median(np.divide(seconds[name], seconds["`fit_torus`"]))
            print(
                f"| {'even' if even else 'irregular'} | {name} | {rms(misses[name]):.2f} "
                f"| {np.median(seconds[name]):.2f} s | {ratio:.2g} |",
                flush=True,
            )


if __name__ == "__main__":
    tables = {table.__name__: table for table in (bounds, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    parser.add_argument("--seeds", type=int, default=12)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for name in options.only:
            tables[name](options.seeds)
