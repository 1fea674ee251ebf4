"""The group of commands, and how errors reach the user."""

import importlib
import os
import sys
from typing import Any

import click
from jitnet.cli.bench import bench
from jitnet.cli.embed import embed
from jitnet.cli.info import info
from jitnet.cli.models import evaluate, export, predict
from jitnet.cli.train import train
from jitnet.cli.warmup import warmup

from jitnet.core.errors import JitnetError
from jitnet.core.messages import discard
from jitnet.core.version import VERSION
from jitnet.products.winograd import set_winograd
from jitnet.runs.safe_text import printable


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except JitnetError as error:
            raise click.ClickException(printable(str(error))) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        except MemoryError as error:
            raise click.ClickException(f"Out of memory. Use a smaller model or batch size. {error}") from None
        except BrokenPipeError:
            raise  # as after `| head`, on which click ends quietly
        except OSError as error:
            discard(sys.stdout)
            what = f"use {error.filename}" if error.filename else "write the output"
            raise click.ClickException(printable(f"Cannot {what}: {error.strerror or error}.")) from None


@click.group(
    cls=_Commands,
    commands=[train, predict, evaluate, export, embed, bench, warmup, info],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, prog_name="jitnet")
@click.option("--import", "modules", metavar="MODULE", multiple=True, help="One with layers or formulas of your own.")
@click.option("--no-winograd", is_flag=True, help="Do every convolution directly, which is slower and rounds less.")
def main(modules: tuple[str, ...], no_winograd: bool) -> None:
    """Train small and medium neural networks, fast, on an ordinary CPU."""
    if no_winograd:
        set_winograd(False)
    if modules:
        sys.path.append(os.getcwd())
    for module in (each.removesuffix(".py") for each in modules):
        if not all(module.split(".")) or os.sep in module:
            raise click.BadParameter(
                f"{module!r} is not a module's name. Give that of one that is installed or in the current folder.",
                param_hint="--import",
            )
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise click.BadParameter(f"{error}.", param_hint="--import") from None
