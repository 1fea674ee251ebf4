"""Training a run's networks, and making one model of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jitnet.core.errors import ConfigError
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.runs import building
from jitnet.runs.predict.examples import Examples, parts_of
from jitnet.runs.predict.model import Model
from jitnet.runs.problem import Problem
from jitnet.runs.recipe import smearing_factor
from jitnet.runs.resumable_fits import Fits
from jitnet.runs.tables import baselines
from jitnet.runs.tables.blending import Blend, HeldOut, choose_blend
from jitnet.runs.tables.ensemble import Ensemble, choose_sharpening
from jitnet.training.callbacks import EarlyStopping
from jitnet.training.trainer import Trainer

Judges = list[tuple[Model, np.ndarray]]


@dataclass(frozen=True)
class Trained:
    """The model; and the rows to judge it on, each part with a model that has not trained on it, if there is any."""

    model: Model
    judges: Judges
    is_held_out: bool
    baselines: dict[str, np.ndarray]  # the answers of the constant and of any linear model, for the judges' rows
    shuffled: Judges  # if the judges have later rows, those that have rows from all times
    notes: list[str]

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([rows for _, rows in self.judges])

    def parts(self, data: Problem, judges: Judges | None = None) -> Iterator[tuple[Model, Examples]]:
        for model, rows in judges or self.judges:
            for part in parts_of(len(rows), data.x.shape[1:]):
                yield model, Examples(data.x[rows[part]], data.y[rows[part]], np.ones(len(rows[part]), bool))


def train(fits: Fits, data: Problem, first: Trainer) -> Trained:
    """`first` trains the first fold's network, or the only one."""
    config, target = fits.config, data.recipe.target
    if (data.folds or config.blend) and target.classifies:
        _require_logits(first.net, len(target.classes) if config.blend else None)
    with fits.leaving_time(1 / (1 + max(1, len(data.folds))) if data.backtest else 0):
        nets = _fit_folds(fits, data, first) if data.folds else [_fit_one(fits, data, first)]
    early = _fit_backtest(fits, data) if data.backtest else None

    training, held_out = data.split
    parts = data.folds[: len(nets)] or [held_out if len(held_out) else training]
    is_held_out = bool(data.folds or len(held_out))
    if target.logarithm:
        errors = [
            data.recipe.encode(data.y[rows], data.x) - net.predict(data.x[rows])
            for net, rows in zip(nets, parts, strict=True)
        ]
        target.logarithm.smearing = smearing_factor(target, np.concatenate(errors))
    sharpening = None
    if data.folds:  # class weights ask for other probabilities than the true ones
        sharpening = choose_sharpening(nets, data) if target.classifies and not config.class_weight else 1.0
    whole = Ensemble(data, nets, baselines.fit_linear(data, training), parts[0], sharpening, config.model_is("tabular"))
    folds = shuffled = [whole]
    if data.folds:
        each_fold = zip(nets, baselines.fit_linear_without_each(data, parts), parts, strict=True)
        folds = [replace(whole, nets=[net], linear=linear, rows=rows) for net, linear, rows in each_fold]
        shuffled = [replace(whole, rows=held_out)] if len(held_out) else folds
    reported = shuffled
    if data.backtest and early:
        earlier = replace(data, split=data.backtest.split)
        linear = baselines.fit_linear(earlier, earlier.split[0])
        reported = [replace(whole, data=earlier, nets=[early], linear=linear, rows=data.backtest.later)]

    blend, answers = Blend((1.0,)), _baseline_answers(reported)
    if config.blend and is_held_out:
        blend = choose_blend(_held_out(folds), _held_out(reported), answers)
    notes = [blend.describe()] if blend.weights[0] < 1 else []
    for note in notes:
        fits.say(note)

    def judges(ensembles: Sequence[Ensemble]) -> Judges:
        return [(each.model(blend), each.rows) for each in ensembles]

    return Trained(whole.model(blend), judges(reported), is_held_out, answers, judges(shuffled if early else []), notes)


