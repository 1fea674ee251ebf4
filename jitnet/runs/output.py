"""Users' text on its way out, where it must stay text."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jitnet.data.tables.cells import plain_number

if TYPE_CHECKING:
    from jitnet.runs.predictor import Predictor


def printable(text: str) -> str:
    """With the characters that would steer a terminal spelled out."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda found: ascii(found[0])[1:-1], text)


def inert(text: str) -> str:
    """With an apostrophe before what a spreadsheet would take for a formula."""
    is_formula = len(text) > 1 and text.lstrip()[:1] in tuple("=+-@＝＋－＠") and math.isnan(plain_number(text))  # noqa: RUF001
    return f"'{text}" if is_formula else text


def csv_text(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _figures(values: np.ndarray) -> list[str]:
    return ["" if math.isnan(value) else f"{value:.9g}" for value in values.tolist()]


def predictions_as_csv(
    predictor: "Predictor", data: Any, style: dict[str, Any], with_probabilities: bool, skipped: Counter[str]
) -> Iterator[str]:
    """The text, a part at a time. `skipped` gets the count of each kind of line that is not a row of data."""
    labels = np.array([*map(inert, predictor.recipe.target.classes), ""], object)
    for number, part in enumerate(predictor.examples(data, style)):
        answers, columns = predictor.answers_by_row(part), dict[str, Any]()
        skipped.update(part.skipped)
        if part.files:
            columns["file"] = map(inert, part.files)
        if predictor.recipe.target.classifies:
            columns["prediction"] = labels[np.where(part.is_used, answers.argmax(1), -1)]
            for name, values in zip(
                predictor.recipe.target.classes if with_probabilities else (), answers.T, strict=False
            ):
                columns[f"probability_{name}"] = _figures(values)
        else:
            columns |= {
                "prediction" + f"_{index}" * (index > 0): _figures(values) for index, values in enumerate(answers.T)
            }
        yield csv_text([list(columns)] * (number == 0) + list(zip(*columns.values(), strict=True)))
