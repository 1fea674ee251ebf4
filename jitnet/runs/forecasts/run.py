"""Training a forecast: a backtest first, which also settles how far to trust the network, and then all the data."""

from typing import Any

import numpy as np
from markupsafe import Markup

from jitnet.core.errors import ArgumentError, ConfigError
from jitnet.core.ranks import Ranks
from jitnet.core.threads import get_threads
from jitnet.data.tables.table import Table
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.runs import building
from jitnet.runs.config.assignments import with_inner_values
from jitnet.runs.config.request import Request
from jitnet.runs.config.schema import Config, at_key
from jitnet.runs.folder import MODEL, RunFolder, run_name
from jitnet.runs.forecasts import choices, network
from jitnet.runs.forecasts.forecaster import Forecaster, answers, forecast_metrics
from jitnet.runs.forecasts.problem import VALIDATION, Forecasting, forecast_problem
from jitnet.runs.forecasts.windows import thinned
from jitnet.runs.predict.data_notes import DataNotes
from jitnet.runs.report import charts
from jitnet.runs.report.page import metrics_table, page, tag
from jitnet.runs.resumable_fits import Fits, within_deadline
from jitnet.runs.safe_text import printable
from jitnet.runs.tables.network import model_options
from jitnet.training.trainer import Trainer

_NOT_FOR_FORECASTS = ("horizon", "scaling", "freeze", "loss", "truncate", "algorithm", "class_weight", "metrics")
_STEPS = 3000
_SHARES = np.linspace(0, 1, 11)
_SERIES_DRAWN = 4
_RIVALS = {"baseline": "the last value", "last_season": "the last season", "linear": "ridge regression"}


def _usual(data: Forecasting) -> dict[str, Any]:
    return {"units": 256 if len(data.every) > 20_000 else 64, "depth": 3, "dropout": 0.1}


