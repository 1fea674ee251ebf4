"""The group of commands, and how errors reach the user."""

from typing import Any

import click
from jitnet.cli.bench import bench
from jitnet.cli.info import info
from jitnet.cli.models import evaluate, export, predict
from jitnet.cli.train import train
from jitnet.cli.warmup import warmup

from jitnet.core.errors import JitnetError
from jitnet.core.version import VERSION
from jitnet.runs.output import printable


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


@click.group(
    cls=_Commands,
    commands=[train, predict, evaluate, export, bench, warmup, info],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, prog_name="jitnet")
def main() -> None:
    """Train small and medium neural networks, fast, on an ordinary CPU."""
