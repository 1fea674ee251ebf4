"""`jitnet bench`"""

import json
import operator
from pathlib import Path
from typing import Any

import click
from jitnet.cli import options
from jitnet.cli.ranks import on_launched_ranks

from jitnet.core.messages import say
from jitnet.core.threads import get_threads, using_threads
from jitnet.storage.files import write_atomically

_only = click.option("--only", metavar="NAME", multiple=True, help="Run just this one. May be repeated.")
_json = click.option(
    "--json", "json_file", type=options.OUTPUT_FILE, callback=options.in_a_folder, help="Also write the results here."
)
_shared_options = options.together(
    _only,
    _json,
    options.threads,
    click.option("--rounds", type=click.IntRange(1), default=9, show_default=True, help="Turns for each engine."),
)
_device = click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
_chart = click.option(
    "--chart", type=options.OUTPUT_FILE, callback=options.in_a_folder, help="Draw the speeds, as SVG."
)
_training_options = options.together(
    _shared_options,
    _device,
    click.option(
        "--also",
        type=click.Choice(["compile", "bf16", "from-torch", "one-thread", "denormals"]),
        multiple=True,
        help="Also time torch.compile, bfloat16, or jitnet through from_torch, on one thread or on denormals. "
        "May be repeated.",
    ),
    click.option("--cold", is_flag=True, help="Also time jitnet's start with an empty kernel cache."),
    click.option("--profile", is_flag=True, help="Show the time, GFLOP/s and GB/s of each of jitnet's kernels."),
    click.option("--avx2", is_flag=True, help="Hold all the engines to AVX2."),
    _chart,
)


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


def _time_training(
    workloads: dict[str, Any],
    with_models: bool,
    only: tuple[str, ...],
    json_file: Path | None,
    chart: Path | None,
    threads: int | None,
    **setup: Any,
) -> None:
    from jitnet.benchmarks.harness import tables, turns
    from jitnet.benchmarks.train import run as training
    from jitnet.benchmarks.train.chart import training_chart

    if setup["profile"] and setup["device"] != "cpu":
        raise click.UsageError("--profile times the CPU's kernels only.")
    chosen = {name: workloads[name] for name in turns.select(workloads, only, operator.eq)}
    results = training.run(chosen, training.Setup(threads or get_threads(), **setup), say)
    _finish(results, tables.training_table(results, with_models=with_models), json_file)
    if chart:
        write_atomically(chart, training_chart(results).encode())


@bench.command()
@_training_options
def train(**given: Any) -> None:
    """Time training steps of whole models."""
    from jitnet.benchmarks.harness.workloads import DEPTHWISE, WORKLOADS
    from jitnet.benchmarks.written.workloads import RESEARCH, WRITTEN

    _time_training(WORKLOADS | DEPTHWISE | WRITTEN | RESEARCH, False, **given)


@bench.command()
@_training_options
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Which models to draw.")
def shapes(seed: int, **given: Any) -> None:
    """Time training steps of random models with odd sizes."""
    from jitnet.benchmarks.train.shapes import random_workloads

    _time_training(random_workloads(seed), True, **given)


@bench.command("threads")
@_shared_options
@_chart
def scaling(
    only: tuple[str, ...], json_file: Path | None, threads: int | None, rounds: int, chart: Path | None
) -> None:
    """Time training steps on 1, 2, 4, ... threads, up to all or to --threads."""
    from jitnet.benchmarks.harness import tables, turns
    from jitnet.benchmarks.harness.workloads import DEPTHWISE, WORKLOADS
    from jitnet.benchmarks.train import scaling
    from jitnet.benchmarks.train.chart import scaling_chart
    from jitnet.benchmarks.written.workloads import WRITTEN

    every = WORKLOADS | DEPTHWISE | WRITTEN
    chosen = {name: every[name] for name in turns.select(every, only or [*WORKLOADS, *DEPTHWISE, "gpt"], operator.eq)}
    results = scaling.run(chosen, threads or get_threads(), rounds, say)
    _finish(results, tables.scaling_table(results), json_file)
    if chart:
        write_atomically(chart, scaling_chart(results).encode())


