"""One run of `jitnet train`, from the request to the run folder."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.core import messages
from jitnet.core.errors import ConfigError
from jitnet.core.ranks import ALONE, Ranks
from jitnet.core.threads import set_threads
from jitnet.data.sources import kind_of
from jitnet.networks.internals import internals_of
from jitnet.runs import building, defaults, report
from jitnet.runs.array_problem import array_problem
from jitnet.runs.assignments import with_inner_values
from jitnet.runs.config import TABLE_KEYS, Config
from jitnet.runs.examples import Examples, parts_of
from jitnet.runs.folder import CHECKPOINT, MODEL, RunFolder, claim, run_name
from jitnet.runs.model import Model
from jitnet.runs.output import printable
from jitnet.runs.problem import Problem
from jitnet.runs.request import Request
from jitnet.runs.table_problem import table_problem
from jitnet.training.callbacks import Callback, EarlyStopping, Run
from jitnet.training.losses.base import LOSSES
from jitnet.training.trainer import Trainer


def _say(text: str) -> None:
    messages.say(printable(text))


def prepare(request: Request, ranks: Ranks = ALONE) -> tuple[Config, Problem, Trainer]:
    """The complete config, the data and the trainer. All is checked, and nothing is written."""
    config, is_table = request.config, kind_of(request.config.data) == "table"
    for key in ("image_size", "scale", "augment") if is_table else TABLE_KEYS:
        if getattr(config, key) != getattr(Config(), key):
            raise ConfigError(f"{key} is for {'images' if is_table else 'tables'}, and {config.data} is not that.")
    if config.target is not None and kind_of(config.data) not in ("table", "numpy"):
        raise ConfigError(
            f"--target is for tables and NumPy files, but the data is {config.data}. Name yours with --data."
        )
    if config.horizon and not config.window:
        raise ConfigError("--horizon needs --window: how many rows each forecast is made from.")
    if config.threads:
        set_threads(config.threads)
    data = table_problem(config) if is_table else array_problem(building.with_model_needs(config))
    config = with_inner_values(defaults.complete(config, data), request.inner_values)
    request.require_unchanged(config)
    trainer = building.build_trainer(config, data, ranks.comm)
    (loss,) = trainer._objective.losses
    data.recipe.loss, data.recipe.metrics = LOSSES.spec_of(loss, loss._options()), config.metrics or []
    internals_of(trainer.net).recipe = data.recipe.model_dump(mode="json")
    return config, data, trainer


class _Beginning(Callback):
    """Clears the folder once the data has passed its checks, and before any time is spent."""

    def __init__(self, folder: RunFolder, config: Config, is_resumed: bool, ranks: Ranks) -> None:
        self._folder, self._config, self._is_resumed, self._ranks = folder, config, is_resumed, ranks

    def on_fit_begin(self, run: Run) -> None:
        if not self._is_resumed:
            self._ranks.on_first(lambda: self._folder.begin(self._config.to_yaml(), is_resumed=False))


def _rows_of(data: Problem, rows: np.ndarray) -> Iterator[Examples]:
    for part in parts_of(len(rows), data.x.shape[1:]):
        yield Examples(data.x[rows[part]], data.y[rows[part]], np.ones(len(rows[part]), bool))


def train(request: Request, overwrite: bool, ranks: Ranks = ALONE) -> tuple[Path, dict[str, Any]]:
    """Returns the run folder and what its metrics.json holds. Only rank 0 prints, writes and scores."""
    may_exist = overwrite or request.earlier is not None
    with contextlib.ExitStack() as stack:
        folder = ranks.on_first(
            lambda: stack.enter_context(claim(request.out, run_name(request.config.data), may_exist))
        )
        return folder.path, _train(request, folder, ranks)


def _train(request: Request, folder: RunFolder, ranks: Ranks) -> dict[str, Any]:
    is_resumed = request.earlier is not None
    config, data, trainer = prepare(request, ranks)
    assert config.epochs
    assert config.batch_size
    model = Model(trainer.net, data.recipe)
    training_rows, validation_rows = data.split
    test = (config.test, config.target if kind_of(config.test) == "numpy" else None) if config.test else data.test
    style = asdict(config.text_style())

    def test_examples() -> Iterator[Examples]:
        return model.examples(test[0], style, with_targets=True, y=(*test, None)[1])

    ranks.on_first(lambda: deque(test_examples() if test else (), 0))  # a fault should not wait for the end of training
    callbacks = [_Beginning(folder, config, is_resumed, ranks), *building.build_callbacks(config)]
    if ranks.rank == 0:
        _say("\n".join([*data.notes, trainer.net.summary()]))
    try:
        history = trainer.fit(
            data.x,
            data.recipe.encode(data.y, data.x),
            epochs=config.epochs,
            batch_size=config.batch_size,
            validation=validation_rows if len(validation_rows) else None,
            sample_weight=None
            if data.rows == len(data.x)
            else np.isin(np.arange(len(data.x)), np.concatenate(data.split)),
            class_weight=building.class_weights(config, data.recipe.target),
            callbacks=callbacks,
            checkpoint=folder.path / CHECKPOINT,
            resume=is_resumed,
        )
    except (KeyboardInterrupt, SystemExit):
        if ranks.rank == 0 and (folder.path / CHECKPOINT).exists():
            _say(f"Stopped. To go on: jitnet train --resume --out {folder.path}")
        raise
    if ranks.rank:
        return {}
    folder.begin(config.to_yaml(), is_resumed=True)
    trainer.net.save(folder.path / MODEL)
    for each in callbacks:
        if isinstance(each, EarlyStopping) and each._best_weights and each.best_epoch != len(history["loss"]):
            _say(f"The model has the weights of its best epoch, {each.best_epoch}.")

    metrics: dict[str, Any] = {"task": config.task, "rows": data.rows}
    if len(validation_rows):
        # Measured again, since early stopping may have gone back to an earlier epoch's weights
        metrics["validation"] = model.score(_rows_of(data, validation_rows))
    if test:
        metrics["test"] = model.score(test_examples())
    shown_rows = validation_rows if len(validation_rows) else training_rows
    answers = np.concatenate([model.answers(part.x) for part in _rows_of(data, shown_rows)])
    baseline_name, metrics["baseline"] = report.baseline(data, shown_rows)
    folder.write_figures(history, metrics)
    page = report.Report(run_name(config.data), data, shown_rows, answers)
    folder.write("report.html", page.html(history, metrics, baseline_name, trainer.net.summary(), config.to_yaml()))
    return metrics
