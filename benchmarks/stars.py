"""Find the periods of real RR Lyrae stars and fill their gaps. Prints a table of docs/sequences.md.

The light curves are those of Sesar et al. (2010), ApJ 708, 717. A random fifth of each star's
samples is held out. Every method searches the same band, on one thread.
"""

import argparse
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import nifty_ls
import numpy as np
import pandas as pd
import torch
from astropy.timeseries import LombScargle
from scipy.signal import find_peaks
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from torchdyn_torus import WaveComb

# The usual band for these stars, in cycles a day, and Astropy's default density of the grid.
LOWEST, HIGHEST, SAMPLES_PER_PEAK = 1 / 1.2, 1 / 0.2, 5
HARMONICS = 4
# A period counts as found within this share of the catalogue's.
TOLERANCE = 1e-3
# The penalty on harmonic h of a periodogram's light curve is RIDGE · h². Without one, a gap in
# phase lets the fit swing by many magnitudes.
RIDGE = 0.1
# The peaks that the search in two stages looks at again, and the frequencies that it tries in each.
PEAKS, ZOOM = 10, np.linspace(-1, 1, 5)
STEPS, BATCH, WIDTH = 600, 32, 48


class Star(NamedTuple):
    t: Tensor
    x: Tensor
    query: Tensor
    truth: Tensor
    frequency: float


def split(table: Tensor) -> Star:
    """From the rows of times, magnitudes and the catalogue's period."""
    t, x, period = table
    held = torch.randperm(len(t)) < len(t) // 5
    return Star(t[~held], x[~held], t[held], x[held], 1 / period[0].item())


def grid(star: Star) -> np.ndarray:
    return np.arange(LOWEST, HIGHEST, 1 / (SAMPLES_PER_PEAK * np.ptp(star.t.numpy())))


def highest(frequencies: np.ndarray, power: np.ndarray) -> float:
    """A power above 1 is a numerical failure, which many terms have near the daily aliases."""
    return frequencies[np.where(power <= 1, power, 0).argmax()]


def astropy(terms: int, star: Star) -> float:
    frequencies, method = grid(star), "fast" if terms == 1 else "fastchi2"
    periodogram = LombScargle(star.t.numpy(), star.x.numpy(), nterms=terms)
    return highest(frequencies, periodogram.power(frequencies, method=method))


def nifty_power(terms: int, star: Star, frequencies: np.ndarray) -> np.ndarray:
    """Six digits are faster than its default nine, at which a singular system aborts it."""
    band = {"fmin": frequencies[0], "fmax": frequencies[-1], "Nf": len(frequencies)}
    options = {"nterms": terms, "nthreads": 1, "finufft_kwargs": {"eps": 1e-6}}
    return nifty_ls.lombscargle(star.t.numpy(), star.x.numpy(), **band, **options).power


def nifty(terms: int, star: Star) -> float:
    frequencies = grid(star)
    return highest(frequencies, nifty_power(terms, star, frequencies))


def two_stages(star: Star) -> float:
    frequencies = grid(star)
    power = nifty_power(1, star, frequencies)
    peaks = find_peaks(power)[0]
    best = frequencies[peaks[np.argpartition(power[peaks], -PEAKS)[-PEAKS:]]]
    near = (best[:, None] + ZOOM * (frequencies[1] - frequencies[0])).ravel()
    periodogram = LombScargle(star.t.numpy(), star.x.numpy(), nterms=HARMONICS)
    return highest(near, periodogram.power(near, method="chi2"))


def light_curve(star: Star, frequency: float) -> Tensor:
    """A fit of `HARMONICS` harmonics at a given frequency, at the held-out times."""
    orders = torch.arange(-HARMONICS, HARMONICS + 1).double()
    seen, asked = (
        (math.tau * 1j * frequency * t[:, None] * orders).exp() for t in (star.t, star.query)
    )
    gram = seen.mH @ seen + torch.diag(2 * RIDGE * orders**2)
    return (asked @ torch.linalg.solve(gram, seen.mH @ star.x.cdouble())).real


class Gated(nn.Module):
    """A GRU that reads a star in both directions, with the held-out times as blank positions."""

    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(5, WIDTH, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, stars: list[Star]) -> list[Tensor]:
        rows, orders = [], []
        for star in stars:
            t, order = torch.cat([star.t, star.query]).sort()
            x = nn.functional.pad(4 * (star.x - star.x.mean()), (0, len(star.query)))[order]
            gaps = t.diff(prepend=t[:1])
            timing = gaps.log1p() / 3, (math.tau * gaps).sin(), (math.tau * gaps).cos()
            rows.append(torch.stack([x, order < len(star.t), *timing], 1).float())
            orders.append(order.argsort()[len(star.t) :])
        packed = nn.utils.rnn.pack_sequence(rows, enforce_sorted=False)
        states = nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)[0]
        guesses = zip(self.head(states)[..., 0] / 4, orders, stars, strict=True)
        return [guess[order] + star.x.mean() for guess, order, star in guesses]