@bench.command()
@_shared_options
def accelerate(only: tuple[str, ...], json_file: Path | None, threads: int | None, rounds: int) -> None:
    """Time a plain PyTorch loop with jn.accelerate and without."""
    from jitnet.benchmarks.harness import tables, turns
    from jitnet.benchmarks.harness.workloads import DEPTHWISE, WORKLOADS
    from jitnet.benchmarks.train import accelerated
    from jitnet.benchmarks.train.run import Setup
    from jitnet.benchmarks.written.workloads import WRITTEN

    every = WORKLOADS | DEPTHWISE | accelerated.HARD_CASES | {name: WRITTEN[name] for name in ("gpt", "residual")}
    chosen = {name: every[name] for name in turns.select(every, only or accelerated.USUAL, operator.eq)}
    results = accelerated.run(chosen, Setup(threads or get_threads(), rounds), say)
    _finish(results, tables.accelerated_table(results), json_file)


@bench.command()
@_shared_options
@click.option("--int8", "in_int8", is_flag=True, help="Time both in int8. onnxruntime's model is quantized statically.")
def predict(only: tuple[str, ...], json_file: Path | None, threads: int | None, rounds: int, in_int8: bool) -> None:
    """Time predict on 1 and 256 samples, beside onnxruntime."""
    from jitnet.benchmarks import prediction
    from jitnet.benchmarks.harness import tables

    results = prediction.run(only, threads or get_threads(), rounds, say, "int8" if in_int8 else "full")
    _finish(results, tables.prediction_table(results), json_file)


@bench.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--model", metavar="NAME", help="[default: sentence-transformers/all-MiniLM-L6-v2, which is downloaded]")
@click.option("--onnx", metavar="NAME", help="Its export for onnxruntime. [default: Xenova/all-MiniLM-L6-v2]")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True, help="Turns for each engine.")
@options.together(_json, options.threads)
def embed(
    file: Path | None, model: str | None, onnx: str | None, rounds: int, json_file: Path | None, threads: int | None
) -> None:
    """Time a text encoder on the lines of FILE, or on made-up texts, beside PyTorch and onnxruntime."""
    from jitnet.benchmarks import embedding
    from jitnet.benchmarks.harness import tables

    from jitnet.data.tables.cells import TextStyle
    from jitnet.runs.predict.embeddings import texts_in

    texts = list(map(str, texts_in(file, (), TextStyle()))) if file else embedding.made_up_texts()
    if not texts:
        raise click.BadParameter("it has no lines.", param_hint="FILE")
    if not model:
        model, onnx = "sentence-transformers/all-MiniLM-L6-v2", onnx or "Xenova/all-MiniLM-L6-v2"
    results = embedding.run(model, onnx, texts, threads or get_threads(), rounds, say)
    _finish(results, tables.embedding_table(results), json_file)


@bench.command()
@options.together(_only, _json, options.threads)
def memory(only: tuple[str, ...], json_file: Path | None, threads: int | None) -> None:
    """Measure resident memory in training, beside PyTorch's."""
    from jitnet.benchmarks.harness import tables
    from jitnet.benchmarks.train import memory

    results = memory.run(only, threads or get_threads(), say)
    _finish(results, tables.memory_table(results), json_file)


@bench.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--accuracy", type=click.FloatRange(0, 1, min_open=True), default=0.91, show_default=True, help="The goal."
)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Seeds for each engine.")
@options.together(_json, options.threads)
def race(folder: Path, accuracy: float, rounds: int, json_file: Path | None, threads: int | None) -> None:
    """Time the way to a test accuracy, beside PyTorch. FOLDER has the IDX files of Fashion-MNIST."""
    from jitnet.benchmarks.harness import tables
    from jitnet.benchmarks.train import race

    results = race.run(folder, accuracy, threads or get_threads(), rounds, say)
    _finish(results, tables.race_table(results), json_file)


@bench.command()
@_shared_options
def ranks(only: tuple[str, ...], json_file: Path | None, threads: int | None, rounds: int) -> None:
    """Under mpiexec, time all the ranks beside one. --only chooses the workload, by default cnn."""
    from jitnet.benchmarks.harness import tables, turns
    from jitnet.benchmarks.harness.workloads import WORKLOADS
    from jitnet.benchmarks.train import ranks

    with on_launched_ranks() as launched, using_threads(threads):
        if launched.size == 1:
            raise click.UsageError("Start it on several ranks: mpiexec -n 2 jitnet bench ranks")
        results = ranks.run(WORKLOADS[turns.select(WORKLOADS, only or ["cnn"], operator.eq)[0]], launched, rounds)
    if launched.rank == 0:
        _finish(results, tables.ranks_table(results), json_file)


