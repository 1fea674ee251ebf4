"""Learning-rate schedules.

They count optimizer steps, or epochs with `unit="epochs"`. One whose `length` is None spans each call of `fit`.
"""

import bisect
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jitnet.core import checks
from jitnet.core.errors import ArgumentTypeError, StateError
from jitnet.core.options import CheckedOptions, as_call, options_of, overrides
from jitnet.core.registry import Registry
from jitnet.layers.base import Layer
from jitnet.training.monitor import Monitor

SCHEDULES: Registry["Schedule"] = Registry("schedule")
_count = functools.partial(checks.integer, minimum=0)
_shrinking = functools.partial(checks.number, above=0, maximum=1)


@dataclass(frozen=True)
class Fit:
    """Where a call of `fit` lies on an optimizer's count of steps."""

    first_step: int
    first_epoch: int
    steps_per_epoch: int
    epochs: int


class Schedule(CheckedOptions, ABC):
    """A learning rate that changes. For one of your own, give the optimizer a function of the step."""

    _checks: ClassVar = {
        "lr": checks.not_negative,
        "unit": functools.partial(checks.choice, choices=("steps", "epochs")),
    }

    def __init__(self, lr: float, unit: str = "steps") -> None:
        self.lr = lr
        self.unit = unit

    def __call__(self, step: int) -> float:
        """The rate after `step` optimizer steps."""
        return self._rate_at(step, None)

    def _rate(self, step: int, fit: Fit | None) -> float:
        """As training takes it: from a subclass's own `__call__`, if it has one."""
        if not overrides(self, Schedule, "__call__"):
            return self._rate_at(step, fit)
        return checks.not_negative(f"The learning rate for step {step}", self(step))

    @abstractmethod
    def _rate_at(self, step: int, fit: Fit | None) -> float: ...

    def _observe(self, metrics: Mapping[str, Any]) -> None:
        """Called with each epoch's metrics."""

    def _reset(self) -> None:
        """Forget what has been observed."""

    def _memory(self) -> Any:
        """What has been observed, as JSON can hold it."""

    def _remember(self, memory: Any) -> None:
        """The inverse of `_memory`."""

    def _options(self) -> dict[str, Any]:
        return options_of(self)

    def _time(self, step: int, fit: Fit | None) -> float:
        if self.unit == "steps":
            return step
        fit = self._require(fit, "counts epochs", 'unit="steps"')
        return fit.first_epoch + (step - fit.first_step) / fit.steps_per_epoch

    def _require(self, fit: Fit | None, reason: str, hint: str) -> Fit:
        if fit is None:
            raise StateError(
                f"{type(self).__name__} {reason}, which only a fit on data of known length tells. Give it {hint}."
            )
        return fit

    def __repr__(self) -> str:
        return as_call(self)


@SCHEDULES.register("constant")
class Constant(Schedule):
    def __init__(self, lr: float) -> None:
        super().__init__(lr)

    def _rate_at(self, step: int, fit: Fit | None) -> float:
        return self.lr


