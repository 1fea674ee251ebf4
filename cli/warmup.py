"""`jitnet warmup`"""

import sys

import click

from jitnet.core import cache
from jitnet.storage.files import explained


@click.command()
def warmup() -> None:
    """Compile the built-in float32 kernels now, as for a container image, so that no later run waits for them."""
    from jitnet.benchmarks.warmup import steps

    with explained("write", cache.folder()):
        cache.require_writable()
    with click.progressbar(steps(), label="Compiling", file=sys.stderr) as bar:
        for step in bar:
            step()
    click.echo(f"The kernels are in {cache.folder()}")