@bench.command()
@_shared_options
@_device
def layers(only: tuple[str, ...], json_file: Path | None, threads: int | None, rounds: int, device: str) -> None:
    """Time each layer's two passes and each optimizer's step. --only takes part of a row's name."""
    from jitnet.benchmarks.harness import tables
    from jitnet.benchmarks.layers import run as pieces

    results = pieces.run(only, threads or get_threads(), rounds, say, device)
    _finish(results, tables.pieces_table(results), json_file)


@bench.command()
@_shared_options
@click.option(
    "--memory-steps", type=click.IntRange(0), default=1_000_000, show_default=True, help="To watch memory over."
)
def online(only: tuple[str, ...], json_file: Path | None, threads: int | None, rounds: int, memory_steps: int) -> None:
    """Time one step of an OnlineLearner with RTRL, beside RTRL in NumPy."""
    from jitnet.benchmarks.harness import tables
    from jitnet.benchmarks.online import run as online

    results = online.run(only, threads or get_threads(), rounds, memory_steps, say)
    _finish(results, tables.online_table(results), json_file)


@bench.command()
@_shared_options
def sklearn(only: tuple[str, ...], json_file: Path | None, threads: int | None, rounds: int) -> None:
    """Time the estimators' fit beside scikit-learn's MLP."""
    from jitnet.benchmarks import estimators
    from jitnet.benchmarks.harness import tables

    results = estimators.run(only, threads or get_threads(), rounds, say)
    _finish(results, tables.estimators_table(results), json_file)


@bench.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--target", metavar="COLUMN", default="-1", help="In each file. [default: the last]")
@click.option("--task", type=click.Choice(["classification", "regression"]), help="[default: as the target suggests]")
@click.option("--drop", metavar="COLUMN", multiple=True, help="Leave this column out. May be repeated.")
@options.text_style
@click.option("--splits", type=click.IntRange(1), default=3, show_default=True, help="Into training and test rows.")
@_json
@options.threads
def trees(files: tuple[Path, ...], splits: int, json_file: Path | None, threads: int | None, **settings: Any) -> None:
    """Compare the errors of `jitnet train` on the tables FILES with those of LightGBM and CatBoost."""
    from jitnet.benchmarks import trees
    from jitnet.benchmarks.harness import tables

    with using_threads(threads):
        results = trees.run(files, options.given(settings) | {"threads": get_threads()}, splits, say)
    _finish(results, tables.trees_table(results), json_file)


@bench.command()
@click.argument("data", metavar="FILE", type=click.Path(exists=True, dir_okay=False))
@click.option("--target", metavar="COLUMN", help="What to forecast.")
@click.option("--forecast", metavar="STEPS", type=int, required=True, help="How many to hold out of each series.")
@click.option("--group", metavar="COLUMN", multiple=True, help="What tells the series apart. May be repeated.")
@click.option("--season", metavar="STEPS", type=int, help="For all the engines. [default: as jitnet finds it]")
@click.option("--each", "each_alone", is_flag=True, help="Give jitnet each series by itself, as the rivals have them.")
@options.together(options.steps_of_series, options.text_style, _json, options.threads)
def forecasts(each_alone: bool, json_file: Path | None, threads: int | None, **settings: Any) -> None:
    """Compare forecasts of the end of each series in FILE with those of statsforecast's AutoETS and AutoTheta."""
    from jitnet.benchmarks import forecasting
    from jitnet.benchmarks.harness import tables

    with using_threads(threads):
        results = forecasting.run(options.given(settings) | {"threads": get_threads()}, each_alone, say)
    _finish(results, tables.forecasts_table(results), json_file)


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
    from jitnet.benchmarks import gpu
    from jitnet.benchmarks.harness import tables

    results = gpu.run(
        only,
        small,
        get_threads(),
        say,
        lambda so_far: write_atomically(json_file, json.dumps(so_far, indent=2).encode()),
    )
    for name, timing in results["timings"].items():
        table = tables.pieces_table if name == "layers" else tables.training_table
        click.echo(f"{name}: {timing}" if isinstance(timing, str) else table(timing) + "\n")
    failed = [name for name, outcome in results["comparisons"].items() if not outcome["agrees"]]
    click.echo(f"{len(results['comparisons']) - len(failed)} of {len(results['comparisons'])} comparisons agree.")
    if failed:
        raise click.ClickException(f"These differ from the CPU: {', '.join(failed)}.")
