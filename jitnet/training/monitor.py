"""Watching one of an epoch's metrics for improvement."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, UnknownNameError
from jitnet.core.registry import suggest

WEIGHTED_LOSS = "val_weighted_loss"  # on the validation data, with the class weights
_LOWER_IS_BETTER = ("loss", "rmse", "mae", "error")


def look_up(metrics: Mapping[str, Any], name: str | None) -> tuple[str, float]:
    """The named metric, or by default the loss that is nearest to what training aims at."""
    name = name or next((each for each in (WEIGHTED_LOSS, "val_loss") if each in metrics), "loss")
    if name not in metrics:
        raise UnknownNameError(f"There is no metric {name!r} to monitor. {suggest(name, metrics)}")
    if np.ndim(metrics[name]):
        raise ArgumentError(f"{name!r} is not a single number, so it cannot be monitored.")
    return name, metrics[name]


class Monitor:
    """With `mode="auto"`, a metric whose name ends in loss, rmse, mae or error should fall, and others should rise."""

    def __init__(self, name: str | None, mode: str, *, absolute_gain: float = 0.0, relative_gain: float = 0.0) -> None:
        self.name, self.mode = name, checks.choice("mode", mode, ("auto", "min", "max"))
        self.absolute_gain, self.relative_gain = absolute_gain, relative_gain
        self.best: float | None = None
        self.epochs_since_best = 0

    def remember(self, best: Any, epochs_since_best: Any) -> None:
        self.best = None if best is None else float(best)
        self.epochs_since_best = checks.count("epochs_since_best", epochs_since_best)

    def improves(self, metrics: Mapping[str, Any]) -> bool:
        name, value = look_up(metrics, self.name)
        should_fall = name.endswith(_LOWER_IS_BETTER) if self.mode == "auto" else self.mode == "min"
        if self.best is None:
            improved = not math.isnan(value)
        else:
            gain = self.best - value if should_fall else value - self.best
            improved = gain > self.absolute_gain + self.relative_gain * abs(self.best)
        self.epochs_since_best = 0 if improved else self.epochs_since_best + 1
        if improved:
            self.best = value
        return improved
