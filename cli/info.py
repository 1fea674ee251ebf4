"""`jitnet info`"""

import click
from jitnet.benchmarks.harness.machine import describe_machine


@click.command()
def info() -> None:
    """Show versions, the processor, threads and the cache folder."""
    facts = describe_machine()
    for name, value in facts.items():
        click.echo(f"{name:{max(map(len, facts))}}  {value}")
