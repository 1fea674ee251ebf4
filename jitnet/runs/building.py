"""The library's objects from a complete config."""

import functools
from collections.abc import Mapping
from typing import Any

from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError, ConfigError
from jitnet.core.registry import suggest
from jitnet.data.tables.cells import category_key
from jitnet.layers.base import create_layer
from jitnet.layers.specs import as_layer, layer_at, to_spec
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.pretrained import resnet
from jitnet.runs.config.schema import Config, at_key
from jitnet.runs.problem import Problem
from jitnet.runs.recipe import Target
from jitnet.runs.scoring import ABOUT_THE_POSITIVE_CLASS, Scores
from jitnet.runs.tables import network as tabular
from jitnet.runs.tables import scaled_windows
from jitnet.training.callbacks import CALLBACKS, Callback
from jitnet.training.losses.functions import as_loss
from jitnet.training.optim.base import Optimizer, as_optimizer
from jitnet.training.optim.schedules import SCHEDULES, OneCycle, Schedule
from jitnet.training.trainer import Trainer


def _as_mapping(given: Any) -> dict[str, Any]:
    if not isinstance(given, str | Mapping):
        raise ArgumentTypeError(f"expected a name, or a mapping with a `type`, got {given!r}.")
    return dict(given) if isinstance(given, Mapping) else {"type": given}


def _resnet_named(config: Config) -> str | None:
    return next(filter(config.model_is, resnet.RESNETS), None)


def with_model_needs(config: Config) -> Config:
    return config.model_copy(update={"image_size": config.image_size or 224}) if _resnet_named(config) else config


def _model_spec(config: Config, data: Problem) -> Mapping[str, Any]:
    if name := _resnet_named(config):
        options = {key: value for key, value in _as_mapping(config.model).items() if key != "type"}
        for key in options.keys() - {"weights"}:
            raise ArgumentTypeError(f"{name} has no option {key!r}, only weights.")
        shape = (*data.x.shape[1:-1], 3)
        outputs = len(data.recipe.target.classes or data.recipe.target.center)
        if data.x.shape[1:] != shape or len(shape) != 3:
            raise ArgumentError(f"{name} takes colour images, but these have shape {data.x.shape[1:]}.")
        net = resnet.RESNETS[name](
            **options, classes=outputs, input_shape=shape, seed=config.seed, dtype=config.dtype, name="resnet"
        )
        return {"layers": [{"type": "standardize", "mean": resnet.MEAN, "std": resnet.STD}, net]}
    spec = {"layers": config.model} if isinstance(config.model, list) else config.model
    if not (isinstance(spec, Mapping) and isinstance(spec.get("layers"), list) and spec["layers"]):
        raise ArgumentTypeError(
            f"expected a list of layers, tabular, {', '.join(resnet.RESNETS)}, or a mapping with `type: graph` and "
            "`layers`."
        )
    return spec


def _from_spec(config: Config, data: Problem, first: list[Any], shape: Shape, settings: Mapping[str, Any]) -> Network:
    """The model behind the layers that prepare its input, the last of which is named "input"."""
    layers = [layer | {"name": name} for layer, name in zip(first, ("scaled", "input")[-len(first) :], strict=True)]
    spec = _model_spec(config, data)
    for position, given in enumerate(spec["layers"]):
        layer = given if isinstance(given, Mapping | Network) else {"type": given}
        if isinstance(layer, Mapping) and not {"reuse", "op"} & layer.keys():
            layer_at(position, {key: layer[key] for key in layer if key != "from"})  # errors count as the user does
        layers.append({"name": str(position), **layer} if isinstance(layer, Mapping) else layer)
    inputs = {"inputs": {"raw": shape}} if spec.get("type") == "graph" else {"input_shape": shape}
    net = as_layer({"type": "sequential", **spec, **inputs, **settings, "layers": layers})
    assert isinstance(net, Network)
    _require_fitting_output(net, data.recipe.target)
    return net


def network_settings(config: Config, fold: int = 0) -> dict[str, Any]:
    return {"seed": config.seed + 1_000_003 * fold, "dtype": config.dtype, "device": config.device}


