"""What is chosen for the keys that a config leaves out."""

from typing import Any

from jitnet.core.threads import get_threads
from jitnet.runs.config.schema import Config
from jitnet.runs.problem import Problem, is_small, validation_fraction
from jitnet.runs.tables import network as tabular

_SMALLEST_MAP = 7  # pooling stops before the image gets smaller than this
_FEWEST_STEPS = 600  # which a small set makes up with more epochs


def _dense(units: int) -> dict[str, Any]:
    return {"type": "dense", "units": units, "activation": "relu"}


def _image_model(shape: tuple[int, ...]) -> list[Any]:
    layers: list[Any] = []
    side, filters, is_colour = min(shape[:2]), 32, shape[2] > 1
    while len(layers) < 3 or side // 2 >= _SMALLEST_MAP or (is_colour and side // 2 >= 4):
        conv = {"type": "conv2d", "filters": filters, "kernel_size": 3, "padding": 1}
        layers += [conv | {"bias": False}, "batch_norm", "relu"] if is_colour else [conv | {"activation": "relu"}]
        if side // 2 >= _SMALLEST_MAP or (len(layers) > 1 and side > 1):
            layers.append({"type": "max_pool2d", "size": 2})
            side //= 2
        filters = min(2 * filters, 128)
    return [*layers, "flatten", {"type": "dropout", "rate": 0.25}, _dense(128)]


def _for_shape(shape: tuple[int, ...], rows: int) -> dict[str, Any]:
    """The model without its last layer, and how to train it."""
    batch = 32 if is_small(rows) else 128
    if len(shape) == 3:
        epochs = 30 if shape[2] > 1 else 20 if is_small(rows) else 6
        epochs = max(epochs, min(100, _FEWEST_STEPS * batch // rows))
        return {"model": _image_model(shape), "optimizer": "adam", "lr": 4e-3, "epochs": epochs, "batch_size": batch}
    if len(shape) == 2:
        model = [{"type": "gru", "units": 32 if rows < 2000 else 64, "timescale": shape[0]}]
        optimizer = {"type": "adamw", "clip_norm": 1.0}
        return {
            "model": model,
            "optimizer": optimizer,
            "lr": 1e-2,
            "epochs": min(100, max(5, 300_000 // rows)),
            "batch_size": batch,
        }
    hidden = [_dense(128), _dense(64)] if is_small(rows) else [_dense(256), _dense(128)]
    return {
        "model": ["flatten", *hidden] if len(shape) > 1 else hidden,
        "optimizer": {"type": "adamw", "weight_decay": 0.1 if is_small(rows) else 0.01},
        "lr": 5e-3,
        "epochs": min(100, max(10, 2_000_000 // rows)),
        "batch_size": batch if rows < 200_000 else 512,
    }


def for_a_table(config: Config) -> Config:
    """The choices that reading a table depends on."""
    if config.model is None and not config.quick:
        config = config.model_copy(update={"model": "tabular"})
    return config.model_copy(update={"folds": config.folds or tabular.FOLDS}) if config.model_is("tabular") else config


def complete(config: Config, data: Problem) -> Config:
    """The config with every choice made, so that it repeats the run."""
    target, is_tabular = data.recipe.target, config.model_is("tabular")
    if is_tabular:
        chosen = tabular.defaults(data, config.epochs)
        config = config.model_copy(update={"model": chosen["model"]}) if config.model == "tabular" else config
    else:
        chosen = _for_shape(data.x.shape[1:], data.rows)
        chosen["model"].append({"type": "dense", "units": len(target.classes or target.center)})
        if data.scaling == "window" and target.last is not None:
            chosen["model"][-1]["init"] = "zeros"  # so that it starts as its linear path
    patience = max(10, (config.epochs or chosen["epochs"]) // 2)
    stops_early = (len(data.split[1]) or data.folds) and (config.model is None or is_tabular)
    chosen |= {
        "task": target.task,
        "scale": data.first_layer.get("scale"),
        "augment": data.default_augment,
        "validation": validation_fraction(config, data.rows),
        "loss": chosen.get("loss", "cross_entropy" if target.classifies else "mse"),
        "metrics": target.usual_metrics,
        "callbacks": [{"type": "early_stopping", "patience": patience}] if stops_early else [],
        "scaling": data.scaling,
        "threads": get_threads(),
    }
    if data.recipe.inputs.kind == "table" and not config.window:
        chosen |= {
            "split": "auto",
            "target_scale": "log" if target.logarithm else "linear",
            "blend": is_tabular and config.has_usual_loss,
        }
    return config.with_defaults(chosen)
