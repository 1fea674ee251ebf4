"""A model that `jitnet train` made, on raw data."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pydantic

from jitnet.core.errors import ArgumentTypeError, DataError, FileFormatError, StateError
from jitnet.core.registry import suggest
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.features import TableInputs
from jitnet.layers.activations import Sigmoid, Softmax
from jitnet.networks.loading import load
from jitnet.networks.network import Network
from jitnet.networks.probabilities import apply_link
from jitnet.runs.examples import Examples, array_examples, table_examples
from jitnet.runs.folder import model_file
from jitnet.runs.recipe import ArrayInputs, Recipe, Target
from jitnet.runs.scoring import Scores
from jitnet.storage.files import PathLike
from jitnet.training.trainer import Trainer


class Predictor:
    """Takes raw data and gives labels or values in the target's own units. `jitnet.load_predictor` makes one.

    A table is a path or paths, a data frame, a dict of columns, or one or more dicts of a row each. Images are a
    folder, paths, Pillow images or an array. The options `encoding`, `header`, `decimal`, `date_order` and `missing`
    say how a table's file is written.
    """

    def __init__(self, net: Network, recipe: Recipe) -> None:
        self.net, self.recipe = net, recipe

    @property
    def task(self) -> str:
        return self.recipe.target.task

    @property
    def classes(self) -> list[Any] | None:
        """In the order of the columns of `predict_proba`. None for regression."""
        return self.recipe.target.labels.tolist() if self.recipe.target.classifies else None

    def predict(self, data: Any, **style: Any) -> np.ndarray:
        """A label or a value for each row. A time series has NaN, or None, until its first window is complete."""
        answers = self._all_answers(data, style)
        if not self.recipe.target.classifies:
            return answers[:, 0] if answers.shape[1] == 1 else answers
        labels, is_lacking = self.recipe.target.labels[answers.argmax(1)], np.isnan(answers[:, 0])
        if is_lacking.any():
            labels = labels.astype(object)
            labels[is_lacking] = None
        return labels

    def predict_proba(self, data: Any, **style: Any) -> np.ndarray:
        if not self.recipe.target.classifies:
            raise StateError("This is a regression model, which gives values and not probabilities.")
        return self._all_answers(data, style)

    def evaluate(self, data: Any, y: Any = None, **style: Any) -> dict[str, Any]:
        """The loss and the metrics, against `y` or else the data's own targets. Rows without one are skipped."""
        return self.score(self.examples(data, style, with_targets=True, y=y))

    def score(self, parts: Iterator[Examples]) -> dict[str, Any]:
        scores, trainer = (
            Scores(self.recipe.target, self.recipe.metrics),
            Trainer(self.net.copy(), self.recipe.loss, metrics=[]),
        )
        rows, loss = 0, 0.0
        for part in parts:
            if len(part.x):
                scores.add(self.answers(part.x), part.y)
                loss += len(part.x) * trainer.evaluate(part.x, self.recipe.encode(part.y, part.x))["loss"]
                rows += len(part.x)
        if not rows:
            raise DataError(f"No row has a value for {self.recipe.target.name!r}, or enough rows before it.")
        return {"loss": loss / rows, **scores.figures()}

    def examples(
        self, data: Any, style: dict[str, Any], *, with_targets: bool = False, y: Any = None
    ) -> Iterator[Examples]:
        for key in style:
            if key not in vars(TextStyle()):
                raise ArgumentTypeError(f"There is no option {key!r}. {suggest(key, vars(TextStyle()))}")
        inputs, target = self.recipe.inputs, self.recipe.target
        if isinstance(inputs, TableInputs):
            style = style | {"missing": tuple(map(str, np.atleast_1d(style.get("missing", ()))))}
            return table_examples(data, inputs, target, TextStyle(**style), self.net.dtype, with_targets, y)
        if inputs.kind == "images" and isinstance(data, np.ndarray) and data.dtype.kind == "f" and data.size:
            scale = getattr(self.net.layers[0], "scale", 1)
            if scale < 0.1 and 0 < data.max() <= 1:
                message = f"These pixels are at most 1, but the model scales them itself and takes 0 to {1 / scale:g}."
                warnings.warn(message, stacklevel=4)
        return array_examples(data, self.net.input_shape, inputs, target, with_targets, y)

    def answers(self, x: np.ndarray) -> np.ndarray:
        """For the network's inputs: the probability of each class, or the values."""
        outputs = self.net.predict(x).astype(np.float64)
        if not self.recipe.target.classifies:
            return self.recipe.decode(outputs, x)
        probabilities = apply_link(self.net.probability_links()[0], outputs[:, : len(self.recipe.target.classes)])
        return np.c_[1 - probabilities, probabilities] if outputs.shape[1] == 1 else probabilities

    def answers_by_row(self, part: Examples) -> np.ndarray:
        """With NaN for the rows that cannot be used."""
        answers = np.full((len(part.is_used), len(self.recipe.target.classes or self.recipe.target.center)), math.nan)
        if len(part.x):
            answers[part.is_used] = self.answers(part.x)
        return answers

    def _all_answers(self, data: Any, style: dict[str, Any]) -> np.ndarray:
        parts = [self.answers_by_row(part) for part in self.examples(data, style)]
        if not parts:
            raise DataError("The data has no rows.")
        return np.concatenate(parts)


def _plain_recipe(path: PathLike, net: Network) -> Recipe:
    """For a network that the library saved: arrays in, and class numbers or its own outputs out."""
    (shape, *others), link = net.output_shapes, net.links[0]
    if others or len(shape) > 1 or len(net.input_shapes) > 1 or net.timeline.is_open:
        raise FileFormatError(f"{path} is a network without one fixed input and one flat output. Open it with jn.load.")
    if (link == "softmax" or isinstance(net.final_nodes()[0].layer, Softmax)) or (
        shape == (1,) and (link or isinstance(net.final_nodes()[0].layer, Sigmoid))
    ):
        target = Target(task="classification", name="label", classes=[str(index) for index in range(max(2, shape[0]))])
        loss, metrics = "cross_entropy" if shape[0] > 1 else "binary_cross_entropy", ["accuracy"]
    else:
        target, loss, metrics = (
            Target(task="regression", name="y", center=[0] * shape[0], scale=[1] * shape[0]),
            "mse",
            ["rmse", "mae", "r2"],
        )
    return Recipe(inputs=ArrayInputs(kind="arrays"), target=target, preprocesses=False, loss=loss, metrics=metrics)


def predictor_for(path: PathLike, net: Network) -> Predictor:
    try:
        recipe = Recipe.model_validate(net.recipe) if net.recipe else _plain_recipe(path, net)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        raise FileFormatError(
            f"Cannot load {path}: in its recipe, {'.'.join(map(str, error['loc']))}: {error['msg']}."
        ) from None
    if reason := recipe.misfit(net.input_shape, net.output_shapes[0][-1]):
        raise FileFormatError(f"Cannot load {path}: its recipe is damaged: {reason}.")
    return Predictor(net, recipe)


def load_predictor(path: PathLike, *, device: str = "cpu") -> Predictor:
    """From the model file of a run, or from the run's folder."""
    return predictor_for(path, load(model_file(path), raw=True, device=device))
