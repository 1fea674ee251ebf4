"""Code that runs during `fit`, and the rules for stopping early."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from jitnet.core import checks
from jitnet.core.options import overrides
from jitnet.core.registry import Registry
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.training.monitor import Monitor, look_up

if TYPE_CHECKING:
    from jitnet.training.trainer import Trainer

CALLBACKS: Registry["Callback"] = Registry("callback")


@dataclass
class Run:
    """What callbacks see of a call of `fit`."""

    trainer: "Trainer"
    net: Network
    epochs: int
    epoch: int = 0  # the one under way, from 1
    step: int = 0  # batches done in this call
    loss: float = float("nan")  # of the latest batch
    figures: dict[str, Any] = field(default_factory=dict)  # the latest epoch's metrics
    history: dict[str, list[Any]] = field(default_factory=dict)
    stop_reason: str | None = None
    lr: float = float("nan")  # of the latest update, or before any, of the first

    def stop(self, reason: str = "a callback asked for it") -> None:
        """End the run before the next step. The epoch so far is still validated and recorded."""
        self.stop_reason = self.stop_reason or reason


class Callback:
    """Override any of the methods.

    Steps normally run in bursts, with no Python between them. A callback with a step method ends that, unless it sets
    `every_step = False` and is content to be called around each burst, several times a second.
    """

    every_step = True

    def on_fit_begin(self, run: Run) -> None: ...

    def on_epoch_begin(self, run: Run) -> None: ...

    def on_step_begin(self, run: Run) -> None: ...

    def on_step_end(self, run: Run) -> None: ...

    def on_epoch_end(self, run: Run) -> None: ...

    def on_fit_end(self, run: Run) -> None:
        """Called however the run ends: also after an error or Ctrl-C."""

    def memory(self) -> Any:
        """What a checkpoint is to keep of it: numbers, text, arrays, and lists and dicts of those."""

    def remember(self, memory: Any) -> None:
        """Is given that after `on_fit_begin`, when a run is resumed."""


def wants_each_step(callback: Callback) -> bool:
    return callback.every_step and any(overrides(callback, Callback, name) for name in ("on_step_begin", "on_step_end"))


@CALLBACKS.register("early_stopping")
class EarlyStopping(Callback):
    """Stops when `patience` epochs in a row have not improved `monitor` by more than `min_delta`.

    By default it watches the validation loss, with any class weights, or else the loss. However the run ends,
    the network gets back the weights of the best epoch, unless `restore_best` is False.
    """

    def __init__(
        self,
        patience: int = 5,
        *,
        monitor: str | None = None,
        mode: str = "auto",
        min_delta: float = 0.0,
        restore_best: bool = True,
    ) -> None:
        self.patience = checks.integer("patience", patience)
        self.monitor = monitor
        self.mode = mode
        self.min_delta = checks.number("min_delta", min_delta, minimum=0)
        self.restore_best = checks.flag("restore_best", restore_best)
        self._forget()

    def _forget(self) -> None:
        self._watched = Monitor(self.monitor, self.mode, absolute_gain=self.min_delta)
        self.best_epoch: int | None = None
        self._best_weights: dict[str, np.ndarray] | None = None

    def on_fit_begin(self, run: Run) -> None:
        self._forget()

    def memory(self) -> Any:
        return [self._watched.best, self._watched.epochs_since_best, self.best_epoch, self._best_weights]

    def remember(self, memory: Any) -> None:
        *watched, self.best_epoch, weights = memory
        self._watched.remember(*watched)
        self._best_weights = None if weights is None else dict(weights)

    def on_epoch_end(self, run: Run) -> None:
        if self._watched.improves(run.figures):
            self.best_epoch = run.epoch
            self._best_weights = run.net.state_dict() if self.restore_best else None
        elif self._watched.epochs_since_best >= self.patience:
            run.stop(f"{look_up(run.figures, self.monitor)[0]} has not improved since epoch {self.best_epoch}")

    def on_fit_end(self, run: Run) -> None:
        if self._best_weights is not None:
            own = internals_of(run.net).parameters  # without those of a network that it holds fixed
            run.net.load_state_dict({key: self._best_weights[key] for key in own}, strict=False)


@CALLBACKS.register("stop_on_loss_change")
class StopOnLossChange(Callback):
    """Stops when the loss, or `monitor`, has changed by less than `tolerance` in each of `patience` epochs in a row."""

    def __init__(self, tolerance: float, *, patience: int = 1, monitor: str = "loss") -> None:
        self.tolerance = checks.number("tolerance", tolerance, above=0)
        self.patience, self.monitor = checks.integer("patience", patience), monitor

    def on_epoch_end(self, run: Run) -> None:
        changes = np.abs(np.diff(run.history[look_up(run.figures, self.monitor)[0]][-self.patience - 1 :]))
        if len(changes) == self.patience and changes.max() < self.tolerance:
            run.stop(f"{self.monitor} changes by less than {self.tolerance:g}")


@CALLBACKS.register("stop_on_weight_change")
class StopOnWeightChange(Callback):
    """Stops when an epoch has changed no weight by as much as `tolerance`."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = checks.number("tolerance", tolerance, above=0)
        self._before: dict[str, np.ndarray] = {}

    def on_epoch_begin(self, run: Run) -> None:
        self._before = run.net.state_dict()

    def memory(self) -> Any:
        return self._before

    def remember(self, memory: Any) -> None:
        self._before = dict(memory)

    def on_epoch_end(self, run: Run) -> None:
        now = run.net.state_dict()
        learned = [key for key, each in internals_of(run.net).parameters.items() if each.learned]
        if max(np.abs(now[key] - self._before[key]).max() for key in learned) < self.tolerance:
            run.stop(f"no weight changed by as much as {self.tolerance:g}")


@CALLBACKS.register("time_limit")
class TimeLimit(Callback):
    """Stops after `seconds`, in the middle of an epoch if need be."""

    every_step = False

    def __init__(self, seconds: float) -> None:
        self.seconds = checks.number("seconds", seconds, above=0)

    def on_fit_begin(self, run: Run) -> None:
        self._deadline = time.monotonic() + self.seconds

    def on_step_end(self, run: Run) -> None:
        if time.monotonic() >= self._deadline:
            run.stop(f"the limit of {self.seconds:g} s was reached")
