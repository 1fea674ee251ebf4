"""Training a forecast: a backtest first, which settles what to add to the smoothing, and then all the data."""

from dataclasses import replace
from typing import Any

import numpy as np
from markupsafe import Markup

from jitnet.core.errors import ArgumentError, ConfigError
from jitnet.core.ranks import Ranks
from jitnet.core.threads import get_threads
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.runs import building
from jitnet.runs.config.assignments import with_inner_values
from jitnet.runs.config.request import Request
from jitnet.runs.config.schema import Config, at_key
from jitnet.runs.folder import MODEL, RunFolder, run_name
from jitnet.runs.forecasts import choices, network, report
from jitnet.runs.forecasts.backtest import Backtest
from jitnet.runs.forecasts.forecaster import Forecaster, forecast_metrics
from jitnet.runs.forecasts.network import Mixture
from jitnet.runs.forecasts.problem import VALIDATION, Forecasting, problem_of, read_for_forecast
from jitnet.runs.forecasts.windows import thinned
from jitnet.runs.predict.data_notes import DataNotes
from jitnet.runs.predict.examples import parts_of
from jitnet.runs.report import charts
from jitnet.runs.report.page import page
from jitnet.runs.resumable_fits import Fits, within_deadline
from jitnet.runs.tables.columns import read_with_spellings
from jitnet.runs.tables.network import model_options
from jitnet.training.trainer import Trainer

_NOT_FOR_FORECASTS = ("horizon", "scaling", "freeze", "loss", "truncate", "algorithm", "class_weight", "metrics")
_STEPS = 3000
# By `choices.doubt`. With more, no backtest could show that the ridge regression or the network is the better.
_MOST_DOUBT, _MOST_DOUBT_FOR_LAYERS = 0.5, 0.25
_FEWEST_ORIGINS, _FEWEST_UNTESTED_ORIGINS = 5, 500


def _usual(data: Forecasting) -> dict[str, Any]:
    return {"units": 256 if len(data.every) > 20_000 else 64, "depth": 3, "dropout": 0.1}


