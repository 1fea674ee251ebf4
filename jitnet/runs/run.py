"""One run of `jitnet train`, from the request to the run folder."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.core.errors import ConfigError
from jitnet.core.ranks import ALONE, Ranks
from jitnet.core.threads import set_threads
from jitnet.data.sources import kind_of
from jitnet.data.tables.table import Table
from jitnet.networks.internals import internals_of
from jitnet.runs import building, training
from jitnet.runs.config import defaults
from jitnet.runs.config.assignments import with_inner_values
from jitnet.runs.config.request import Request
from jitnet.runs.config.schema import FORECAST_KEYS, ROW_KEYS, TABLE_KEYS, Config
from jitnet.runs.folder import CHECKPOINT, MODEL, RunFolder, claim, run_name
from jitnet.runs.forecasts import run as forecasts
from jitnet.runs.images.problem import array_problem
from jitnet.runs.predict.examples import Examples
from jitnet.runs.predict.model import Model, score_each
from jitnet.runs.problem import Problem
from jitnet.runs.report import diagnostics
from jitnet.runs.report import sections as report
from jitnet.runs.resumable_fits import Fits, deadline_of, mean_history, within_deadline
from jitnet.runs.safe_text import say
from jitnet.runs.tables.columns import read_table
from jitnet.runs.tables.problem import table_problem, window_problem
from jitnet.training.losses.base import LOSSES
from jitnet.training.trainer import Trainer

_NEEDS = {
    "horizon": ("window", "how many rows each forecast is made from"),
    "scaling": ("window", "it is about the windows of a time series"),
    **dict.fromkeys(FORECAST_KEYS, ("forecast", "how many steps to forecast")),
}


def _checked(config: Config) -> Config:
    is_table = kind_of(config.data) == "table"
    for key in ("image_size", "scale", "augment") if is_table else TABLE_KEYS:
        if getattr(config, key) != getattr(Config(), key):
            raise ConfigError(f"{key} is for {'images' if is_table else 'tables'}, and {config.data} is not that.")
    if config.target is not None and kind_of(config.data) not in ("table", "numpy"):
        raise ConfigError(
            f"--target is for tables and NumPy files, but the data is {config.data}. Name yours with --data."
        )
    for key, (needed, reason) in _NEEDS.items():
        if getattr(config, key) and not getattr(config, needed):
            raise ConfigError(f"--{key} needs --{needed}: {reason}.")
    if (config.folds or 1) > 1 and (config.window or config.forecast):
        raise ConfigError("--folds would train on the future, so it cannot go with --window or --forecast.")
    for key in ROW_KEYS if config.window or config.forecast else ():
        if getattr(config, key) not in (None, []):
            raise ConfigError(f"{key} is not for time series, so it cannot go with --window or --forecast.")
    if config.threads:
        set_threads(config.threads)
    return config


def _completed(
    request: Request, config: Config, data: Problem, deadline: float, ranks: Ranks
) -> tuple[Config, Trainer]:
    """The config with every choice made, and the first trainer. The data's recipe gets its loss and metrics."""
    config = with_inner_values(defaults.complete(config, data), request.inner_values)
    if config.time_limit and not request.config.epochs:
        rows, samples = data.split[0][:2000], len(data.split[0]) * max(1, len(data.folds) - 1)
        samples += len(data.backtest.split[0]) if data.backtest else 0
        x, y = data.x[rows], data.recipe.encode(data.y[rows], data.x[rows])
        config = ranks.on_first(
            lambda: within_deadline(config, deadline, building.build_trainer(config, data, None), x, y, samples)
        )
    request.require_unchanged(config)
    # The graph around a window's model is jitnet's own, and may have changed since the run began.
    stored = request.earlier_network() if data.scaling == "window" else None
    trainer = building.build_trainer(config, data, ranks.comm, net=stored and stored.to(config.device))
    (loss,) = trainer._objective.losses
    # An average's probabilities are calibrated, which undoes any smoothing.
    options = {key: value for key, value in loss._options().items() if not (data.folds and key == "label_smoothing")}
    data.recipe.loss, data.recipe.metrics = LOSSES.spec_of(loss, options), config.metrics or []
    internals_of(trainer.net).recipe = data.recipe.model_dump(mode="json")
    internals_of(trainer.net).attachments = data.attachments
    return config, trainer


