"""What the commands show and write."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib
import typer
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from torch import Tensor

from .. import plots

PICTURE = "forecast.png"
# The picture shows this many channels, for this many of the slowest periods at each end.
CHANNELS = 2
PERIODS = 5
# The share of new measurements that its band is to hold.
BAND = 0.95


def check_free(folder: Path, names: Sequence[str], force: bool) -> None:
    """Fail now, and not after training, if the results cannot go there."""
    if taken := [name for name in names if (folder / name).exists() and not force]:
        raise ValueError(f"{folder / taken[0]} exists. Pass --force, or another --output.")
    with TemporaryDirectory(dir=next(p for p in (folder, *folder.parents) if p.exists())):
        pass


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into place once all of them are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as scratch:
        yield Path(scratch)
        for file in sorted(Path(scratch).iterdir()):
            typer.echo(f"Wrote {file.replace(folder / file.name)}")


def print_errors(title: str, errors: Mapping[str, float]) -> None:
    typer.echo(f"\n{title}, as a share of the spread (about 1.4 means that phase is lost):")
    for name, error in errors.items():
        typer.echo(f"  {name:<24}{error:.3f}")


def print_columns(title: str, names: Sequence[str], errors: Sequence[float]) -> None:
    pairs = (f"{name} {error:.3g}" for name, error in zip(names, errors, strict=True))
    typer.echo(f"{title}: {', '.join(pairs)}")


def draw(
    path: Path,
    t: Tensor,
    truth: Tensor,
    guesses: Mapping[str, Tensor],
    period: float,
    labels: Sequence[str],
    band: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Both ends of the forecasts, and their errors throughout.

    States are (time, state), and the truth is NaN between its samples. `labels` names the time
    and then each channel, and `band` is the lower and upper limit of the fitted torus.
    """
    channels = min(CHANNELS, truth.shape[1])
    seen = ~truth.isnan().all(1)
    first, last, length = t[seen][0], t[seen][-1], PERIODS * period
    ends = {"Start": (t >= first) & (t <= first + length), "End": t >= last - length}
    with matplotlib.rc_context({"text.parse_math": False, "axes.formatter.useoffset": False}):
        figure = Figure(figsize=(11, 2.2 * channels + 2.8), layout="constrained")
        grid = figure.add_gridspec(channels + 1, 2)
        for channel in range(channels):
            for side, (end, shown) in enumerate(ends.items()):
                ax = figure.add_subplot(grid[channel, side])
                lines = {name: guess[shown, channel] for name, guess in guesses.items()}
                plots.forecasts(t[shown], truth[shown, channel], lines, ax)
                if band is not None:
                    lower, upper = (limit[shown, channel] for limit in band)
                    plots.band(t[shown], lower, upper, f"{BAND:.0%} band of the fit", ax)
                ax.set(title="" if channel else f"{end} of the forecast")
                ax.set(ylabel="" if side else labels[1 + channel])
        figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
        sampled = {name: guess[seen] for name, guess in guesses.items()}
        ax = plots.forecast_errors(t[seen], truth[seen], sampled, figure.add_subplot(grid[-1, :]))
        ax.set_xlabel(labels[0])
        ax.yaxis.set(major_formatter="{x:g}", minor_formatter="")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        figure.savefig(path, dpi=110)