def _with_defaults(config: Config, data: Forecasting) -> Config:
    inputs, count = data.windows.inputs, max(1, len(data.every))
    batch = 256 if count > 5000 else 32
    chosen = {
        "task": "regression",
        "window": inputs.learned_window,
        "smoothing": True,
        "season": inputs.season,
        "validation": VALIDATION,
        "model": {"type": "forecaster", **_usual(data)},
        "optimizer": {"type": "adamw", "weight_decay": 0.1, "decay_biases": False, "clip_norm": 1.0},
        "lr": 3e-3,
        "epochs": max(2, min(40, _STEPS * batch // count) // (5 if config.quick else 1)),
        "batch_size": batch,
        "callbacks": [],
        "threads": get_threads(),
    }
    return config.with_defaults(chosen)


def _layer_options(config: Config, data: Forecasting) -> dict[str, Any]:
    with at_key("model"):
        if not config.model_is("forecaster"):
            raise ArgumentError(
                "with --forecast, it must have `type: forecaster`. For a model of your own, use --window."
            )
        return model_options("forecaster", config.model, _usual(data))


def _network(config: Config, data: Forecasting, origins: np.ndarray, has_layers: bool) -> Network:
    """With the linear path fitted on these origins."""
    windows, inputs = data.windows, data.windows.inputs.without_smoothing()
    linear, some = choices.linear_path(windows, origins, data.lengths), thinned(origins, 2000)
    options = _layer_options(config, data) if has_layers else None
    net = network.network(inputs, options, linear, building.network_settings(config))
    errors = np.abs(windows.linear_inputs(some, inputs.window) @ linear - windows.future(some)).mean(0)
    network.set_values(net, reach=np.maximum(errors, 1e-3))
    return net


def _trainer(config: Config, data: Forecasting, origins: np.ndarray, comm: Any) -> Trainer:
    net, optimizer = _network(config, data, origins, True), building.build_optimizer(config)
    return Trainer(net, network.pinball, optimizer, precision=config.precision, comm=comm)


def _samples(data: Forecasting, origins: np.ndarray, net: Network) -> tuple[np.ndarray, np.ndarray]:
    x = data.windows.x(origins, net.dtype, only_lags=True)
    return x, network.as_targets(data.windows.y(origins)).astype(net.dtype)


def _tested(data: Forecasting) -> np.ndarray:
    """The late origins that can tell what to add to the smoothing."""
    return data.late[~data.is_slow[data.windows.owners[data.late]]]


def _is_worth_fitting(data: Forecasting, most_doubt: float) -> bool:
    """Other columns can gain so much that even a short backtest shows it."""
    if not data.smoothing:
        return True
    inputs, late = data.windows.inputs, _tested(data)
    if not len(late):
        return len(data.early) >= _FEWEST_UNTESTED_ORIGINS
    return len(data.early) >= _FEWEST_ORIGINS and (bool(inputs.known) or choices.doubt(data.windows, late) < most_doubt)


def prepare(request: Request, deadline: float, ranks: Ranks) -> tuple[Config, Forecasting, Trainer | None]:
    for key in _NOT_FOR_FORECASTS:
        if getattr(request.config, key) != getattr(Config(), key):
            raise ConfigError(
                f"{key} cannot go with --forecast, which gives quantiles of a number at every step ahead."
            )
    if request.config.task == "classification":
        raise ConfigError("--forecast is for numbers. To predict a class from earlier rows, use --window.")
    series, inputs, notes = read_for_forecast(
        read_with_spellings(request.config), request.config, request.earlier_inputs
    )
    return complete(request, problem_of(series, inputs, request.config, notes), deadline, ranks)


def complete(
    request: Request, data: Forecasting, deadline: float, ranks: Ranks
) -> tuple[Config, Forecasting, Trainer | None]:
    """The config with every choice made. There is a trainer only if a backtest could favour the network."""
    config = with_inner_values(_with_defaults(request.config, data), request.inner_values)
    _layer_options(config, data), building.build_optimizer(config)  # so that a mistake is found even if they go unused
    trains = _is_worth_fitting(data, _MOST_DOUBT_FOR_LAYERS)
    if trains and config.time_limit and not request.config.epochs:
        trial, samples = _trainer(config, data, some := data.early[:1000], None), len(data.early) + len(data.every)
        config = ranks.on_first(
            lambda: within_deadline(config, deadline, trial, *_samples(data, some, trial.net), samples)
        )
    request.require_unchanged(config)
    return config, data, _trainer(config, data, data.early, ranks.comm) if trains else None


def _backtest(fits: Fits, data: Forecasting, trainer: Trainer | None) -> Backtest:
    windows = data.windows
    is_slow = data.is_slow[windows.owners[data.late]]
    found = Backtest(windows, data.late, is_slow, is_final=is_slow[:, None])
    if data.smoothing:
        parts = (
            windows.x(data.late[part], data.smoothing.dtype)
            for part in parts_of(len(data.late), (windows.inputs.width,))
        )
        made, is_slow, is_final = (
            np.concatenate(each) for each in zip(*map(data.smoothing.predict, parts), strict=True)
        )
        is_slow = found.is_slow | (is_slow[:, 0] > 0)
        found = replace(
            found, smoothed=made.astype(np.float64), is_slow=is_slow, is_final=found.is_final | (is_final > 0)
        )
    if trainer:
        title, validation = "Without the end of each series, for the backtest", _samples(data, data.late, trainer.net)
        fits.fit(trainer, *_samples(data, data.early, trainer.net), title, validation=validation)
        return found.with_network(trainer.net, has_layers=True)
    if _is_worth_fitting(data, _MOST_DOUBT):
        return found.with_network(_network(fits.config, data, data.early, False), has_layers=False)
    return found


def fitted(fits: Fits, data: Forecasting, trainer: Trainer | None) -> tuple[Network, Mixture, Backtest | None]:
    """The whole model, from all the data. Only what the backtest favours is fitted a second time."""
    config, net = fits.config, trainer.net if trainer else None
    backtest = _backtest(fits, data, trainer if len(_tested(data)) else None) if len(data.late) else None
    mixture = backtest.mixture() if backtest else Mixture()
    if trainer and not len(_tested(data)):  # with nothing to go by, the two count alike
        fits.fit(trainer, *_samples(data, data.early, trainer.net))
        share = 0.5 if data.smoothing else 1.0
        mixture = Mixture(share, 1.0, share, 1.0)
    elif not mixture.uses_layers:
        net = _network(config, data, data.every, False) if mixture.uses_linear else None
    elif not fits.is_out_of_time:
        trainer = _trainer(config, data, data.every, fits.ranks.comm)
        fits.fit(trainer, *_samples(data, data.every, net := trainer.net), "With all the data")
    model = network.whole(data.windows.inputs, net, mixture, building.network_settings(config))
    internals_of(model).recipe = data.recipe.model_dump(mode="json")
    return model, mixture, backtest


def _warnings(data: Forecasting, mixture: Mixture, metrics: dict[str, Any]) -> list[str]:
    found = []
    if "validation" in metrics:
        measure = "rmsse" if data.is_slow.any() else "mase"
        best = min(("baseline", "last_season"), key=lambda key: metrics[key][measure])
        if metrics["validation"][measure] >= 0.99 * metrics[best][measure]:
            found.append(f"The model does no better than its baseline, {report.RIVALS[best]}.")
    elif not len(data.late):
        found.append("There was no backtest, so nothing has checked this forecast or its band.")
    if data.windows.inputs.known and not mixture.learned * mixture.layers:
        found.append("The backtest showed no gain from the known columns, so the prediction does not depend on them.")
    return found


def train(fits: Fits, data: Forecasting, trainer: Trainer | None, folder: RunFolder) -> dict[str, Any]:
    config, style, windows = fits.config, fits.config.text_style(), data.windows
    if config.test:  # a fault should not wait for the end of training
        untrained = Forecaster(data.smoothing or _network(config, data, data.early, False), data.recipe)
        untrained.backtest_origins(untrained.windows(config.test, style, DataNotes()))
    fits.say("\n".join(data.notes))
    if not trainer:
        fits.begin()
    net, mixture, backtest = fitted(fits, data, trainer)
    if fits.ranks.rank:
        return {}
    folder.begin(config.to_yaml(), is_resumed=True)
    net.save(folder.path / MODEL)
    model, name = Forecaster(net, data.recipe), data.recipe.target.name
    metrics: dict[str, Any] = {"task": config.task, "rows": sum(each.end for each in windows.series)}
    if backtest:
        metrics["validation"] = backtest.metrics(mixture)
        metrics |= {key: forecast_metrics(windows, data.late, made) for key, made in backtest.rivals().items()}
    if config.test:
        metrics["test"] = model.evaluate(config.test, style, None, DataNotes())
    warnings = _warnings(data, mixture, metrics)
    fits.say("\n".join([mixture.describe(), *warnings]))
    folder.write_metrics(history := fits.histories[0] if fits.histories else {}, metrics)
    sections = {
        "The forecast": report.future(model, windows),
        "Results": report.results(metrics, warnings),
        "Forecasts over what happened": report.past(windows, data.late, backtest.forecasts(mixture), name)
        if backtest
        else [],
        "Training": [Markup(charts.curves(history, "loss"))] if history else [],
    }
    summary = mixture.describe() + (f"\n\n{trainer.net.summary()}" if trainer and mixture.uses_layers else "")
    title = f"{run_name(config.data)}: forecast of {name}"
    folder.write("report.html", page(title, sections, data.notes, summary, config.to_yaml()))
    return metrics