def train_in_memory(table: Table, config: Config, began: float, is_shown: bool) -> tuple[training.Trained, Problem]:
    """What `train` does with a table, without a file or a run folder."""
    request, config = Request(config, {}, None, None), defaults.for_a_table(config)
    data, deadline = table_problem(table, config), deadline_of(config, began)
    config, first = _completed(request, config, data, deadline, ALONE)
    fits = Fits(config, deadline, is_shown=is_shown)
    fits.say("\n".join(data.notes))
    return training.train(fits, data, first), data


def prepare(request: Request, ranks: Ranks = ALONE, began: float | None = None) -> tuple[Config, Any, Any]:
    """The complete config, the data and the first trainer. All is checked, and nothing is written."""
    config = _checked(request.config)
    deadline = deadline_of(config, time.monotonic() if began is None else began)
    if config.forecast:
        return forecasts.prepare(request, deadline, ranks)
    if kind_of(config.data) != "table":
        data = array_problem(building.with_model_needs(config))
    elif config.window:
        data = window_problem(read_table(config, request.earlier_inputs), config, request.earlier_inputs)
    else:
        table = read_table(config, request.earlier_inputs)
        data = table_problem(table, config := defaults.for_a_table(config), request.earlier_inputs)
    config, trainer = _completed(request, config, data, deadline, ranks)
    return config, data, trainer


def train(request: Request, overwrite: bool, ranks: Ranks, began: float) -> tuple[Path, dict[str, Any]]:
    """Returns the run folder and what its metrics.json holds. Only rank 0 prints, writes and scores.

    A time limit counts from `began`.
    """
    is_resumed = request.earlier is not None
    with contextlib.ExitStack() as stack:
        folder = ranks.on_first(
            lambda: stack.enter_context(claim(request.out, run_name(request.config.data), overwrite or is_resumed))
        )
        config, data, trainer = prepare(request, ranks, began)

        def begin() -> None:
            if not is_resumed:
                ranks.on_first(lambda: folder.begin(config.to_yaml(), is_resumed=False))

        fits = Fits(
            config, deadline_of(config, began), ranks=ranks, folder=folder.path, is_resumed=is_resumed, begin=begin
        )
        try:
            return folder.path, (forecasts.train if config.forecast else _train)(fits, data, trainer, folder)
        except (KeyboardInterrupt, SystemExit):
            if ranks.rank == 0 and (folder.path / CHECKPOINT).exists():
                say(f"Stopped. To go on: jitnet train --resume --out {folder.path}")
            raise


def _train(fits: Fits, data: Problem, first: Trainer, folder: RunFolder) -> dict[str, Any]:
    config = fits.config
    test = (config.test, config.target if kind_of(config.test) == "numpy" else None) if config.test else data.test

    def test_examples() -> Iterator[Examples]:
        return Model(first.net, data.recipe).examples(
            test[0], config.text_style(), with_targets=True, y=(*test, None)[1]
        )

    fits.ranks.on_first(lambda: deque(test_examples() if test else (), 0))  # a fault should not wait for the end
    summary = str(first.net.summary())
    is_in_ops = config.model_is("tabular") or data.scaling == "window"  # too many lines for a terminal
    fits.say("\n".join(data.notes if is_in_ops else [*data.notes, summary]))
    trained = training.train(fits, data, first)
    if fits.ranks.rank:
        return {}
    folder.begin(config.to_yaml(), is_resumed=True)
    trained.model.net.save(folder.path / MODEL)

    metrics: dict[str, Any] = {"task": config.task, "rows": data.rows}
    if trained.is_held_out:
        # Measured again, since early stopping may have gone back to an earlier epoch's weights
        metrics["validation"] = score_each(trained.parts(data))
    if trained.shuffled:
        metrics["shuffled"] = score_each(trained.parts(data, trained.shuffled))
    if test:
        metrics["test"] = trained.model.score(test_examples())
    answers = np.concatenate([model.answers(part.x) for model, part in trained.parts(data)])
    found = diagnostics.examine(data, trained, answers, bool(config.class_weight))
    metrics |= found.metrics | ({"importance": found.importance} if found.importance else {})
    for warning in found.warnings:
        say(warning)
    folder.write_metrics(history := mean_history(fits.histories), metrics)
    page = report.Report(
        run_name(config.data), replace(data, notes=data.notes + trained.notes), trained.rows, answers, found
    )
    if data.folds:
        summary = f"The average of {len(fits.histories)} networks like this one:\n\n{summary}"
    folder.write("report.html", page.html(history, metrics, summary, config.to_yaml()))
    fits.finish()
    return metrics