@SCHEDULES.register("step", "step_decay")
class StepDecay(Schedule):
    """lr × gamma ^ floor(t / every)"""

    _checks: ClassVar = {"every": checks.integer, "gamma": _shrinking}

    def __init__(self, lr: float, every: int, gamma: float = 0.1, *, unit: str = "steps") -> None:
        super().__init__(lr, unit)
        self.every = every
        self.gamma = gamma

    def _rate_at(self, step: int, fit: Fit | None) -> float:
        return self.lr * self.gamma ** (self._time(step, fit) // self.every)


@SCHEDULES.register("multi_step", "multi_step_decay")
class MultiStepDecay(Schedule):
    """lr × gamma ^ (the number of milestones reached)"""

    _checks: ClassVar = {"milestones": lambda name, value: sorted(checks.sizes(name, value)), "gamma": checks.positive}

    def __init__(self, lr: float, milestones: Sequence[int], gamma: float = 0.1, *, unit: str = "steps") -> None:
        super().__init__(lr, unit)
        self.milestones = milestones
        self.gamma = gamma

    def _rate_at(self, step: int, fit: Fit | None) -> float:
        return self.lr * self.gamma ** bisect.bisect_right(self.milestones, self._time(step, fit))


@SCHEDULES.register("exponential", "exponential_decay")
class ExponentialDecay(Schedule):
    """lr × gamma ^ t"""

    _checks: ClassVar = {"gamma": _shrinking}

    def __init__(self, lr: float, gamma: float, *, unit: str = "steps") -> None:
        super().__init__(lr, unit)
        self.gamma = gamma

    def _rate_at(self, step: int, fit: Fit | None) -> float:
        return self.lr * self.gamma ** int(self._time(step, fit))


@SCHEDULES.register("time_based", "time_based_decay")
class TimeBasedDecay(Schedule):
    """lr / (1 + decay × t)"""

    _checks: ClassVar = {"decay": checks.not_negative}

    def __init__(self, lr: float, decay: float, *, unit: str = "steps") -> None:
        super().__init__(lr, unit)
        self.decay = decay

    def _rate_at(self, step: int, fit: Fit | None) -> float:
        return self.lr / (1 + self.decay * int(self._time(step, fit)))


class _Spanning(Schedule):
    """A schedule with an end, after which it keeps its last rate."""

    _checks: ClassVar = {"length": checks.optional(checks.integer)}

    def __init__(self, lr: float, length: int | None, unit: str) -> None:
        super().__init__(lr, unit)
        self.length = length

    def _progress(self, step: int, fit: Fit | None) -> tuple[float, float, int]:
        """The steps done, the steps in all, and the steps in one unit."""
        per_unit = 1 if self.unit == "steps" else self._require(fit, "counts epochs", 'unit="steps"').steps_per_epoch
        if self.length is not None:
            return self._time(step, fit) * per_unit, self.length * per_unit, per_unit
        fit = self._require(fit, "needs the number of steps", "length=")
        return step - fit.first_step, fit.epochs * fit.steps_per_epoch, per_unit


def _cosine(start: float, end: float, done: float, length: float) -> float:
    return end if done >= length else end + (start - end) * (1 + math.cos(math.pi * done / length)) / 2


@SCHEDULES.register("polynomial", "polynomial_decay")
class PolynomialDecay(_Spanning):
    """final_lr + (lr − final_lr) × (1 − t / length) ^ power"""

    _checks: ClassVar = {"power": checks.positive, "final_lr": checks.not_negative}

    def __init__(
        self, lr: float, length: int | None = None, *, power: float = 1.0, final_lr: float = 0.0, unit: str = "steps"
    ) -> None:
        super().__init__(lr, length, unit)
        self.power = power
        self.final_lr = final_lr

    def _rate_at(self, step: int, fit: Fit | None) -> float:
        done, length, _ = self._progress(step, fit)
        return self.final_lr + (self.lr - self.final_lr) * max(0, 1 - done / length) ** self.power


@SCHEDULES.register("cosine", "cosine_decay")
class CosineDecay(_Spanning):
    """A straight climb to lr over `warmup`, then half a cosine down to `final_lr`."""

    _checks: ClassVar = {"warmup": _count, "final_lr": checks.not_negative}

    def __init__(
        self, lr: float, length: int | None = None, *, warmup: int = 0, final_lr: float = 0.0, unit: str = "steps"
    ) -> None:
        super().__init__(lr, length, unit)
        self.warmup = warmup
        self.final_lr = final_lr

    def _rate_at(self, step: int, fit: Fit | None) -> float:
        done, length, per_unit = self._progress(step, fit)
        warmup = self.warmup * per_unit
        if done < warmup:
            return self.lr * (done + 1) / warmup
        return _cosine(self.lr, self.final_lr, done - warmup, length - warmup)


@SCHEDULES.register("one_cycle")
class OneCycle(_Spanning):
    """PyTorch's one-cycle rate: from max_lr / div_factor up to max_lr, then down to the start / final_div_factor.

    Both parts are half cosines, and the climb takes `pct_start` of the length. Momentum is not cycled.
    """

    _checks: ClassVar = {
        "pct_start": checks.fraction,
        "div_factor": checks.positive,
        "final_div_factor": checks.positive,
    }

    def __init__(
        self,
        max_lr: float,
        length: int | None = None,
        *,
        pct_start: float = 0.3,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        unit: str = "steps",
    ) -> None:
        super().__init__(checks.not_negative("max_lr", max_lr), length, unit)
        self.pct_start = pct_start
        self.div_factor = div_factor
        self.final_div_factor = final_div_factor

    @property
    def max_lr(self) -> float:
        return self.lr

    def _rate_at(self, step: int, fit: Fit | None) -> float:
        done, length, _ = self._progress(step, fit)
        start, peak = self.lr / self.div_factor, self.pct_start * length - 1
        if done <= peak:
            return _cosine(start, self.lr, done, peak)
        return _cosine(self.lr, start / self.final_div_factor, done - peak, length - 1 - peak)


@SCHEDULES.register("reduce_on_plateau")
class ReduceOnPlateau(Schedule):
    """Multiplies the rate by `factor` when more than `patience` epochs in a row bring no improvement.

    It watches `monitor`, by default the validation loss or else the loss, for a relative gain of `threshold`.
    """

    _checks: ClassVar = {
        "factor": functools.partial(checks.number, above=0, below=1),
        "patience": _count,
        "threshold": checks.not_negative,
        "min_lr": checks.not_negative,
    }

    def __init__(
        self,
        lr: float,
        *,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        min_lr: float = 0.0,
        monitor: str | None = None,
        mode: str = "auto",
    ) -> None:
        super().__init__(lr)
        self.factor = factor
        self.patience = patience
        self.threshold = threshold
        self.min_lr = min_lr
        self.monitor, self.mode = monitor, mode
        self._reset()

    def _reset(self) -> None:
        self._watched, self._current = Monitor(self.monitor, self.mode, relative_gain=self.threshold), self.lr

    def _memory(self) -> Any:
        return [self._current, self._watched.best, self._watched.epochs_since_best]

    def _remember(self, memory: Any) -> None:
        rate, *watched = memory
        self._current = float(rate)
        self._watched.remember(*watched)

    def _rate_at(self, step: int, fit: Fit | None) -> float:
        return self._current

    def observe(self, loss: float) -> None:
        """In a loop of your own, tell it each epoch's loss, or whatever it is to `monitor`."""
        self._observe({self.monitor or "loss": checks.number("loss", loss)})

    def _observe(self, metrics: Mapping[str, Any]) -> None:
        self._watched.improves(metrics)
        if self._watched.epochs_since_best > self.patience:
            self._current, self._watched.epochs_since_best = (
                min(self._current, max(self._current * self.factor, self.min_lr)),
                0,
            )


class _Function(Schedule):
    def __init__(self, function: Callable[[int], float]) -> None:
        super().__init__(0.0)
        self.function = function

    def _rate_at(self, step: int, fit: Fit | None) -> float:
        return checks.number(f"The learning rate for step {step}", self.function(step), minimum=0)


RateLike = float | Schedule | Mapping[str, Any] | Callable[[int], float]


def as_schedule(given: RateLike) -> Schedule:
    """A schedule from itself, a number, a mapping with a `type`, or a function of the step."""
    if isinstance(given, Schedule | Mapping | type):
        return SCHEDULES.resolve(given, Schedule)
    if isinstance(given, Layer):
        raise ArgumentTypeError(
            "An optimizer's first argument is its rate. It gets the network from its Trainer or step."
        )
    if isinstance(given, str):
        raise ArgumentTypeError(f"lr must be a number or a schedule, got the text {given!r}.")
    return _Function(given) if callable(given) else Constant(given)
