"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from jitnet.storage.files import PathLike

Command = Callable[..., None]


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Without those that were left out."""
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in options.items()
        if value not in (None, ())
    }


def in_a_folder(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}.")
    return path


def refuse_to_replace(out: Path | None, *inputs: PathLike) -> None:
    if out and out.exists() and any(Path(path).exists() and out.samefile(path) for path in inputs):
        raise click.UsageError(f"{out} is one of the inputs, and would be lost. Choose another file to write.")


OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)

text_style = together(
    click.option("--encoding", help="Of a table's text. [default: utf-8]"),
    click.option("--header/--no-header", default=None, help="Whether a table's first row holds names."),
    click.option("--decimal", type=click.Choice([".", ","]), help="A table's decimal mark."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="How to read dates such as 01/02/2024."),
    click.option(
        "--missing", metavar="TEXT", multiple=True, help="One more spelling of a missing value. May be repeated."
    ),
    click.option("--sheet", metavar="NAME", help="Of a workbook. [default: the first with data]"),
)
steps_of_series = together(
    click.option("--every", metavar="STEP", help="For a forecast, add up the rows of each hour, day, week or month."),
    click.option("--repeats", type=click.Choice(["sum", "mean"]), help="What to make of rows with the same time."),
    click.option("--absent", type=click.Choice(["zero", "gap"]), help="What a step without a row means."),
)
threads = click.option("--threads", type=click.IntRange(1), help="[default: all cores]")
precision = click.option(
    "--precision",
    type=click.Choice(["full", "bf16", "int8"]),
    default="full",
    show_default=True,
    help="Of the products.",
)
