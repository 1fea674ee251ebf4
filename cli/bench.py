"""`jitnet bench`"""

import json
import sys
from pathlib import Path
from typing import Any

import click
from jitnet.cli import options

from jitnet.core.threads import get_threads
from jitnet.storage.files import write_atomically

_shared_options = options.together(
    click.option("--only", metavar="NAME", multiple=True, help="Run just this one. May be repeated."),
    click.option(
        "--json",
        "json_file",
        type=options.OUTPUT_FILE,
        callback=options.in_a_folder,
        help="Also write the results here.",
    ),
    options.threads,
    click.option("--rounds", type=click.IntRange(1), default=9, show_default=True, help="Turns for each engine."),
)


_device = click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _finish(results: dict[str, Any], table: str, json_file: Path | None) -> None:
    click.echo(table)
    if json_file:
        write_atomically(json_file, json.dumps(results, indent=2).encode())


class _TrainByDefault(click.Group):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        names_none = not args or (args[0].startswith("-") and args[0] not in context.help_option_names)
        return super().parse_args(context, ["train", *args] if names_none else args)


@click.group(cls=_TrainByDefault)
def bench() -> None:
    """Time jitnet beside PyTorch and JAX, where they are installed. Alone, it runs `train`."""


@bench.command()
@_shared_options
@_device
@click.option("--cold", is_flag=True, help="Also time jitnet's start with an empty kernel cache.")
def train(
    only: tuple[str, ...], json_file: Path | None, threads: int | None, rounds: int, device: str, cold: bool
) -> None:
    """Time training steps of whole models."""
    from jitnet.benchmarks import tables, training

    results = training.run(only, threads or get_threads(), rounds, cold, _say, device)
    _finish(results, tables.training_table(results), json_file)


@bench.command()
@_shared_options
@_device
def layers(only: tuple[str, ...], json_file: Path | None, threads: int | None, rounds: int, device: str) -> None:
    """Time each layer's two passes and each optimizer's step. --only takes part of a row's name."""
    from jitnet.benchmarks import pieces, tables

    results = pieces.run(only, threads or get_threads(), rounds, _say, device)
    _finish(results, tables.pieces_table(results), json_file)


@bench.command()
@_shared_options
@click.option(
    "--memory-steps", type=click.IntRange(0), default=1_000_000, show_default=True, help="To watch memory over."
)
def online(only: tuple[str, ...], json_file: Path | None, threads: int | None, rounds: int, memory_steps: int) -> None:
    """Time one step of an OnlineLearner with RTRL, beside RTRL in NumPy."""
    from jitnet.benchmarks import online, tables

    results = online.run(only, threads or get_threads(), rounds, memory_steps, _say)
    _finish(results, tables.online_table(results), json_file)


@bench.command()
@_shared_options
def sklearn(only: tuple[str, ...], json_file: Path | None, threads: int | None, rounds: int) -> None:
    """Time the estimators' fit beside scikit-learn's MLP."""
    from jitnet.benchmarks import estimators, tables

    results = estimators.run(only, threads or get_threads(), rounds, _say)
    _finish(results, tables.estimators_table(results), json_file)


@bench.command()
@click.option(
    "--json",
    "json_file",
    type=options.OUTPUT_FILE,
    callback=options.in_a_folder,
    required=True,
    help="For the results.",
)
@click.option(
    "--only", metavar="NAME", multiple=True, help="Just the comparisons whose name holds this, and no timings."
)
@click.option("--small", is_flag=True, help="Just the comparisons, at sizes that suit the simulator.")
def gpu(json_file: Path, only: tuple[str, ...], small: bool) -> None:
    """Compare every GPU kernel with the CPU's, and then time the GPU beside PyTorch."""
    from jitnet.benchmarks import gpu, tables

    results = gpu.run(
        only,
        small,
        get_threads(),
        _say,
        lambda so_far: write_atomically(json_file, json.dumps(so_far, indent=2).encode()),
    )
    for name, timing in results["timings"].items():
        table = tables.pieces_table if name == "layers" else tables.training_table
        click.echo(f"{name}: {timing}" if isinstance(timing, str) else table(timing) + "\n")
    failed = [name for name, outcome in results["comparisons"].items() if not outcome["agrees"]]
    click.echo(f"{len(results['comparisons']) - len(failed)} of {len(results['comparisons'])} comparisons agree.")
    if failed:
        raise click.ClickException(f"These differ from the CPU: {', '.join(failed)}.")
