"""The calls of `fit` that make up one run, with their checkpoints and their shared time limit."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.core.ranks import ALONE, Ranks
from jitnet.runs import building, safe_text
from jitnet.runs.config.schema import Config
from jitnet.runs.folder import checkpoint_name
from jitnet.training.callbacks import Callback, Run
from jitnet.training.trainer import Trainer

_TRIAL_STEPS = 10
_LINES_FOR_A_FIT = 4  # if there are several fits
_BACKTEST = -1  # the number of its checkpoint, which is fixed since a time limit may cut the folds before it


def deadline_of(config: Config, began: float) -> float:
    """When training must end, to leave time for Python's own start, the metrics and the report."""
    return began + config.time_limit * 0.9 - min(2, config.time_limit / 3) if config.time_limit else math.inf


def within_deadline(
    config: Config, deadline: float, trainer: Trainer, x: np.ndarray, y: np.ndarray, samples: int
) -> Config:
    """With no more epochs than there is time for, so that the schedule reaches its end.

    The trainer is spent on a trial with x and y. `samples` is the number in one epoch of all the fits together.
    """
    assert config.epochs
    assert config.batch_size
    rows = np.arange(_TRIAL_STEPS * config.batch_size) % len(x)
    for _ in range(2):  # the first may compile
        began = time.monotonic()
        trainer.fit(x[rows], y[rows], batch_size=config.batch_size, progress=False)
    seconds = 1.3 * (time.monotonic() - began) * samples / len(rows)
    return config.model_copy(
        update={"epochs": max(1, min(config.epochs, int((deadline - time.monotonic()) / seconds)))}
    )


class _Beginning(Callback):
    """Tells of the beginning, once the data has passed its checks, and ends the fit at the deadline."""

    every_step = False

    def __init__(self, begin: Callable[[], None], deadline: float) -> None:
        self._begin, self._deadline = begin, deadline

    def on_fit_begin(self, run: Run) -> None:
        self._begin()

    def on_step_end(self, run: Run) -> None:
        if time.monotonic() >= self._deadline:
            run.stop("the time limit was reached")


class Fits:
    """Without a `folder` there are no checkpoints. `begin` is called as the first fit begins."""

    def __init__(
        self, config: Config, deadline: float, *, ranks: Ranks = ALONE, folder: Path | None = None,
        is_resumed: bool = False, begin: Callable[[], None] = lambda: None, is_shown: bool = True,
    ) -> None:  # fmt: skip
        self.config, self.ranks, self._deadline, self._folder = config, ranks, deadline, folder
        self._is_resumed, self.begin, self._is_shown = is_resumed, begin, is_shown
        self.histories: list[dict[str, list[Any]]] = []
        self.callbacks: Sequence[Callback] = ()  # the config's, of the latest fit

    def say(self, text: str) -> None:
        if self._is_shown and self.ranks.rank == 0:
            safe_text.say(text)

    @property
    def is_out_of_time(self) -> bool:
        return bool(self.histories) and self.ranks.gather(time.monotonic() >= self._deadline)[0]

    @contextlib.contextmanager
    def leaving_time(self, share: float) -> Iterator[None]:
        """The fits within end early enough to leave this share of the remaining time."""
        deadline, now = self._deadline, time.monotonic()
        self._deadline = now + (1 - share) * (deadline - now)
        yield
        self._deadline = deadline

    def fit(
        self, trainer: Trainer, x: np.ndarray, y: np.ndarray, title: str = "", is_backtest: bool = False, **options: Any
    ) -> None:
        """One of several has a title, and says less. A backtest is no part of the model, so it shows no epochs."""
        config, number = self.config, _BACKTEST if is_backtest else len(self.histories)
        assert config.epochs
        assert config.batch_size
        self.callbacks = building.build_callbacks(config)
        if title:
            self.say(title)
            trainer._epochs_for_a_line = min(25, math.ceil(config.epochs / _LINES_FOR_A_FIT))
        history = trainer.fit(
            x,
            y,
            epochs=config.epochs,
            batch_size=config.batch_size,
            progress=self._is_shown and not is_backtest,
            callbacks=[_Beginning((lambda: None) if number else self.begin, self._deadline), *self.callbacks],
            checkpoint=self._folder and self._folder / checkpoint_name(number),
            resume=self._is_resumed,
            **options,
        )
        if not is_backtest:
            self.histories.append(history)

    def finish(self) -> None:
        """A finished run keeps only the checkpoints of its model."""
        if self._folder:
            (self._folder / checkpoint_name(_BACKTEST)).unlink(missing_ok=True)


def mean_history(histories: Sequence[dict[str, list[Any]]]) -> dict[str, list[Any]]:
    """For each epoch, the mean over the fits that reached it."""
    if len(histories) == 1:
        return histories[0]
    epochs = range(max(len(each["loss"]) for each in histories))
    return {
        name: [float(np.mean([each[name][epoch] for each in histories if epoch < len(each[name])])) for epoch in epochs]
        for name, values in histories[0].items()
        if np.ndim(values[0]) == 0
    }
