"""`jitnet train`"""

from pathlib import Path
from typing import Any

import click

from jitnet.training.progress import format_figures


@click.command()
@click.argument("config", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--data", metavar="digits|FOLDER", help="The built-in digits (the default), or a folder of IDX files.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="The run folder. [default: runs/NAME]")
@click.option("--overwrite", is_flag=True, help="Replace the files of an earlier run in that folder.")
@click.option("--epochs", type=int, help="Passes over the data.")
@click.option("--batch-size", type=int, help="Samples in each step.")
@click.option("--lr", type=float, help="The learning rate, or a schedule's highest.")
@click.option("--seed", type=int, help="Fixes the first weights, the split and the shuffling.")
@click.option("--device", help="Where to train: cpu.")
@click.option("--threads", type=int, help="[default: all cores]")
def train(config: Path | None, out: Path | None, overwrite: bool, **options: Any) -> None:
    """Train a model and write a run folder.

    Options replace the settings in the YAML file CONFIG. What neither gives is chosen to suit the data.
    """
    from jitnet.runs import run  # here, so that the other commands start without pydantic
    from jitnet.runs.config import load_config

    settings = load_config(config, {key: value for key, value in options.items() if value is not None})
    folder, metrics = run.train(settings, out, overwrite)
    for part in ("validation", "test"):
        if part in metrics:
            click.echo(f"{part}: {format_figures(metrics[part])}")
    click.echo(f"Wrote {folder}")