def _require_logits(net: Network, classes: int | None) -> None:
    if internals_of(net).probability_links()[0] != "softmax" or (classes and net.output_shape != (classes,)):
        raise ConfigError("With folds or a blend, a classifier must end in a dense layer with one unit for each class.")


def _fit_one(fits: Fits, data: Problem, trainer: Trainer) -> Network:
    x, y, held_out = data.x, data.recipe.encode(data.y, data.x), data.split[1]
    is_used = None if data.rows == len(x) else np.isin(np.arange(len(x)), np.concatenate(data.split))
    weights = is_used if data.sample_weight is None else data.sample_weight * (True if is_used is None else is_used)
    class_weight = building.class_weights(fits.config, data.recipe.target)
    validation = held_out if len(held_out) else None
    fits.fit(trainer, x, y, validation=validation, sample_weight=weights, class_weight=class_weight)
    for each in fits.callbacks:
        if isinstance(each, EarlyStopping) and each._best_weights and each.best_epoch != len(trainer.history["loss"]):
            fits.say(f"The model has the weights of its best epoch, {each.best_epoch}.")
    return trainer.net


def _fit_folds(fits: Fits, data: Problem, first: Trainer) -> list[Network]:
    nets = []
    for fold, rows in enumerate(data.folds):
        if fits.is_out_of_time:
            fits.say(f"The time limit leaves {fold} of the {len(data.folds)} folds.")
            break
        trainer = building.build_trainer(fits.config, data, fits.ranks.comm, fold) if fold else first
        nets.append(_fit_on(fits, data, trainer, data.split[0], rows, f"Fold {fold + 1} of {len(data.folds)}"))
    return nets


def _fit_backtest(fits: Fits, data: Problem) -> Network:
    assert data.backtest
    split = data.backtest.split
    trainer = building.build_trainer(fits.config, replace(data, split=split), fits.ranks.comm)
    title = "Training one more network on the earlier rows alone, to score the later ones"
    return _fit_on(fits, data, trainer, np.union1d(*split), split[1], title, is_backtest=True)


def _fit_on(
    fits: Fits, data: Problem, trainer: Trainer, rows: np.ndarray, held_out: np.ndarray, title: str,
    is_backtest: bool = False,
) -> Network:  # fmt: skip
    """`held_out` are among the sorted `rows`."""
    x = data.x if len(rows) == len(data.x) else data.x[rows]
    y, validation = data.recipe.encode(data.y[rows], x), np.searchsorted(rows, held_out)
    class_weight = building.class_weights(fits.config, data.recipe.target)
    fits.fit(trainer, x, y, title, is_backtest=is_backtest, validation=validation, class_weight=class_weight)
    return trainer.net


def _held_out(ensembles: Sequence[Ensemble]) -> HeldOut:
    data, outputs = ensembles[0].data, np.concatenate([each.outputs() for each in ensembles], 1)
    y = np.concatenate([data.y[each.rows] for each in ensembles])
    return HeldOut(data.recipe.target, outputs, y, ensembles[0].bounds)


def _baseline_answers(ensembles: Sequence[Ensemble]) -> dict[str, np.ndarray]:
    """The answers of the constant, and of the linear model with the lower squared error if there are two."""
    data, rows = ensembles[0].data, np.concatenate([each.rows for each in ensembles])
    target, constant = data.recipe.target, baselines.constant_outputs(data)
    outputs = [np.broadcast_to(constant, (len(rows), len(constant)))]
    outputs += [
        np.concatenate([each.linear[index].outputs(data.x, each.rows) for each in ensembles])
        for index in range(len(ensembles[0].linear))
    ]
    last = 0.0 if target.last is None else data.recipe.last_values(data.x)[rows]
    plain, *linear = (
        np.exp(each.astype(np.float64)) if target.classifies else target.values_for(each) + last for each in outputs
    )
    if len(linear) > 1:
        linear.sort(key=lambda answers: np.square(answers - data.y[rows]).sum())
    return dict(zip(("baseline", "linear"), (plain, *linear), strict=False))