def _complete(config: Config, data: Forecasting) -> Config:
    inputs, count = data.windows.inputs, len(data.every)
    batch = 256 if count > 5000 else 32
    chosen = {
        "task": "regression",
        "window": inputs.window,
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


def _trainer(config: Config, data: Forecasting, origins: np.ndarray, comm: Any) -> Trainer:
    with at_key("model"):
        if not config.model_is("forecaster"):
            raise ArgumentError(
                "with --forecast, it must have `type: forecaster`. For a model of your own, use --window."
            )
        options = model_options("forecaster", config.model, _usual(data))
    linear, some = choices.linear_path(data.windows, origins, data.lengths), thinned(origins, 2000)
    net = network.network(data.windows.inputs, options, linear, building.network_settings(config))
    errors = np.abs(data.windows.linear_inputs(some) @ linear - data.windows.future(some)).mean(0)
    _set(net, reach=np.maximum(errors, 1e-3))
    return Trainer(net, network.pinball, building.build_optimizer(config), precision=config.precision, comm=comm)


def _samples(data: Forecasting, origins: np.ndarray, net: Network) -> tuple[np.ndarray, np.ndarray]:
    return data.windows.x(origins, net.dtype), network.as_targets(data.windows.y(origins)).astype(net.dtype)


def prepare(request: Request, table: Table, deadline: float, ranks: Ranks) -> tuple[Config, Forecasting, Trainer]:
    for key in _NOT_FOR_FORECASTS:
        if getattr(request.config, key) != getattr(Config(), key):
            raise ConfigError(
                f"{key} cannot go with --forecast, which gives quantiles of a number at every step ahead."
            )
    if request.config.task == "classification":
        raise ConfigError("--forecast is for numbers. To predict a class from earlier rows, use --window.")
    data = forecast_problem(table, request.config, request.earlier_inputs)
    config = with_inner_values(_complete(request.config, data), request.inner_values)
    if config.time_limit and not request.config.epochs:
        trial, samples = _trainer(config, data, some := data.early[:1000], None), len(data.early) + len(data.every)
        config = ranks.on_first(
            lambda: within_deadline(config, deadline, trial, *_samples(data, some, trial.net), samples)
        )
    request.require_unchanged(config)
    return config, data, _trainer(config, data, data.early, ranks.comm)


def _set(net: Network, **values: Any) -> dict[str, np.ndarray]:
    net.load_state_dict(state := {key: np.asarray(value, float) for key, value in values.items()}, strict=False)
    return state


def _settled(net: Network, data: Forecasting) -> dict[str, np.ndarray]:
    """The shares of the layers' output that the backtest favours, and the band that holds 80% of it.

    A share must gain more than chance would explain, and the prediction's may not lose by squared errors.
    """
    y, doubt = data.windows.y(data.late), choices.doubt(data.windows, data.late)

    def errors_and_sides(*shares: float) -> tuple[np.ndarray, np.ndarray]:
        _set(net, shares=shares)
        made = answers(net, data.windows, data.late)
        return y - made[..., 0], np.abs(made[..., 1:] - made[..., :1])

    (linear, _), (whole, _) = errors_and_sides(0, 0), errors_and_sides(1, 0)
    mixed = linear + _SHARES[:, None, None] * (whole - linear)
    absolute, squared = (np.nanmean(np.abs(mixed) ** power, (1, 2)) for power in (1, 2))
    share = _SHARES[np.argmin(np.where(squared <= squared[0], absolute * (1 + doubt * _SHARES), np.inf))]
    bands = []
    for band_share in (0, 0.5, 1):
        errors, sides = errors_and_sides(share, band_share)
        is_telling = ~np.isnan(y) & (sides.min(-1) > 1e-6)  # a window that never moved has no band
        beyond, sides = (errors[..., None] * (-1, 1))[is_telling], sides[is_telling]
        # One factor for both sides: in a short backtest, a lean to one side is mostly chance.
        factor = max(0.01, np.quantile((beyond / sides).max(1), 0.8)) if len(sides) else 1
        pinball = np.sum(0.1 * factor * sides + np.maximum(beyond - factor * sides, 0))
        bands.append((pinball * (1 + doubt * band_share), band_share, factor))
    _, band_share, factor = min(bands)
    return _set(net, shares=(share, band_share), reach=net.state_dict()["reach"] * factor)


def _rivals(net: Network, data: Forecasting) -> dict[str, np.ndarray]:
    windows, inputs = data.windows, data.windows.inputs
    past = windows.past(data.late, inputs.season)
    return {
        "baseline": np.repeat(past[:, -1:], inputs.steps, 1),
        "last_season": past[:, np.arange(inputs.steps) % inputs.season],
        "linear": windows.linear_inputs(data.late) @ net.state_dict()["linear"],
    }


def _drawings(net: Network, data: Forecasting) -> list[Markup]:
    """The last few forecasts of the backtest, end to end, for some of the series."""
    windows, steps, drawings = data.windows, data.windows.inputs.steps, []
    tested = np.unique(windows.owners[data.late])
    for index in np.unique(tested[np.linspace(0, len(tested) - 1, _SERIES_DRAWN).astype(int)]):
        first, series = data.late[windows.owners[data.late] == index][0], windows.series[index]
        origins = windows.origins(first=int(windows.steps[first]))
        origins = origins[windows.owners[origins] == index][::-steps][: max(4, 100 // steps)]
        made = windows.in_own_units(answers(net, windows, origins), origins)
        starts = dict(zip(windows.steps[origins].tolist(), made, strict=True))
        title = printable(f"{data.recipe.target.name} {series.name}")
        drawings.append(Markup(charts.backtest(series.values[: series.end, 0], starts, title)))
    return drawings


def train(fits: Fits, data: Forecasting, trainer: Trainer, folder: RunFolder) -> dict[str, Any]:
    config, style = fits.config, fits.config.text_style()
    if config.test:  # a fault should not wait for the end of training
        untrained = Forecaster(trainer.net, data.recipe)
        untrained.backtest_origins(untrained.windows(config.test, style, DataNotes()))
    fits.say("\n".join(data.notes))
    metrics: dict[str, Any] = {"task": config.task, "rows": sum(each.end for each in data.windows.series)}
    sections: dict[str, list[Any]] = {"Results": []}
    x, y = _samples(data, data.early, trainer.net)
    if not len(data.late):
        fits.fit(trainer, x, y)
    else:
        fits.fit(
            trainer,
            x,
            y,
            "Without the end of each series, for the backtest",
            validation=_samples(data, data.late, trainer.net),
        )
        del x, y
        settled = _settled(trainer.net, data)
        metrics["validation"] = forecast_metrics(data.windows, data.late, answers(trainer.net, data.windows, data.late))
        metrics |= {
            name: forecast_metrics(data.windows, data.late, made) for name, made in _rivals(trainer.net, data).items()
        }
        sections["Forecasts over what happened"] = _drawings(trainer.net, data)
        if not fits.is_out_of_time:
            trainer = _trainer(config, data, data.every, fits.ranks.comm)
            fits.fit(trainer, *_samples(data, data.every, trainer.net), "With all the data")
            _set(trainer.net, **settled)
    if fits.ranks.rank:
        return {}
    folder.begin(config.to_yaml(), is_resumed=True)
    internals_of(trainer.net).recipe = data.recipe.model_dump(mode="json")
    trainer.net.save(folder.path / MODEL)
    if config.test:
        metrics["test"] = Forecaster(trainer.net, data.recipe).evaluate(config.test, style, None, DataNotes())
    labels = {"validation": "Backtest", "test": "Test"} | {key: name.capitalize() for key, name in _RIVALS.items()}
    sections["Results"].append(metrics_table({label: metrics[key] for key, label in labels.items() if key in metrics}))
    if len(data.late):
        best = min(("baseline", "last_season"), key=lambda key: metrics[key]["mase"])
        if metrics["validation"]["mase"] >= 0.99 * metrics[best]["mase"]:
            fits.say(warning := f"The model does no better than its baseline, {_RIVALS[best]}.")
            sections["Results"].append(tag("p", tag("strong", warning)))
    folder.write_metrics(history := fits.histories[0], metrics)
    sections["Training"] = [Markup(charts.curves(history, "loss"))]
    title = f"{run_name(config.data)}: forecast of {data.recipe.target.name}"
    folder.write("report.html", page(title, sections, data.notes, trainer.net.summary(), config.to_yaml()))
    return metrics