def build_network(config: Config, data: Problem, fold: int = 0) -> Network:
    first, settings = [data.first_layer], network_settings(config, fold)
    with at_key("augment"):
        first += [to_spec(create_layer("augment", **config.augment))] if config.augment else []
    with at_key("model"):
        if config.model_is("tabular"):
            net: Network = tabular.network(config.model, data, fold, settings)
        elif data.scaling == "window":
            inner = functools.partial(
                _from_spec, config, data, [{"type": "identity"}], settings=settings | {"name": "model"}
            )
            net = scaled_windows.around(inner, data, settings)
        else:
            net = _from_spec(config, data, first, data.x.shape[1:], settings)
    with at_key("freeze"):
        names = [f"model.{name}" if data.scaling == "window" else name for name in config.freeze]
        return net.freeze(*names) if names else net


def _require_fitting_output(net: Network, target: Target) -> None:
    wanted = len(target.classes or target.center)
    (shape, *others) = internals_of(net).output_shapes
    if others or len(shape) > 1 or (max(shape[0], 2) < wanted if target.classes else shape[0] != wanted):
        raise ArgumentError(
            f"The data has {wanted} {'classes' if target.classes else 'target(s)'}, so the model must end in a dense "
            f"layer of {wanted} unit(s) on flat values, but its output has shape {net.output_shape}."
        )


def build_optimizer(config: Config) -> Optimizer:
    with at_key("schedule"):
        schedule = _as_mapping(config.schedule or "constant")
        rate = "max_lr" if SCHEDULES[schedule.get("type", "")] is OneCycle else "lr"
        _refuse_own_rate(schedule, rate)
        lr = SCHEDULES.resolve({**schedule, rate: config.lr}, Schedule)
    with at_key("optimizer"):
        optimizer = _as_mapping(config.optimizer)
        _refuse_own_rate(optimizer, "lr")
        return as_optimizer({**optimizer, "lr": lr})


def _refuse_own_rate(spec: Mapping[str, Any], key: str) -> None:
    if key in spec:
        raise ArgumentError(f"give the rate as `lr: {spec[key]}` at the top level, where --lr can replace it.")


def build_trainer(config: Config, data: Problem, comm: Any, fold: int = 0, net: Network | None = None) -> Trainer:
    net = net or build_network(config, data, fold)
    optimizer = build_optimizer(config)
    target = data.recipe.target
    with at_key("loss"):
        loss = as_loss(config.loss)
        if loss._classifies != target.classifies:
            raise ArgumentError(f"{loss!r} does not suit {target.task}. Choose another, or another --task.")
    with at_key("metrics"):
        Scores(target, config.metrics or [])
    # Others would come out in the network's units, or about the wrong class; they are reported at the end.
    unsuited = ABOUT_THE_POSITIVE_CLASS if target.rare == 0 and len(target.classes) == 2 else ()
    each_epoch = [
        name
        for name in config.metrics or []
        if name not in unsuited and (target.classifies or (name == "r2" and target.last is None))
    ]
    return Trainer(
        net,
        loss,
        optimizer,
        metrics=each_epoch,
        algorithm=config.algorithm,
        truncate=config.truncate,
        precision=config.precision,
        comm=comm,
    )


def build_callbacks(config: Config) -> list[Callback]:
    with at_key("callbacks"):
        return [CALLBACKS.resolve(given, Callback) for given in config.callbacks or []]


def class_weights(config: Config, target: Target) -> Any:
    """As `fit` takes them: a mapping from labels becomes one from their indices."""
    if not isinstance(config.class_weight, Mapping):
        return config.class_weight
    indices = {category_key(name): index for index, name in enumerate(target.classes)}
    for label in config.class_weight:
        if category_key(str(label)) not in indices:
            raise ConfigError(
                f"In the config's class_weight: there is no class {label!r}. {suggest(label, target.classes)}"
            )
    return {indices[category_key(str(label))]: weight for label, weight in config.class_weight.items()}
