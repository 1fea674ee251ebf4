"""The library's objects from a complete config."""

from collections.abc import Mapping
from typing import Any

from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError
from jitnet.layers.specs import as_layer
from jitnet.networks.assembly import layer_at
from jitnet.networks.network import Network
from jitnet.runs.config import Config, at_key
from jitnet.training.callbacks import CALLBACKS, Callback
from jitnet.training.losses import as_loss
from jitnet.training.optimizer import Optimizer, as_optimizer
from jitnet.training.schedules import SCHEDULES, OneCycle
from jitnet.training.trainer import Trainer


def _as_mapping(given: Any) -> dict[str, Any]:
    if not isinstance(given, str | Mapping):
        raise ArgumentTypeError(f"expected a name, or a mapping with a `type`, got {given!r}.")
    return dict(given) if isinstance(given, Mapping) else {"type": given}


def build_network(config: Config, shape: Shape) -> Network:
    """The model behind a layer named "input" that scales the data, so that the saved file takes raw values."""
    with at_key("model"):
        spec = {"type": "sequential", "layers": config.model} if isinstance(config.model, list) else config.model
        if not (isinstance(spec, Mapping) and isinstance(spec.get("layers"), list) and spec["layers"]):
            raise ArgumentTypeError("expected a list of layers, or a mapping with `type: graph` and `layers`.")
        layers = [{"type": "rescale", "scale": config.scale, "name": "input"}]
        for position, given in enumerate(spec["layers"]):
            layer = given if isinstance(given, Mapping) else {"type": given}
            if "reuse" not in layer:
                layer_at(position, {key: layer[key] for key in layer if key != "from"})  # errors count as the user does
            layers.append({"name": str(position), **layer})
        inputs = {"inputs": {"raw": shape}} if spec.get("type") == "graph" else {"input_shape": shape}
        settings = {"seed": config.seed, "dtype": config.dtype, "device": config.device}
        net = as_layer({"type": "sequential", **spec, **inputs, **settings, "layers": layers})
        assert isinstance(net, Network)
        return net


def _build_optimizer(config: Config) -> Optimizer:
    with at_key("schedule"):
        schedule = _as_mapping(config.schedule or "constant")
        rate = "max_lr" if SCHEDULES[schedule.get("type", "")] is OneCycle else "lr"
        _refuse_own_rate(schedule, rate)
        lr = SCHEDULES.resolve({**schedule, rate: config.lr}, ())
    with at_key("optimizer"):
        optimizer = _as_mapping(config.optimizer)
        _refuse_own_rate(optimizer, "lr")
        return as_optimizer({**optimizer, "lr": lr})


def _refuse_own_rate(spec: Mapping[str, Any], key: str) -> None:
    if key in spec:
        raise ArgumentError(f"give the rate as `lr: {spec[key]}` at the top level, where --lr can replace it.")


def build_trainer(config: Config, shape: Shape) -> Trainer:
    net, optimizer = build_network(config, shape), _build_optimizer(config)
    with at_key("loss"):
        loss = as_loss(config.loss)
    return Trainer(net, loss, optimizer, metrics=config.metrics)


def build_callbacks(config: Config) -> list[Callback]:
    with at_key("callbacks"):
        return [CALLBACKS.resolve(given, ()) for given in config.callbacks]
