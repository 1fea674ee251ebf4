"""`jitnet train`"""

import time
from pathlib import Path
from typing import Any

import click
from jitnet.cli import options
from jitnet.cli.ranks import on_launched_ranks

from jitnet.training.progress import format_metrics


@click.command()
@click.argument("config", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--data", metavar="digits|PATH", help="A table, NumPy arrays, or a folder of images, IDX or CIFAR files.")
@click.option("--target", metavar="COLUMN", help="What to predict: a name, or a position from 0. -1 is the last.")
@click.option("--test", metavar="PATH", help="Data to test the finished model on.")
@click.option("--task", type=click.Choice(["classification", "regression"]), help="[default: as the target suggests]")
@click.option("--drop", metavar="COLUMN", multiple=True, help="Leave this column out. May be repeated.")
@click.option("--categorical", metavar="COLUMN", multiple=True, help="Take this column as categories. May be repeated.")
@click.option("--text", metavar="COLUMN", multiple=True, help="Take this column as free text. May be repeated.")
@click.option("--text-encoder", metavar="NAME", help="Also read free text with this pretrained model, or its folder.")
@click.option(
    "--group", metavar="COLUMN", multiple=True, help="Keep together the rows with one value. May be repeated."
)
@click.option("--window", type=int, help="Take the table as a time series, and forecast from this many rows.")
@click.option("--horizon", type=int, help="How many rows ahead to forecast. [default: 1]")
@click.option("--forecast", metavar="STEPS", type=int, help="Forecast all of this many steps after each series' end.")
@click.option("--season", metavar="STEPS", type=int, help="The length of a forecast's cycle. [default: chosen]")
@click.option("--known", metavar="COLUMN", multiple=True, help="A column that a forecast knows ahead. May be repeated.")
@options.steps_of_series
@options.text_style
@click.option("--image-size", type=int, help="The side that image files are scaled to.")
@click.option("--validation", type=float, help="The fraction to hold out.")
@click.option("--folds", type=int, help="Average this many models of a table, each without one fold. [default: 6]")
@click.option("--split", type=click.Choice(["auto", "random"]), help="random ignores copies, IDs and time order.")
@click.option("--quick", is_flag=True, default=None, help="One small model of a table, in place of the average.")
@click.option("--time-limit", metavar="SECONDS", type=float, help="For the whole run.")
@click.option("--class-weight", type=click.Choice(["balanced"]), help="Make rare classes count as much as common ones.")
@click.option("--epochs", type=int, help="Passes over the data.")
@click.option("--batch-size", type=int, help="Samples in each step.")
@click.option("--lr", type=float, help="The learning rate, or a schedule's highest.")
@click.option("--seed", type=int, help="Fixes the first weights, the split and the shuffling.")
@click.option("--precision", type=click.Choice(["full", "bf16"]), help="Of training's products. [default: full]")
@click.option("--device", metavar="cpu|cuda", help="[default: cpu]")
@options.threads
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Any key, such as model.0.units=64.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="The run folder. [default: runs/NAME]")
@click.option("--overwrite", is_flag=True, help="Replace the files of an earlier run in that folder.")
@click.option("--resume", is_flag=True, help="Go on with the run in that folder, or with the latest one.")
@click.option("--print-config", is_flag=True, help="Print the complete config instead of training.")
def train(
    config: Path | None,
    assignments: tuple[str, ...],
    out: Path | None,
    overwrite: bool,
    resume: bool,
    print_config: bool,
    **given: Any,
) -> None:
    """Train a model and write a run folder.

    Options replace the settings in the YAML file CONFIG. What neither gives is chosen to suit the data.
    """
    if overwrite and resume:
        raise click.UsageError("--overwrite starts again and --resume goes on. Choose one.")
    began = time.monotonic()
    from jitnet.runs import run  # here, so that the other commands start without pydantic
    from jitnet.runs.config.request import make_request

    with on_launched_ranks() as ranks:
        request = ranks.on_first(lambda: make_request(config, options.given(given), assignments, out, resume))
        if resume and not request.earlier and not print_config and ranks.rank == 0:
            click.echo("There is no run to resume, so this one starts from the beginning.", err=True)
        if print_config:
            ranks.on_first(lambda: click.echo(run.prepare(request, began=began)[0].to_yaml().encode(), nl=False))
            return
        folder, metrics = run.train(request, overwrite, ranks, began)
    for part in ("validation", "test", "baseline", "last_season", "smoothing", "linear", "shuffled"):
        if part in metrics:
            click.echo(f"{part}: {format_metrics(metrics[part])}")
    if ranks.rank == 0:
        click.echo(f"Wrote {folder}")