def misses(guesses: list[Tensor], stars: list[Star]) -> list[Tensor]:
    return [guess - star.truth for guess, star in zip(guesses, stars, strict=True)]


def trained(tables: list[Tensor]) -> Gated:
    """The GRU at the step that does best on a fifth of these stars, which it does not train on."""
    model, least, best = Gated(), math.inf, {}
    validation, tables = list(map(split, tables[::5] * 3)), [*tables]
    del tables[::5]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(STEPS):
        stars = [split(tables[index]) for index in torch.randperm(len(tables))[:BATCH]]
        optimizer.zero_grad()
        torch.cat(misses(model(stars), stars)).square().mean().backward()
        optimizer.step()
        if step % 25 == 0:
            with torch.no_grad():
                error = torch.cat(misses(model(validation), validation)).square().mean()
            if error < least:
                least, best = error, {k: v.clone() for k, v in model.state_dict().items()}
    model.load_state_dict(best)
    return model.requires_grad_(False)


def padded(stars: list[Star]) -> tuple[Tensor, Tensor, Tensor]:
    x = pad_sequence([star.x for star in stars], True, math.nan)
    return x[..., None], pad_sequence([star.t for star in stars], True), ~x.isnan()


def report(
    name: str, stars: list[Star], guesses: list[Tensor], found: list[float], seconds: float
) -> None:
    errors = misses(guesses, stars)
    typical = torch.stack([error.square().mean().sqrt() for error in errors]).median()
    cells = [name, f"{torch.cat(errors).square().mean().sqrt():.3f}", f"{typical:.3f}", "", ""]
    if found:
        ratios = np.array(found) / [star.frequency for star in stars]
        cells[3] = f"{np.mean(abs(ratios - 1) < TOLERANCE):.1%}"
    if seconds:
        cells[4] = f"{1e3 * seconds / len(stars):,.1f} ms"
    print("|", " | ".join(cells), "|", flush=True)


def main(tables: list[Tensor]) -> None:
    stars = list(map(split, tables))
    band = {"min_frequency": math.tau * LOWEST, "max_frequency": math.tau * HIGHEST}
    comb = WaveComb(HARMONICS, **band).requires_grad_(False)
    # Each of the two GRUs is scored on the half of the stars that the other trained on.
    grus = trained(tables[1::2]), trained(tables[::2])

    def by_comb(some: list[Star]) -> list[float]:
        return (comb.fundamental(*padded(some)) / math.tau).tolist()

    def each(search: Callable[[Star], float]) -> Callable[[list[Star]], list[float]]:
        return lambda some: list(map(search, some))

    searches = {
        **{f"Astropy, `nterms={n}`": each(partial(astropy, n)) for n in (1, HARMONICS)},
        **{f"nifty-ls, `nterms={n}`": each(partial(nifty, n)) for n in range(1, HARMONICS + 1)},
        f"nifty-ls, then Astropy with `nterms={HARMONICS}` at {PEAKS} peaks": each(two_stages),
        "`WaveComb`, one star at a time": each(lambda star: by_comb([star])[0]),
        "`WaveComb`, ten at a time": by_comb,
    }
    found, seconds = defaultdict(list), defaultdict(float)
    for search in searches.values():
        search(stars[:1])
    # The methods take turns, so that a busy machine slows them alike.
    for first in range(0, len(stars), 10):
        for name, search in searches.items():
            began = time.process_time()
            found[name] += search(stars[first : first + 10])
            seconds[name] += time.process_time() - began

    print(
        "| Method | RMSE | Median star's RMSE | Periods found | Time a star |\n" + "|---" * 5 + "|"
    )
    report("the star's mean", stars, [star.x.mean() for star in stars], [], 0)
    began = time.process_time()
    guesses = [grus[index % 2]([star])[0] for index, star in enumerate(stars)]
    report("GRU", stars, guesses, [], time.process_time() - began)
    for name, frequencies in found.items():
        if "WaveComb" in name:
            guesses = [comb(star.x[:, None], star.t, star.query)[:, 0] for star in stars]
        else:
            guesses = list(map(light_curve, stars, frequencies))
        report(name, stars, guesses, frequencies, seconds[name])
    told = [light_curve(star, star.frequency) for star in stars]
    report("told the catalogue's period", stars, told, [], 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stars", type=int, help="take only the first so many")
    count = parser.parse_args().stars
    default = Path(__file__).parents[2] / "shared" / "data"
    path = Path(os.environ.get("TORCHDYN_TORUS_DATA", default)) / "rr_lyrae.csv.gz"
    if not path.is_file():
        print(f"Skipped: set TORCHDYN_TORUS_DATA to the folder that holds {path.name}.")
        sys.exit()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    groups = pd.read_csv(path).groupby("star")[["time", "mag", "period"]]
    main([torch.tensor(table.to_numpy()).T for _, table in groups][:count])
