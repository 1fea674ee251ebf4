"""What `jitnet predict` writes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jitnet.core.errors import DataError
from jitnet.data.tables.cells import TextStyle
from jitnet.runs.forecasts.forecaster import Forecaster
from jitnet.runs.predict.data_notes import DataNotes
from jitnet.runs.predict.model import Model
from jitnet.runs.safe_text import csv_text, inert


def _formatted(values: np.ndarray) -> list[str]:
    return ["" if math.isnan(value) else f"{value:.9g}" for value in values.tolist()]


def predictions_as_csv(
    model: Model | Forecaster, paths: Sequence[str], style: TextStyle, with_probabilities: bool, remarks: DataNotes
) -> Iterator[str]:
    """The text, a part at a time."""
    if isinstance(model, Forecaster):
        made = model.forecast(paths, style, remarks)
        texts = (_formatted(each) if each.dtype.kind == "f" else map(inert, each.astype(str)) for each in made.values())
        yield csv_text([[*map(inert, made)], *zip(*texts, strict=True)])
        return
    labels = np.array([*map(inert, model.recipe.target.classes), ""], object)
    has_files = False
    sources = [paths] if model.recipe.inputs.kind == "table" else paths  # a time series goes on from file to file
    parts = (part for source in sources for part in model.examples(source, style))
    for number, part in enumerate(remarks.noting(parts)):
        answers, columns = model.answers_by_row(part), dict[str, Any]()
        if number == 0:
            has_files = bool(part.files)
        elif has_files != bool(part.files):
            raise DataError("Image files and arrays cannot go in one table of predictions. Give one kind at a time.")
        if has_files:
            columns["file"] = map(inert, part.files)
        if model.recipe.target.classifies:
            columns["prediction"] = labels[np.where(part.is_used, answers.argmax(1), -1)]
            for name, values in zip(model.recipe.target.classes if with_probabilities else (), answers.T, strict=False):
                columns[f"probability_{name}"] = _formatted(values)
        else:
            columns |= {
                f"prediction_{index}" if index else "prediction": _formatted(values)
                for index, values in enumerate(answers.T)
            }
        rows = list(zip(*columns.values(), strict=True))
        yield csv_text(rows if number else [list(columns), *rows])
