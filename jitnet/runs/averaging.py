"""A network for each fold, and their average as one."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet import ops
from jitnet.core.errors import ConfigError
from jitnet.networks.graph import Graph
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.ops.nodes import Input
from jitnet.runs import building
from jitnet.runs.examples import Examples, parts_of
from jitnet.runs.fits import Fits
from jitnet.runs.model import Model
from jitnet.runs.problem import Problem
from jitnet.training.callbacks import EarlyStopping
from jitnet.training.trainer import Trainer

_SHARPENINGS = np.geomspace(0.25, 4, 81)
_MOST_LOGITS = 200_000  # to choose among those with


@dataclass(frozen=True)
class Trained:
    """The model; and the rows to judge it on, each part with a model that has not trained on it, if there is any."""

    model: Model
    judges: list[tuple[Model, np.ndarray]]
    is_held_out: bool

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([rows for _, rows in self.judges])

    def parts(self, data: Problem) -> Iterator[tuple[Model, Examples]]:
        for model, rows in self.judges:
            for part in parts_of(len(rows), data.x.shape[1:]):
                yield model, Examples(data.x[rows[part]], data.y[rows[part]], np.ones(len(rows[part]), bool))


def train(fits: Fits, data: Problem, first: Trainer) -> Trained:
    """`first` trains the first fold's network, or the only one."""
    config, (training, held_out) = fits.config, data.split
    x, y = data.x, data.recipe.encode(data.y, data.x)
    options: dict[str, Any] = {"class_weight": building.class_weights(config, data.recipe.target)}
    if not data.folds:
        is_used = None if data.rows == len(x) else np.isin(np.arange(len(x)), np.concatenate(data.split))
        weights = is_used if data.sample_weight is None else data.sample_weight * (True if is_used is None else is_used)
        fits.fit(first, x, y, validation=held_out if len(held_out) else None, sample_weight=weights, **options)
        for each in fits.callbacks:
            if isinstance(each, EarlyStopping) and each._best_weights and each.best_epoch != len(first.history["loss"]):
                fits.say(f"The model has the weights of its best epoch, {each.best_epoch}.")
        model = Model(first.net, data.recipe)
        return Trained(model, [(model, held_out if len(held_out) else training)], bool(len(held_out)))
    if data.recipe.target.classifies and internals_of(first.net).probability_links()[0] != "softmax":
        raise ConfigError("With folds, a classifier must end in a dense layer with one unit for each class.")
    x, y, nets = (x[training] if len(held_out) else x), y[training], []
    for fold, rows in enumerate(data.folds):
        if fits.is_out_of_time:
            fits.say(f"The time limit leaves {fold} of the {len(data.folds)} folds.")
            break
        trainer = building.build_trainer(config, data, fits.ranks.comm, fold) if fold else first
        title = f"Fold {fold + 1} of {len(data.folds)}"
        fits.fit(trainer, x, y, title, validation=np.searchsorted(training, rows), **options)
        nets.append(trainer.net)
    # Class weights ask for other probabilities than the true ones.
    sharpening = _sharpening(nets, data) if data.recipe.target.classifies and not config.class_weight else 1.0
    limits = (y.min(), y.max()) if config.model_is("tabular") else None
    join = functools.partial(_averaged, data=data, sharpening=sharpening, limits=limits)
    model = join(nets)
    judges = (
        [(model, held_out)]
        if len(held_out)
        else [(join([net]), rows) for net, rows in zip(nets, data.folds, strict=False)]
    )
    return Trained(model, judges, True)


def _sharpening(nets: Sequence[Network], data: Problem) -> float:
    """The factor on the logits that gives the held-out rows their highest likelihood: the inverse of a temperature."""
    every = 1 + len(data.x) * len(data.recipe.target.classes) // _MOST_LOGITS
    parts = [rows[::every] for rows in data.folds[: len(nets)]]
    logits = np.concatenate([net.predict(data.x[rows]) for net, rows in zip(nets, parts, strict=True)]).astype(float)
    logits -= logits.max(1, keepdims=True)
    true = logits[np.arange(len(logits)), data.y[np.concatenate(parts)]]
    losses = [(np.log(np.exp(each * logits).sum(1)) - each * true).sum() for each in _SHARPENINGS]
    return float(_SHARPENINGS[np.argmin(losses + np.log(_SHARPENINGS) ** 2)])  # which few rows move little


def _averaged(nets: Sequence[Network], data: Problem, sharpening: float, limits: tuple[float, float] | None) -> Model:
    """A classifier's output is the logarithm of the mean probabilities. Other outputs are held within the limits."""
    x, members = Input(data.x.shape[1:]), [net.copy() for net in nets]
    outputs = [member(x) for member in members]
    if data.recipe.target.classifies:
        y = ops.logsumexp(ops.stack([ops.log_softmax(each * sharpening) for each in outputs], 1), 1) - math.log(
            len(nets)
        )
    else:
        y = functools.reduce(operator.add, outputs) / len(nets)
        y = ops.clip(y, *map(float, limits)) if limits else y
    net = Graph(x, y, seed=nets[0].seed, dtype=nets[0].dtype, device=nets[0].device)
    internals_of(net).recipe = data.recipe.model_dump(mode="json")
    return Model(net, data.recipe)
