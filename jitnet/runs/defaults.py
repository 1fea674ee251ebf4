"""What is chosen for the keys that a config leaves out."""

from pathlib import Path
from typing import Any

from jitnet.core.threads import get_threads
from jitnet.data.dataset import Dataset
from jitnet.runs.config import BUILT_IN_DATA, Config

_SMALL_SET = 10_000  # samples
_SMALLEST_MAP = 7  # pooling stops before the image gets smaller than this


def _image_model(shape: tuple[int, ...], classes: int) -> list[Any]:
    layers: list[Any] = []
    side, filters = min(shape[:2]), 32
    while len(layers) < 3 or side // 2 >= _SMALLEST_MAP:
        layers.append({"type": "conv2d", "filters": filters, "kernel_size": 3, "padding": 1, "activation": "relu"})
        if side // 2 >= _SMALLEST_MAP or (len(layers) > 1 and side > 1):
            layers.append({"type": "max_pool2d", "size": 2})
            side //= 2
        filters = min(2 * filters, 128)
    dropout = {"type": "dropout", "rate": 0.25}
    hidden = {"type": "dense", "units": 128, "activation": "relu"}
    return [*layers, "flatten", dropout, hidden, {"type": "dense", "units": classes}]


def complete(config: Config, data: Dataset) -> Config:
    """The config with every choice made, so that it repeats the run."""
    is_small = len(data.x) < _SMALL_SET
    chosen = {
        "scale": 1 / data.brightest,
        "validation": 0.2 if is_small else 0.05,
        "model": _image_model(data.x.shape[1:], data.classes),
        "lr": 4e-3,
        "epochs": 20 if is_small else 5,
        "batch_size": 32 if is_small else 128,
        "threads": get_threads(),
    }
    update = {key: value for key, value in chosen.items() if getattr(config, key) is None}
    if config.data != BUILT_IN_DATA:
        update["data"] = str(Path(config.data).resolve())
    return config.model_copy(update=update)
