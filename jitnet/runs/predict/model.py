"""A network with its recipe: raw data in, and answers in the target's own terms out."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pydantic

from jitnet.core.errors import ArgumentTypeError, DataError, FileFormatError
from jitnet.core.registry import as_saved, suggest
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.features import TableInputs
from jitnet.engine.rounding import checked_precision
from jitnet.networks.internals import internals_of
from jitnet.networks.loading import damage_explained, load
from jitnet.networks.network import Network
from jitnet.networks.probabilities import apply_link
from jitnet.runs.folder import model_file
from jitnet.runs.forecasts.forecaster import Forecaster
from jitnet.runs.predict.data_notes import DataNotes
from jitnet.runs.predict.examples import Examples, array_examples, table_examples
from jitnet.runs.recipe import ArrayInputs, Recipe, Target
from jitnet.runs.scoring import Scores
from jitnet.runs.tables.text import TextScores
from jitnet.storage.files import PathLike
from jitnet.training.trainer import Trainer


@dataclass(frozen=True)
class Model:
    net: Network
    recipe: Recipe
    precision: str = "full"

    @functools.cached_property
    def text_scores(self) -> TextScores | None:
        inputs = self.recipe.inputs
        if isinstance(inputs, TableInputs) and inputs.texts:
            return TextScores(inputs, internals_of(self.net).attachments, self.precision)
        return None

    def score(self, parts: Iterable[Examples]) -> dict[str, Any]:
        return score_each((self, part) for part in parts)

    def evaluate(self, data: Any, style: TextStyle, y: Any, remarks: DataNotes) -> dict[str, Any]:
        return self.score(remarks.noting(self.examples(data, style, with_targets=True, y=y)))

    def examples(self, data: Any, style: TextStyle, *, with_targets: bool = False, y: Any = None) -> Iterator[Examples]:
        inputs, target = self.recipe.inputs, self.recipe.target
        if isinstance(inputs, TableInputs):
            return table_examples(data, inputs, target, style, self.net.dtype, with_targets, y, self.text_scores)
        assert isinstance(inputs, ArrayInputs)
        white = 1 / getattr(self.net.layers[0], "scale", 1) if inputs.kind == "images" else 1
        return array_examples(data, self.net.input_shape, inputs, target, with_targets, y, white)

    def answers(self, x: np.ndarray) -> np.ndarray:
        """For the network's inputs: the probability of each class, or the values."""
        outputs = self.net.predict(x, precision=self.precision).astype(np.float64)
        if not self.recipe.target.classifies:
            return self.recipe.decode(outputs, x)
        probabilities = apply_link(
            internals_of(self.net).probability_links()[0], outputs[:, : len(self.recipe.target.classes)]
        )
        return np.c_[1 - probabilities, probabilities] if outputs.shape[1] == 1 else probabilities

    def answers_by_row(self, part: Examples) -> np.ndarray:
        """With NaN for the rows that cannot be used."""
        answers = np.full((len(part.is_used), len(self.recipe.target.classes or self.recipe.target.center)), math.nan)
        if len(part.x):
            answers[part.is_used] = self.answers(part.x)
        return answers


def score_each(parts: Iterable[tuple[Model, Examples]]) -> dict[str, Any]:
    """The metrics of all the parts together, each answered by its own model. They share one recipe."""
    scores, trainer, latest, rows, loss = None, None, None, 0, 0.0
    for model, part in parts:
        scores = scores or Scores(model.recipe.target, model.recipe.metrics)
        if model is not latest or trainer is None:
            with as_saved():
                trainer, latest = Trainer(model.net.copy(), model.recipe.loss, metrics=[]), model
            trainer._objective.evaluation_precision = model.precision
        if len(part.x):
            scores.add(model.answers(part.x), part.y)
            loss += len(part.x) * trainer.evaluate(part.x, model.recipe.encode(part.y, part.x))["loss"]
            rows += len(part.x)
    if not (rows and scores):
        named = repr(latest.recipe.target.name) if latest else "the target"
        raise DataError(f"No row has a value for {named}, or enough rows before it.")
    return {"loss": loss / rows, **scores.results()}


def text_style(options: dict[str, Any]) -> TextStyle:
    for key in options:
        if key not in vars(TextStyle()):
            raise ArgumentTypeError(f"There is no option {key!r}. {suggest(key, vars(TextStyle()))}")
    return replace(TextStyle(**options), missing=tuple(map(str, np.atleast_1d(options.get("missing", ())))))


def _plain_recipe(path: PathLike, net: Network) -> Recipe:
    """For a network that the library saved: arrays in, and class numbers or its own outputs out."""
    (shape, *others), link = internals_of(net).output_shapes, internals_of(net).links[0]
    if others or len(shape) > 1 or len(internals_of(net).input_shapes) > 1 or internals_of(net).timeline.is_open:
        raise FileFormatError(f"{path} is a network without one fixed input and one flat output. Open it with jn.load.")
    final = internals_of(net).final_nodes()[0].op
    links = {link, final and final.link}
    if "softmax" in links or (shape == (1,) and "sigmoid" in links):
        target = Target(task="classification", name="label", classes=[str(index) for index in range(max(2, shape[0]))])
        loss = "cross_entropy" if shape[0] > 1 else "binary_cross_entropy"
        metrics = ["accuracy"]
    else:
        target = Target(task="regression", name="y", center=[0] * shape[0], scale=[1] * shape[0])
        loss = "mse"
        metrics = ["rmse", "mae", "r2"]
    return Recipe(inputs=ArrayInputs(kind="arrays"), target=target, preprocesses=False, loss=loss, metrics=metrics)


def model_of(path: PathLike, net: Network, precision: str = "full") -> Model | Forecaster:
    try:
        recipe = (
            Recipe.model_validate(internals_of(net).recipe) if internals_of(net).recipe else _plain_recipe(path, net)
        )
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        raise FileFormatError(
            f"Cannot load {path}: in its recipe, {'.'.join(map(str, error['loc']))}: {error['msg']}."
        ) from None
    if reason := recipe.misfit(net.input_shape, internals_of(net).output_shapes[0][-1]):
        raise FileFormatError(f"Cannot load {path}: its recipe is damaged: {reason}.")
    checked_precision(precision, net.dtype, net.device)
    if recipe.inputs.kind == "series":
        return Forecaster(net, recipe, precision)
    with damage_explained(path):
        _ = (model := Model(net, recipe, precision)).text_scores
    return model


def load_model(path: PathLike, device: str = "cpu", precision: str = "full") -> Model | Forecaster:
    net = load(model_file(path), raw=True, device=device)
    return model_of(path, net if precision == "full" or net.dtype == np.float32 else net.astype("float32"), precision)
