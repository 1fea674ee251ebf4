"""`jitnet predict`, `evaluate` and `export`: the commands that take a trained model."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import click
from jitnet.cli import options

import jitnet as jn
from jitnet.core.threads import using_threads
from jitnet.networks.internals import internals_of
from jitnet.storage.files import atomic_file
from jitnet.training.progress import format_metrics

_model = click.argument("model", type=click.Path(exists=True, path_type=Path))
_reading = options.together(options.precision, options.text_style, options.threads)


@click.command()
@_model
@click.argument("data", nargs=-1, required=True)
@_reading
@click.option("--out", type=options.OUTPUT_FILE, callback=options.in_a_folder, help="[default: standard output]")
@click.option("--probabilities", "--proba", is_flag=True, help="Add a column for each class.")
def predict(
    model: Path,
    data: tuple[str, ...],
    out: Path | None,
    probabilities: bool,
    precision: str,
    threads: int | None,
    **style: Any,
) -> None:
    """Write a CSV with one prediction for each row or image in DATA, or for each step of a forecast.

    MODEL is a model file or a run folder. DATA is one or more files or folders, which are taken in order.
    """
    from jitnet.runs.folder import model_file
    from jitnet.runs.predict.csv_output import predictions_as_csv
    from jitnet.runs.predict.data_notes import DataNotes
    from jitnet.runs.predict.model import load_model, text_style
    from jitnet.runs.safe_text import printable

    options.refuse_to_replace(out, model_file(model), *data)
    loaded = load_model(model, precision=precision)
    is_shown = out is None and sys.stdout.isatty()
    if probabilities and not loaded.recipe.target.classifies:
        raise click.UsageError("This is a regression model, which has no probabilities.")
    remarks = DataNotes()
    with using_threads(threads), atomic_file(out) if out else contextlib.nullcontext() as file:
        for text in predictions_as_csv(loaded, data, text_style(options.given(style)), probabilities, remarks):
            click.echo((printable(text) if is_shown else text).encode("utf-8", "replace"), file, nl=False)
    for line in remarks.lines():
        click.echo(printable(line), err=True)


@click.command()
@_model
@click.argument("data")
@_reading
@click.option("--target", metavar="FILE|COLUMN", help="For a .npy file: its targets' file or column.")
@click.option("--json", "as_json", is_flag=True, help="Print the metrics as JSON.")
def evaluate(
    model: Path, data: str, target: str | None, as_json: bool, precision: str, threads: int | None, **style: Any
) -> None:
    """Print the model's loss and metrics on DATA, which holds the targets too."""
    from jitnet.runs.folder import plain
    from jitnet.runs.predict.data_notes import DataNotes
    from jitnet.runs.predict.model import load_model, text_style
    from jitnet.runs.safe_text import say

    loaded = load_model(model, precision=precision)
    if target and loaded.recipe.inputs.kind in ("table", "series"):
        raise click.UsageError(
            f"--target is for NumPy files. This model's is the column {loaded.recipe.target.name!r}."
        )
    with using_threads(threads):
        metrics = loaded.evaluate(data, text_style(options.given(style)), target, remarks := DataNotes())
    click.echo(json.dumps(plain(metrics), indent=2) if as_json else format_metrics(metrics))
    for line in remarks.lines():
        say(line)


@click.command()
@_model
@click.argument("out", type=options.OUTPUT_FILE, callback=options.in_a_folder)
def export(model: Path, out: Path) -> None:
    """Write MODEL as the ONNX file OUT."""
    from jitnet.runs.folder import model_file
    from jitnet.runs.predict.model import model_of

    options.refuse_to_replace(out, model_file(model))
    net = jn.load(model_file(model), raw=True)
    jn.export_onnx(jn.Predictor(model_of(model, net)) if internals_of(net).recipe else net, out)
    click.echo(f"Wrote {out}")
