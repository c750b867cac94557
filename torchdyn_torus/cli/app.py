"""The command line. It imports the rest only when a command runs, so `--help` is instant."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Try the torus regulariser before you touch your own model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Steps = Annotated[int, typer.Option(min=1, help="Training steps for each model.")]
Seed = Annotated[int, typer.Option(min=0, help="Seed of the weights and the batches.")]
Force = Annotated[bool, typer.Option("--force", help="Replace earlier results.")]


@contextmanager
def _one_line_failures() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from None


@app.command()
def demo(
    output: Annotated[Path, typer.Option(help="Folder for the picture.")] = Path("torus-demo"),
    steps: Steps = 600,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Train one NeuralODE with and without the callback, on two coupled oscillators."""
    from .demo import run

    with _one_line_failures():
        run(output, steps, seed, force)


@app.command()
def fit(
    file: Annotated[Path, typer.Argument(help="A table with a time column and state columns.")],
    time: Annotated[
        str | None,
        typer.Option(
            help="The time column, by name or number from 1.",
            show_default="time, t or date, else the first",
        ),
    ] = None,
    columns: Annotated[
        str | None,
        typer.Option(help="The state columns, separated by commas.", show_default="all others"),
    ] = None,
    sigma: Annotated[
        str | None,
        typer.Option(
            help="A column of errors, or one for each state column.",
            show_default="columns named like err or sigma",
        ),
    ] = None,
    date_format: Annotated[
        str | None,
        typer.Option(help="How dates are written, such as %d/%m/%Y, if that is unclear."),
    ] = None,
    dim: Annotated[
        int | None,
        typer.Option(min=1, max=3, help="The number of frequencies.", show_default="from the data"),
    ] = None,
    holdout: Annotated[
        float, typer.Option(min=0.01, max=0.9, help="The last share of the rows, to forecast.")
    ] = 0.3,
    output: Annotated[
        Path | None, typer.Option(help="Folder for the results.", show_default="FILE-torus")
    ] = None,
    steps: Steps = 600,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Find a recording's frequencies, and forecast its end with and without the callback."""
    from .table import read_table

    with _one_line_failures():
        table = read_table(file, time, columns, sigma, date_format)
        from .fit import run

        run(table, dim, holdout, output or Path(f"{file.stem}-torus"), steps, seed, force)
