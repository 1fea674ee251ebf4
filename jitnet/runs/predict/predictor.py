"""A model that `jitnet train` made, on raw data."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jitnet.core.errors import DataError, JitnetError, StateError
from jitnet.networks.network import Network
from jitnet.runs.forecasts.forecaster import Forecaster
from jitnet.runs.predict.data_notes import DataNotes
from jitnet.runs.predict.model import Model, load_model, text_style
from jitnet.storage.files import PathLike

_TEXT_OPTION = re.compile(r"--(encoding|header|decimal|date-order|missing|sheet)\b")


@contextlib.contextmanager
def _reading() -> Iterator[DataNotes]:
    """Turn the remarks on the data into warnings, and explain the command-line options that an error names."""
    try:
        yield (remarks := DataNotes())
    except JitnetError as error:
        if found := _TEXT_OPTION.search(str(error)):
            error.add_note(f"In Python, {found[0]} is the argument {found[1].replace('-', '_')}=.")
        raise
    remarks.warn()


class Predictor:
    """Takes raw data and gives labels or values in the target's own units. `jitnet.load_predictor` makes one.

    A table is a path or paths, a data frame, a dict of columns, or one or more dicts of a row each. Images are a
    folder, paths, Pillow images or an array. The options `encoding`, `header`, `decimal`, `date_order`, `missing` and
    `sheet` say how a table's file is written. A warning counts the cells that were clamped or are unseen in training.
    """

    def __init__(self, model: Model | Forecaster) -> None:
        self._model = model

    @property
    def net(self) -> Network:
        return self._model.net

    @property
    def task(self) -> str:
        return self._model.recipe.target.task

    @property
    def classes(self) -> list[Any] | None:
        """In the order of the columns of `predict_proba`. None for regression."""
        return self._model.recipe.target.labels.tolist() if self._model.recipe.target.classifies else None

    def predict(self, data: Any, **style: Any) -> np.ndarray:
        """A label or a value for each row. A time series has NaN, or None, until its first window is complete.

        A model that was trained with `--forecast` gives the column `prediction` of `forecast`.
        """
        if isinstance(self._model, Forecaster):
            return self.forecast(data, **style)["prediction"]
        answers = self._all_answers(data, style)
        if not self._model.recipe.target.classifies:
            return answers[:, 0] if answers.shape[1] == 1 else answers
        labels = self._model.recipe.target.labels[answers.argmax(1)]
        is_lacking = np.isnan(answers[:, 0])
        if is_lacking.any():
            labels = labels.astype(object)
            labels[is_lacking] = None
        return labels

    def forecast(self, data: Any, **style: Any) -> dict[str, np.ndarray]:
        """The columns that `jitnet predict` writes, with a row for each step after the end of each series."""
        if not isinstance(self._model, Forecaster):
            raise StateError("This model was not trained with --forecast. Use predict.")
        with _reading() as remarks:
            return self._model.forecast(data, text_style(style), remarks)

    def predict_proba(self, data: Any, **style: Any) -> np.ndarray:
        if not self._model.recipe.target.classifies:
            raise StateError("This is a regression model, which gives values and not probabilities.")
        return self._all_answers(data, style)

    def evaluate(self, data: Any, y: Any = None, **style: Any) -> dict[str, Any]:
        """The loss and the metrics, against `y` or else the data's own targets. Rows without one are skipped."""
        with _reading() as remarks:
            return self._model.evaluate(data, text_style(style), y, remarks)

    def _all_answers(self, data: Any, style: dict[str, Any]) -> np.ndarray:
        assert isinstance(self._model, Model)
        with _reading() as remarks:
            examples = remarks.noting(self._model.examples(data, text_style(style)))
            parts = [self._model.answers_by_row(part) for part in examples]
        if not parts:
            raise DataError("The data has no rows.")
        return np.concatenate(parts)


def load_predictor(path: PathLike, *, device: str = "cpu", precision: str = "full") -> Predictor:
    """From the model file of a run, or from the run's folder. `precision` is as for a network's `predict`."""
    return Predictor(load_model(path, device, precision))
